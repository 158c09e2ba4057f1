//! What a job on a GPU holds there, and what it leaves on the host.

use tightfit_model::internal::{Storage, TABLE_ROWS};
use tightfit_quant_core::Part;
use tightfit_transformer::internal::gpu_sizes::{ALIGNMENT_BYTES, FIXED_BYTES, TENSOR_BYTES, TRANSFER_BYTES};

use super::passes::Pass;
use super::weights::{LAYER_BUFFERS, buffer_bytes};
use super::{state, weights};
use crate::ledger::{Entry, F32_BYTES, Ledger, total};
use crate::model::is_table;
use crate::scenario::Scenario;
use crate::{Component, Error, Phase, Task};

/// A driver may round each buffer up to 64 KiB, and all but two of them have at least 64 MiB.
const ROUNDING_SHARE: f64 = 1.0 / 1024.0;

pub(super) fn device_ledger(
    scenario: &Scenario<'_>,
    storage: &Storage,
    passes: &[(Phase, Pass)],
) -> Result<Ledger, Error> {
    let mut held = Vec::from(weights_on_gpu(scenario, storage)?);
    if scenario.job.task == Task::Train {
        let [_, gradients, moments] = state::whole_state(scenario)?;
        held.extend([(Component::Adapters, state::adapter_bytes(scenario)), gradients, moments]);
    } else {
        held.push((Component::Adapters, F32_BYTES * scenario.loaded_adapters.values as f64));
    }
    // A trained tensor aligns its gradient and its moments.
    let trained: usize = scenario.trained_tensors().iter().map(|tensors| tensors.count).sum();
    let padding = TENSOR_BYTES * scenario.model.outline.tensors().len() + 2 * ALIGNMENT_BYTES * trained;
    held.push((Component::Scratch, (FIXED_BYTES + padding) as f64));

    let with_rounding = |mut entries: Vec<Entry>| {
        entries.push((Component::Scratch, ROUNDING_SHARE * total(&entries)));
        entries
    };
    // The GPU is open, and has timed its kernels, before the data is read.
    let mut phases = vec![(Phase::Prepare, vec![(Component::Scratch, FIXED_BYTES as f64)])];
    phases.push((Phase::Load, with_rounding(held.clone())));
    phases.extend(passes.iter().map(|(phase, pass)| (*phase, with_rounding([&held[..], &pass.gpu].concat()))));
    Ok(Ledger { phases, between_passes: held, reserve_bytes: 0.0 })
}

/// The weights that stay on the GPU, with the places that the others are sent to.
fn weights_on_gpu(scenario: &Scenario<'_>, storage: &Storage) -> Result<[Entry; 3], Error> {
    let model = scenario.model;
    let mut staying = vec![0.0; model.groups.len()];
    // A slot has room for the most codes of any layer, and for the most scales.
    let mut streamed_codes = staying.clone();
    let mut streamed_scales = staying.clone();
    for (group, spec) in model.specs().enumerate() {
        let format = storage.format_of(spec);
        let bytes = storage.footprint(spec)? as f64;
        if !scenario.tactics.fetched().covers(spec) {
            staying[group] = bytes;
        } else if is_table(spec) {
            let (vocabulary, hidden) = spec.matrix_shape();
            staying[group] = format.footprint(&[TABLE_ROWS.min(vocabulary), hidden])? as f64;
        } else {
            streamed_codes[group] = format.part_bytes(&spec.shape, Part::Codes)? as f64;
            streamed_scales[group] = bytes - streamed_codes[group];
        }
    }
    let [(weights, weight_bytes), embeddings, head] = model.weight_entries(&staying);
    let places = [streamed_codes, streamed_scales].map(|bytes| buffer_bytes(model, &bytes));
    let place_bytes: f64 = places.iter().map(|[layer, expert]| LAYER_BUFFERS * layer + expert).sum();
    Ok([(weights, weight_bytes + place_bytes), embeddings, head])
}

/// What the host has beside the weights, until the model is on the GPU. LoftQ's adapters are counted with its work.
pub(super) fn in_ram_while_loading(scenario: &Scenario<'_>) -> [Entry; 2] {
    let adapters = if scenario.job.loftq { 0.0 } else { state::adapter_bytes(scenario) };
    [(Component::Adapters, adapters), (Component::Scratch, TRANSFER_BYTES as f64)]
}

/// The host keeps the weights that it sends, and those that it must save. Adapters and moments pass through it a layer or a
/// tensor at a time.
pub(super) fn kept_in_ram(scenario: &Scenario<'_>, storage: &Storage) -> Result<Vec<Entry>, Error> {
    let is_kept = |spec: &_| scenario.job.trains_weights() || scenario.tactics.fetched().covers(spec);
    let mut kept = Vec::from(weights::resident(scenario, storage, is_kept)?);
    if scenario.job.task == Task::Train {
        // Moments that are read from a checkpoint grow by doubling.
        let (moments, bytes) = state::largest_moments(scenario)?;
        kept.extend([(Component::Adapters, state::largest_layer_bytes(scenario)), (moments, 2.0 * bytes)]);
    }
    Ok(kept)
}
