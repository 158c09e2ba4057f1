//! What a run has trained, on its way to or from a file.

use std::path::Path;

use bytemuck::cast_slice_mut;
use tightfit_lora::internal::{PeftEntry, PeftKind, PeftWriter};
use tightfit_model::internal::{CheckpointWriter, Slot, TableAdapter, Tensor, TensorSpec, Weights};
use tightfit_model::{Architecture, Checkpoint};
use tightfit_optim4bit::half::bf16;
use tightfit_planner::internal::Recipe;
use tightfit_store::internal::Dtype;
use tightfit_transformer::internal::{AdapterPart, AdapterStore};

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

/// How PEFT knows each of the `adapters`, in the order of their slots.
pub(crate) fn peft_entries<'a>(architecture: &'a Architecture, adapters: &AdapterStore) -> Vec<PeftEntry<'a>> {
    let kind = |spec: &TensorSpec| match architecture.as_ref().table_adapter(spec.slot) {
        Some(TableAdapter::Rows(tokens)) => PeftKind::Rows(tokens),
        Some(TableAdapter::Whole) => PeftKind::Whole,
        _ if spec.slot == Slot::Embedding => PeftKind::Embedding,
        _ if spec.is_routed() => PeftKind::Routed,
        _ => PeftKind::Linear,
    };
    let entry = |spec: &'a TensorSpec| {
        Some(PeftEntry { module: spec.module(), shape: adapters.shape(spec.slot)?, kind: kind(spec) })
    };
    architecture.adaptable().into_iter().filter_map(entry).collect()
}

/// Writes the engine's adapters, which are these `entries`, into `folder` as PEFT does, with the base's tokenizer
/// beside them.
pub(crate) fn save_adapters(
    engine: &mut dyn Engine,
    entries: &[PeftEntry<'_>],
    checkpoint: &Checkpoint,
    folder: &Path,
    base: &BaseModel,
) -> Result<(), Error> {
    let companions = checkpoint.companions(folder, &base.amended_files)?.keeping_other_formats();
    let mut writer = PeftWriter::create(folder, &base.name, entries)?;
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
