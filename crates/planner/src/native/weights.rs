//! What the model's weights take in tightfit: once they are loaded, while they are loaded, and in an export.

use tightfit_lora::Adapter;
use tightfit_model::Streamed;
use tightfit_model::internal::{Base, CheckpointWriter, LayerSlot, Slot, Slots, Storage, Tensor, TensorSpec};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::Array2;

use crate::Error;
use crate::ledger::Entry;
use crate::model::{ModelSummary, is_table};
use crate::scenario::Scenario;

/// A bound on what describes one tensor: its name and shape in file headers, in the architecture and in the optimizer.
const DESCRIPTION_BYTES: usize = 1024;
/// A bound on what a tensor that is stored quantized adds to that: its parts are up to six tensors of a file.
const PARTS_DESCRIPTION_BYTES: usize = 2048;
/// A bound on the file buffers, the plan itself and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;
/// One streamed layer is read while another is in use.
pub(super) const LAYER_BUFFERS: f64 = 2.0;

/// Of the weights that `is_kept` accepts, those that are in RAM, with the buffers that the streamed ones are read into.
pub(super) fn resident(
    scenario: &Scenario<'_>,
    storage: &Storage,
    is_kept: impl Fn(&TensorSpec) -> bool,
) -> Result<[Entry; 3], Error> {
    let model = scenario.model;
    let mut resident_bytes = vec![0.0; model.groups.len()];
    let mut streamed_layer_bytes = vec![0.0; model.groups.len()];
    for (group, spec) in model.specs().enumerate().filter(|(_, spec)| is_kept(spec)) {
        let bytes = storage.footprint(spec)? as f64;
        if !scenario.tactics.streamed.covers(spec) {
            resident_bytes[group] = bytes;
        } else if is_table(spec) {
            // The matrix is [vocabulary, hidden], and only a slice of its rows is in memory.
            let (vocabulary, hidden) = spec.matrix_shape();
            let rows = Streamed::table_rows(spec.slot, model.outline.head_slot()).min(vocabulary);
            resident_bytes[group] = storage.format_of(spec).footprint(&[rows, hidden])? as f64;
        } else {
            streamed_layer_bytes[group] = bytes;
        }
    }
    let [(weights, weight_bytes), embeddings, head] = model.weight_entries(&resident_bytes);
    let [layer, expert] = buffer_bytes(model, &streamed_layer_bytes);
    let buffer_bytes = LAYER_BUFFERS * (layer + expert);
    Ok([(weights, weight_bytes + buffer_bytes), embeddings, head])
}

/// The size of a buffer that layers are read into without their experts, and of one that an expert is read into.
///
/// Reading replaces one tensor at a time, so a buffer may hold the largest tensor of every slot at once.
pub(super) fn buffer_bytes(model: &ModelSummary<'_>, bytes_per_group: &[f64]) -> [f64; 2] {
    let mut largest_in_slot: Vec<(LayerSlot, f64)> = Vec::new();
    let mut outside_experts = bytes_per_group.to_vec();
    for (spec, bytes) in model.specs().zip(&mut outside_experts) {
        let Slot::Layer(_, slot) = spec.slot else { continue };
        match largest_in_slot.iter_mut().find(|(seen, _)| *seen == slot.in_first_expert()) {
            Some((_, largest)) => *largest = largest.max(*bytes),
            None => largest_in_slot.push((slot.in_first_expert(), *bytes)),
        }
        if spec.slot.expert().is_some() {
            *bytes = 0.0;
        }
    }
    let all_slots = |of_expert: bool| -> f64 {
        largest_in_slot
            .iter()
            .filter(|(slot, _)| matches!(slot, LayerSlot::Expert(..)) == of_expert)
            .map(|(_, bytes)| bytes)
            .sum()
    };
    [model.largest_layer(&outside_experts).max(all_slots(false)), all_slots(true)]
}

