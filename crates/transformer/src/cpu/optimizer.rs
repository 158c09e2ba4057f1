//! AdamW over a model's adapters and trained weights.

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slots, Weights};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Group, Handle, Precision, Settings};

use crate::{Adapters, Error, Gradients, Update};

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

#[derive(Debug)]
pub(super) struct Optimizer {
    pub adam: Adam,
    /// The group of the adapters' `B` matrices, which have a learning rate of their own.
    lora_b: Group,
    /// The handle of each of the adapters' tensors, in order.
    adapter_handles: Vec<Handle>,
    /// The handle of each trained weight.
    weight_handles: Slots<Handle>,
}

impl Optimizer {
    /// Starts with moments of zero for everything that has a gradient. Checkpoints hold the names and the groups that
    /// are given here, in this order.
    pub fn new(architecture: &Architecture, gradients: &Gradients, settings: OptimizerSettings) -> Result<Self, Error> {
        let undecayed = Settings::default().with_precision(settings.precision).with_seed(settings.seed);
        let decayed = undecayed.with_weight_decay(settings.weight_decay);
        let mut adam = Adam::new(decayed)?;
        let vectors = adam.add_group(undecayed)?;
        let lora_b = adam.add_group(decayed)?;

        let mut adapter_handles = Vec::new();
        for spec in architecture.tensors() {
            let Some(d_adapter) = gradients.of_adapter(spec.slot) else { continue };
            let tensors = [("lora_A", Group::FIRST), ("lora_B", lora_b), ("lora_magnitude_vector", Group::FIRST)];
            for (gradient, (name, group)) in d_adapter.tensors().zip(tensors) {
                adapter_handles.push(adam.add_to(group, &format!("{}.{name}", spec.module()), gradient.len())?);
            }
        }
        let mut weight_handles = Slots::new(architecture);
        for spec in architecture.tensors() {
            if gradients.of_weight(spec.slot).is_some() {
                let group = if spec.shape.len() == 1 { vectors } else { Group::FIRST };
                weight_handles.insert(spec.slot, adam.add_to(group, &spec.name, spec.parameters())?);
            }
        }
        Ok(Self { adam, lora_b, adapter_handles, weight_handles })
    }

    /// Takes one step with `gradients`, which must be finite. If any weight is trained, all of `weights` are.
    pub fn step(
        &mut self,
        update: Update,
        adapters: &mut Adapters,
        weights: &mut Weights,
        gradients: &mut Gradients,
    ) -> Result<(), Error> {
        for group in self.adam.groups() {
            let rate = if group == self.lora_b { update.lora_b_learning_rate } else { update.learning_rate };
            self.adam.set_learning_rate(group, rate)?;
        }

        // The handles, the tensors and the gradients all come in the order of their slots.
        let mut gradients = gradients.tensors_mut();
        let mut next_gradient = || gradients.next().expect("every handle was made for a gradient");
        let adapter_tensors = adapters.values_mut().flat_map(Adapter::tensors_mut);
        for (&handle, values) in self.adapter_handles.iter().zip(adapter_tensors) {
            self.adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
        }
        for (&handle, weight) in self.weight_handles.values().zip(weights.values_mut()) {
            if let Some(values) = weight.floats_mut::<bf16>() {
                self.adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
            } else if let Some(values) = weight.floats_mut::<f32>() {
                self.adam.step_tensor(handle, values, next_gradient(), update.gradient_scale)?;
            } else {
                let reason = "only aligned f32 and bf16 weights can be trained";
                return Err(tightfit_quant_core::Error::Unsupported { reason }.into());
            }
        }
        Ok(())
    }
}
