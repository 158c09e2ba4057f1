//! What a run has trained, on its way to or from a file.

use std::path::Path;

use bytemuck::cast_slice_mut;
use tightfit_lora::{Adapter, save_peft};
use tightfit_model::Checkpoint;
use tightfit_model::internal::{CheckpointWriter, Tensor, Weights};
use tightfit_optim4bit::half::bf16;
use tightfit_planner::internal::Recipe;
use tightfit_store::internal::Dtype;
use tightfit_transformer::internal::{Adapters, HostParameters};

use crate::{BaseModel, Error};

/// Every trained tensor's type and bytes, in the order in which a checkpoint has them.
pub(crate) fn trained_bytes<'a>(parameters: &'a mut HostParameters<'_>) -> impl Iterator<Item = (Dtype, &'a mut [u8])> {
    let adapters = parameters.adapters.values_mut().flat_map(Adapter::tensors_mut);
    let adapters = adapters.map(|values| (Dtype::F32, cast_slice_mut(values)));
    let weights = parameters.trained_weights.as_deref_mut().into_iter().flat_map(Weights::values_mut);
    adapters.chain(weights.filter_map(weight_bytes))
}

/// A weight's type and bytes, if it is in one of the two types that can be trained.
fn weight_bytes(weight: &mut Tensor) -> Option<(Dtype, &mut [u8])> {
    if weight.floats_mut::<bf16>().is_some() {
        Some((Dtype::Bf16, cast_slice_mut(weight.floats_mut::<bf16>()?)))
    } else {
        Some((Dtype::F32, cast_slice_mut(weight.floats_mut::<f32>()?)))
    }
}

/// Writes a PEFT adapter into `folder`, with the base's tokenizer beside it.
pub(crate) fn save_adapters(
    adapters: &Adapters,
    checkpoint: &Checkpoint,
    folder: &Path,
    base: &BaseModel,
) -> Result<(), Error> {
    let mut modules = Vec::new();
    for spec in checkpoint.architecture().tensors() {
        if let Some(adapter) = adapters.get(spec.slot) {
            modules.push((spec.module(), adapter));
        }
    }
    let companions = checkpoint.companions(folder, &base.amended_files)?.keeping_other_formats();
    save_peft(folder, &base.name, &modules)?;
    base.pin_revision(folder)?;
    Ok(companions.commit()?)
}

/// Writes a whole model into `folder`.
pub(crate) fn save_weights(
    weights: &Weights,
    checkpoint: &Checkpoint,
    recipe: &Recipe<'_>,
    folder: &Path,
    base: &BaseModel,
) -> Result<(), Error> {
    let mut writer = CheckpointWriter::create(checkpoint, folder, recipe.storage)?;
    for spec in recipe.trained {
        let weight = weights.get(spec.slot).expect("every trained weight is loaded");
        writer.write_floats(spec, |start, out| weight.decode_into(start, out))?;
    }
    Ok(writer.finish_with(&base.amended_files)?)
}