/// The streamed weights that are first written to a temporary file.
pub(super) fn in_temporary_file(scenario: &Scenario<'_>, storage: &Storage) -> Result<[Entry; 3], Error> {
    let mut bytes_per_group = vec![0.0; scenario.model.groups.len()];
    for (group, spec) in scenario.model.specs().enumerate() {
        if scenario.tactics.streamed.covers(spec) && !streams_from_checkpoint(spec, storage) {
            bytes_per_group[group] = storage.footprint(spec)? as f64;
        }
    }
    Ok(scenario.model.weight_entries(&bytes_per_group))
}

/// Vectors are read from the model's own files, and so are matrices that are stored as they are needed.
fn streams_from_checkpoint(spec: &TensorSpec, storage: &Storage) -> bool {
    let is_ready = storage.format_of(spec) == spec.stored && spec.transposing_bytes() == 0;
    spec.is_vector() || spec.stored.scheme().is_some() || is_ready
}

/// The names, shapes and containers of all tensors.
pub(super) fn bookkeeping_bytes(scenario: &Scenario<'_>) -> f64 {
    let outline = scenario.model.outline;
    let containers = Slots::<Tensor>::footprint(outline)
        + Slots::<Adapter>::footprint(outline)
        + Slots::<tightfit_lora::Gradients>::footprint(outline)
        + Slots::<Array2<f32>>::footprint(outline);
    let trained_tensors: usize = scenario.trained_tensors().iter().map(|tensors| tensors.count).sum();
    let descriptions = DESCRIPTION_BYTES * (outline.tensors().len() + trained_tensors);
    let quantized = scenario.model.groups.iter().filter(|group| group.spec.stored.scheme().is_some());
    let parts: usize = quantized.map(|group| PARTS_DESCRIPTION_BYTES * group.count).sum();
    (containers + descriptions + parts + FIXED_BYTES) as f64
}

/// What reading and quantizing the weights takes for a moment, beyond the loaded model.
pub(super) fn loading_bytes(scenario: &Scenario<'_>, storage: &Storage) -> Result<f64, Error> {
    let model = scenario.model;
    let streamed = scenario.tactics.streamed;
    let mut for_streamed = if streamed == Streamed::Nothing { 0 } else { Base::WORKING_BYTES };
    let mut kept = vec![0.0; model.groups.len()];
    let mut temporary = vec![0.0; model.groups.len()];
    for (group, spec) in model.specs().enumerate() {
        if streamed.covers(spec) {
            for_streamed = for_streamed.max(storage.working_bytes(spec)?);
        } else {
            kept[group] = storage.footprint(spec)? as f64;
            temporary[group] = storage.working_bytes(spec)? as f64;
        }
    }
    Ok(model.loading_overshoot(&kept, &temporary).max(for_streamed as f64))
}

/// What LoftQ takes while it initializes an adapter: the original weight, and a second adapter.
pub(super) fn loftq_bytes(scenario: &Scenario<'_>) -> Result<f64, Error> {
    let as_stored = Storage::default();
    let mut largest = 0;
    for group in &scenario.adapters.groups {
        let spec = scenario.model.groups[group.tensor_group].spec;
        if !spec.is_projection() {
            continue;
        }
        let (outputs, inputs) = spec.matrix_shape();
        let adapter = size_of::<f32>() * (outputs + inputs) * group.rank(scenario.job.rank);
        // The buffer that the weight is read through is freed before the second adapter is made.
        let temporary = as_stored.working_bytes(spec)?.max(adapter);
        largest = largest.max(as_stored.footprint(spec)? + temporary);
    }
    Ok((largest + Scratch::footprint(scenario.job.threads)) as f64)
}

/// What an export holds: one whole projection or quantized tensor. Any other tensor is copied a piece at a time.
pub(super) fn export_bytes(scenario: &Scenario<'_>, storage: &Storage) -> Result<f64, Error> {
    let mut largest = 0;
    for spec in scenario.model.specs() {
        if spec.is_projection() || spec.stored.scheme().is_some() {
            let temporary = storage.working_bytes(spec)?.max(spec.transposing_bytes());
            largest = largest.max(storage.footprint(spec)? + temporary);
        }
    }
    Ok((largest + CheckpointWriter::WORKING_BYTES + Scratch::footprint(scenario.job.threads)) as f64)
}
