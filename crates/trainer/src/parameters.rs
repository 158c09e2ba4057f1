//! A run's weights, what of them is trained, and the optimizer.

use std::path::Path;

use bytemuck::cast_slice_mut;
use tightfit_lora::{Adapter, save_peft};
use tightfit_model::{Base, Checkpoint, CheckpointWriter, Slots, WeightSource};
use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Group, Handle};
use tightfit_planner::Recipe;
use tightfit_store::Dtype;
use tightfit_transformer::{Adapters, Gradients};

use crate::adapters::starting_adapters;
use crate::{BaseModel, Error, Settings};

#[derive(Debug)]
pub(crate) struct Parameters {
    pub weights: Base,
    pub adapters: Adapters,
    pub gradients: Gradients,
    pub optimizer: Adam,
    /// The group of the `B` matrices.
    faster: Group,
    /// For the adapters' tensors, in order.
    adapter_handles: Vec<Handle>,
    /// For every weight, or for none.
    weight_handles: Slots<Handle>,
}

impl Parameters {
    pub fn new(
        checkpoint: &Checkpoint,
        recipe: &Recipe<'_>,
        settings: &Settings,
        folder: &Path,
        start: Option<&Path>,
    ) -> Result<Self, Error> {
        let architecture = checkpoint.architecture();
        let mut weights = Base::load(checkpoint, &recipe.storage, recipe.tactics.streamed, folder)?;
        let undecayed = tightfit_optim4bit::Settings::default()
            .with_precision(recipe.job.optimizer().precision())
            .with_seed(settings.seed);
        let mut optimizer = Adam::new(undecayed.with_weight_decay(settings.weight_decay))?;
        let vectors = optimizer.add_group(undecayed)?;
        let faster = optimizer.add_group(undecayed.with_weight_decay(settings.weight_decay))?;

        let (adapters, mut adapter_handles) =
            (starting_adapters(checkpoint, recipe, settings.seed, &mut weights, start)?, Vec::new());
        for (&(spec, ..), adapter) in recipe.adapted.iter().zip(adapters.values()) {
            let names = [("lora_A", Group::FIRST), ("lora_B", faster), ("lora_magnitude_vector", Group::FIRST)];
            for (values, (matrix, group)) in adapter.tensors().zip(names) {
                adapter_handles.push(optimizer.add_to(group, &format!("{}.{matrix}", spec.module()), values.len())?);
            }
        }
        let (mut gradients, mut weight_handles) =
            (Gradients::for_adapters(architecture, &adapters), Slots::new(architecture));
        for spec in recipe.trained {
            let group = if spec.shape.len() == 1 { vectors } else { Group::FIRST };
            weight_handles.insert(spec.slot, optimizer.add_to(group, &spec.name, spec.parameters())?);
            gradients.add_weight(spec);
        }
        Ok(Self { weights, adapters, gradients, optimizer, faster, adapter_handles, weight_handles })
    }

    /// Every trained tensor's type and bytes, in a fixed order.
    pub fn trained_bytes(&mut self) -> impl Iterator<Item = (Dtype, &mut [u8])> {
        let adapters = self.adapters.values_mut().flat_map(Adapter::tensors_mut);
        let weights = self.weights.resident_mut().values_mut().zip(self.weight_handles.values());
        let weights = weights.filter_map(|(weight, _)| match weight.floats_mut::<bf16>().is_some() {
            true => Some((Dtype::Bf16, cast_slice_mut(weight.floats_mut::<bf16>()?))),
            false => Some((Dtype::F32, cast_slice_mut(weight.floats_mut::<f32>()?))),
        });
        adapters.map(|values| (Dtype::F32, cast_slice_mut(values))).chain(weights)
    }

    /// Takes a step with the gradients, which must be finite, times `clip`.
    pub fn update(&mut self, learning_rate: f64, lora_plus: f64, clip: f32) -> Result<(), Error> {
        self.optimizer.groups().try_for_each(|group| self.optimizer.set_learning_rate(group, learning_rate))?;
        self.optimizer.set_learning_rate(self.faster, learning_rate * lora_plus)?;
        let mut gradients = self.gradients.tensors_mut();
        let adapters = self.adapters.values_mut().flat_map(Adapter::tensors_mut);
        for ((&handle, values), gradient) in self.adapter_handles.iter().zip(adapters).zip(&mut gradients) {
            self.optimizer.step_tensor(handle, values, gradient, clip)?;
        }
        for ((&handle, weight), gradient) in
            self.weight_handles.values().zip(self.weights.resident_mut().values_mut()).zip(gradients)
        {
            if let Some(values) = weight.floats_mut::<bf16>() {
                self.optimizer.step_tensor(handle, values, gradient, clip)?;
            } else {
                let frozen = tightfit_quant_core::Error::Unsupported {
                    reason: "only aligned f32 and bf16 weights can be trained",
                };
                self.optimizer.step_tensor(handle, weight.floats_mut::<f32>().ok_or(frozen)?, gradient, clip)?;
            }
        }
        Ok(())
    }

    /// Writes a PEFT adapter or, if the weights themselves were trained, a whole model.
    pub fn save(
        &mut self,
        checkpoint: &Checkpoint,
        recipe: &Recipe<'_>,
        folder: &Path,
        base: &BaseModel,
    ) -> Result<(), Error> {
        if recipe.trained.is_empty() {
            let modules: Vec<_> =
                recipe.adapted.iter().map(|(spec, ..)| spec.module()).zip(self.adapters.values()).collect();
            let companions = checkpoint.companions(folder, &base.amended_files)?.keeping_other_formats();
            save_peft(folder, &base.name, &modules)?;
            base.pin_revision(folder)?;
            return Ok(companions.commit()?);
        }
        let mut writer = CheckpointWriter::create(checkpoint, folder, recipe.storage)?;
        for spec in recipe.trained {
            let weight = self.weights.resident().get(spec.slot).expect("every weight is loaded");
            writer.write_floats(spec, |start, out| weight.decode_into(start, out))?;
        }
        Ok(writer.finish_with(&base.amended_files)?)
    }
}
