//! What a run has trained, on its way to or from a file.

use std::path::Path;

use bytemuck::cast_slice_mut;
use tightfit_lora::internal::{AdapterShape, PeftWriter};
use tightfit_model::Checkpoint;
use tightfit_model::internal::{CheckpointWriter, Tensor, Weights};
use tightfit_optim4bit::half::bf16;
use tightfit_planner::internal::Recipe;
use tightfit_store::internal::Dtype;
use tightfit_transformer::internal::AdapterPart;

use crate::engine::{Access, Engine};
use crate::{BaseModel, Error};

/// Shows `visit` every trained tensor's type and bytes, in the order in which a checkpoint has them.
pub(crate) fn visit_trained_bytes(
    engine: &mut dyn Engine,
    access: Access,
    mut visit: impl FnMut(Dtype, &mut [u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    if !engine.trains_weights() {
        return engine.visit_adapters(AdapterPart::Values, access, &mut |tensors| {
            tensors.iter_mut().try_for_each(|tensor| visit(Dtype::F32, cast_slice_mut(tensor)))
        });
    }
    let parameters = if access == Access::Write { engine.parameters_mut()? } else { engine.parameters()? };
    let weights = parameters.trained_weights.into_iter().flat_map(Weights::values_mut);
    weights.filter_map(weight_bytes).try_for_each(|(dtype, bytes)| visit(dtype, bytes))
}

/// A weight's type and bytes, if it is in one of the two types that can be trained.
fn weight_bytes(weight: &mut Tensor) -> Option<(Dtype, &mut [u8])> {
    if weight.floats_mut::<bf16>().is_some() {
        Some((Dtype::Bf16, cast_slice_mut(weight.floats_mut::<bf16>()?)))
    } else {
        Some((Dtype::F32, cast_slice_mut(weight.floats_mut::<f32>()?)))
    }
}

/// Writes the engine's adapters, which have these paths and shapes, into `folder` as PEFT does, with the base's tokenizer
/// beside them.
pub(crate) fn save_adapters(
    engine: &mut dyn Engine,
    modules: &[(&str, AdapterShape)],
    checkpoint: &Checkpoint,
    folder: &Path,
    base: &BaseModel,
) -> Result<(), Error> {
    let companions = checkpoint.companions(folder, &base.amended_files)?.keeping_other_formats();
    let mut writer = PeftWriter::create(folder, &base.name, modules)?;
    engine.visit_adapters(AdapterPart::Values, Access::Read, &mut |tensors| {
        Ok(tensors.iter().try_for_each(|tensor| writer.write(tensor))?)
    })?;
    writer.commit()?;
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
