//! AdamW over a model's adapters and trained weights.

use std::io::{self, Read, Write};
use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slots, Weights};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::internal::StreamedAdam;
use tightfit_optim4bit::{Adam, Group, Handle, Precision, Settings};

use super::AdapterStore;
use crate::{Error, Gradients, Update};

/// The settings of AdamW that stay the same throughout a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OptimizerSettings {
    /// How the moments are stored.
    pub precision: Precision,
    /// The weight decay of matrices and of DoRA's magnitudes. Norms and biases have none.
    pub weight_decay: f64,
    /// The seed of the stochastic rounding.
    pub seed: u64,
}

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
    /// Starts with moments of zero for the adapters, and for the weights that have a gradient. Checkpoints hold the names
    /// and the groups that are given here, in this order. If the adapters are streamed, the moments go into `folder`.
    pub fn new(
        architecture: &Architecture,
        adapters: &AdapterStore,
        gradients: &Gradients,
        settings: OptimizerSettings,
        folder: &Path,
    ) -> Result<Self, Error> {
        let undecayed = Settings::default().with_precision(settings.precision).with_seed(settings.seed);
        let decayed = undecayed.with_weight_decay(settings.weight_decay);
        let mut adam = Adam::new(decayed)?;
        let vectors = adam.add_group(undecayed)?;
        let lora_b = adam.add_group(decayed)?;
        let mut moments = match adapters.streamed {
            Some(_) => Moments::Streamed(StreamedAdam::new(adam, folder)),
            None => Moments::InMemory(adam),
        };

        let mut adapter_handles = Vec::new();
        for spec in architecture.tensors() {
            let Some(adapter) = adapters.shape(spec.slot) else { continue };
            let tensors = [("lora_A", Group::FIRST), ("lora_B", lora_b), ("lora_magnitude_vector", Group::FIRST)];
            for (len, (name, group)) in adapter.tensor_lens().zip(tensors) {
                adapter_handles.push(moments.add_to(group, &format!("{}.{name}", spec.module()), len)?);
            }
        }
        let mut weight_handles = Slots::new(architecture);
        for spec in architecture.tensors() {
            if gradients.of_weight(spec.slot).is_some() {
                let group = if spec.shape.len() == 1 { vectors } else { Group::FIRST };
                weight_handles.insert(spec.slot, moments.add_to(group, &spec.name, spec.parameters())?);
            }
        }
        Ok(Self { moments, lora_b, adapter_handles, weight_handles })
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
