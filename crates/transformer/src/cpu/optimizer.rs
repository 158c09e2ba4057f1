//! AdamW over a model's adapters and trained weights.

use std::io::{self, Read, Write};
use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slots, Weights};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::internal::StreamedAdam;
use tightfit_optim4bit::{Adam, Group, Handle, Settings};

use super::AdapterStore;
use crate::{Error, Gradients, OptimizerSettings, Update};

/// The moments are where the adapters are.
#[derive(Debug)]
enum Moments {
    InMemory(Adam),
    Streamed(StreamedAdam),
}

impl Moments {
    fn add_to(&mut self, group: Group, name: &str, len: usize) -> Result<Handle, Error> {
        Ok(match self {
            Self::InMemory(adam) => adam.add_to(group, name, len)?,
            Self::Streamed(adam) => adam.add_to(group, name, len)?,
        })
    }
}

#[derive(Debug)]
pub(super) struct Optimizer {
    moments: Moments,
    /// The group of the adapters' `B` matrices, which have a learning rate of their own.
    lora_b: Group,
    /// The handle of each of the adapters' tensors, in order.
    adapter_handles: Vec<Handle>,
    /// The handle of each trained weight.
    weight_handles: Slots<Handle>,
}

impl Optimizer {
    /// Starts with moments of zero for the adapters, and for the weights that have a gradient. If the adapters are
    /// streamed, the moments go into `folder`.
    pub fn new(
        architecture: &Architecture,
        adapters: &AdapterStore,
        gradients: &Gradients,
        settings: OptimizerSettings,
        folder: &Path,
    ) -> Result<Self, Error> {
        let (adam, groups) = settings.groups()?;
        let mut moments = match adapters.streamed {
            Some(_) => Moments::Streamed(StreamedAdam::new(adam, folder)),
            None => Moments::InMemory(adam),
        };

        let mut adapter_handles = Vec::new();
        let mut weight_handles = Slots::new(architecture);
        for tensor in
            groups.tensors(architecture, |slot| adapters.shape(slot), |slot| gradients.of_weight(slot).is_some())
        {
            let handle = moments.add_to(tensor.group, &tensor.name, tensor.len)?;
            match tensor.index_in_adapter {
                Some(_) => adapter_handles.push(handle),
                None => weight_handles.insert(tensor.slot, handle),
            }
        }
        Ok(Self { moments, lora_b: groups.lora_b, adapter_handles, weight_handles })
    }

    /// Takes one step with `gradients`, which must be finite. If any weight is trained, all of `weights` are.
    pub fn step(
        &mut self,
        update: Update,
        adapters: &mut AdapterStore,
        weights: &mut Weights,
        gradients: &mut Gradients,
    ) -> Result<(), Error> {
        let rate = |group| if group == self.lora_b { update.lora_b_learning_rate } else { update.learning_rate };
        let adam = match &mut self.moments {
            Moments::InMemory(adam) => adam,
            Moments::Streamed(adam) => {
                for group in adam.groups() {
                    adam.set_learning_rate(group, rate(group))?;
                }
                let mut handles = self.adapter_handles.iter();
                let adapters = adapters.streamed.as_mut().expect("the moments are streamed with their adapters");
                return adapters.update(|values, gradient| {
                    let &handle = handles.next().expect("every tensor has a handle");
                    Ok(adam.step_tensor(handle, values, gradient, update.gradient_scale)?)
                });
            }
        };
        for group in adam.groups() {
            adam.set_learning_rate(group, rate(group))?;
        }

        // The handles, the tensors and the gradients all come in the order of their slots.
        let mut gradients = gradients.tensors_mut();
        let mut next_gradient = || gradients.next().expect("every handle was made for a gradient");
        let adapter_tensors = adapters.in_memory.values_mut().flat_map(Adapter::tensors_mut);
        for (&handle, values) in self.adapter_handles.iter().zip(adapter_tensors) {
            adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
        }
        for (&handle, weight) in self.weight_handles.values().zip(weights.values_mut()) {
            if let Some(values) = weight.floats_mut::<bf16>() {
                adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
            } else if let Some(values) = weight.floats_mut::<f32>() {
                adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
            } else {
                let reason = "only aligned f32 and bf16 weights can be trained";
                return Err(tightfit_quant_core::Error::Unsupported { reason }.into());
            }
        }
        Ok(())
    }

    pub fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        match &mut self.moments {
            Moments::InMemory(adam) => adam.write_to(out),
            Moments::Streamed(adam) => adam.write_to(out),
        }
    }

    pub fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        match &mut self.moments {
            Moments::InMemory(adam) => {
                // The present moments are freed first, so that two sets are never held.
                *adam = Adam::new(Settings::default())?;
                *adam = Adam::read_from(reader)?;
            }
            Moments::Streamed(adam) => adam.read_from(reader)?,
        }
        Ok(())
    }
}
