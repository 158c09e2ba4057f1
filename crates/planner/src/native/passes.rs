//! What a pass through the model takes in tightfit, beside the weights.

use tightfit_model::Dimensions;
use tightfit_model::internal::TableAdapter;
use tightfit_transformer::internal::gpu_sizes::GpuFootprint;
use tightfit_transformer::internal::{AdapterRoom, Batch, Capacity, Footprint, Generator};

use crate::ledger::{Entry, F32_BYTES};
use crate::scenario::Scenario;
use crate::{Component, Error, Method, Shape, Task};

/// The most activations in the MLPs of all layers for which a footprint is computed.
const MOST_MLP_ACTIVATIONS: f64 = 1e17;

/// The room that the decoder needs for forward passes of `shape`.
pub(crate) fn forward_capacity(scenario: &Scenario<'_>, shape: Shape) -> Capacity {
    let job = scenario.job;
    shape
        .capacity(job.threads)
        .with_adapters(adapter_room(scenario))
        .with_precision(job.forward_precision().arithmetic())
}

/// The room that the decoder needs for the forward and backward passes of a training step.
pub(crate) fn training_capacity(scenario: &Scenario<'_>) -> Capacity {
    let forward = forward_capacity(scenario, scenario.shape).with_precision(scenario.job.precision.arithmetic());
    let mut capacity = forward.with_backward(scenario.backward_layers(), scenario.tactics.recomputed_layers);
    if scenario.tactics.inputs_on_disk || scenario.tactics.inputs_in_ram {
        capacity = capacity.with_inputs_on_disk();
    }
    match scenario.shape.sweep {
        Some(sweep) => capacity.with_sweep(sweep.micro_batches, sweep.tokens),
        None => capacity,
    }
}

/// The bytes of a training step's activations that wait in a temporary file.
pub(super) fn activations_on_disk(scenario: &Scenario<'_>) -> Result<f64, Error> {
    let Some(dimensions) = scenario.model.outline.dimensions().filter(|_| scenario.tactics.inputs_on_disk) else {
        return Ok(0.0);
    };
    let capacity = training_capacity(scenario);
    check_size(capacity, dimensions)?;
    Ok(capacity.footprint(dimensions)?.disk as f64)
}

/// The room for the adapters of the layer that has the largest ones.
fn adapter_room(scenario: &Scenario<'_>) -> AdapterRoom {
    let job = scenario.job;
    if job.task != Task::Train {
        return scenario.loaded_adapters.room;
    }
    let adapters = scenario.adapters;
    let ranks = adapters.sets().map(|set| set.ranks(job.rank)).max().unwrap_or(0);
    let outputs = adapters.sets().map(|set| set.outputs).max().unwrap_or(0);
    let magnitudes = if job.method == Method::Dora { outputs } else { 0 };
    let table_rank = adapters.groups.iter().filter_map(|group| {
        let slot = scenario.model.groups[group.tensor_group].spec.slot;
        let is_low_rank = *scenario.model.outline.table_adapter(slot)? == TableAdapter::LowRank;
        Some(if is_low_rank { group.rank(job.rank) } else { 0 })
    });
    AdapterRoom::new(ranks, magnitudes, job.dropout > 0.0).with_table_rank(table_rank.max())
}

/// What a pass holds in each memory.
#[derive(Default)]
pub(super) struct Pass {
    pub ram: Vec<Entry>,
    pub gpu: Vec<Entry>,
}

/// What a decoder with this capacity holds. For a model that is not a transformer, only the activations are known.
pub(super) fn decoder(scenario: &Scenario<'_>, capacity: Capacity) -> Result<Pass, Error> {
    let Some(dimensions) = scenario.model.outline.dimensions() else {
        return Ok(Pass {
            ram: vec![(Component::Activations, F32_BYTES * scenario.linear_activations())],
            gpu: Vec::new(),
        });
    };
    check_size(capacity, dimensions)?;
    if scenario.job.on_gpu {
        return Ok(on_gpu(scenario, GpuFootprint::of(dimensions, &capacity)?, capacity, |cache| cache as f64));
    }
    Ok(on_cpu(capacity.footprint(dimensions)?, capacity, |cache| cache as f64))
}

/// What generating text holds once the context is full.
pub(super) fn generator(scenario: &Scenario<'_>, shape: Shape, dimensions: &Dimensions) -> Result<Pass, Error> {
    let sequences = shape.sequences.map_or(1, |sequences| sequences.count);
    // No decoder holds this many tokens, but a plan can still say what they would take.
    let is_beyond_limit = sequences.saturating_mul(shape.cached) > Capacity::MOST_CACHED_TOKENS;
    let (shape, copies) = if is_beyond_limit { (shape.with_sequence_count(1), sequences) } else { (shape, 1) };
    let capacity = forward_capacity(scenario, shape);
    check_size(capacity, dimensions)?;
    let cache_bytes = |cache: usize| match scenario.model.outline.obstacle() {
        None => cache as f64 * copies as f64,
        // A family that tightfit does not run may have latent or recurrent layers, which cache less.
        Some(_) => F32_BYTES * scenario.model.cached_values(sequences, shape.cached),
    };
    if scenario.job.on_gpu {
        return Ok(on_gpu(scenario, Generator::gpu_footprint(dimensions, capacity)?, capacity, cache_bytes));
    }
    Ok(on_cpu(Generator::footprint(dimensions, capacity)?, capacity, cache_bytes))
}

fn on_cpu(footprint: Footprint, capacity: Capacity, cache_bytes: impl Fn(usize) -> f64) -> Pass {
    let mut ram = entries(&footprint, cache_bytes(footprint.cache));
    let batches = capacity.batches() * (size_of::<Batch>() + Batch::footprint(capacity.tokens()));
    ram.push((Component::Scratch, batches as f64));
    Pass { ram, gpu: Vec::new() }
}

fn on_gpu(
    scenario: &Scenario<'_>,
    footprint: GpuFootprint,
    capacity: Capacity,
    cache_bytes: impl Fn(usize) -> f64,
) -> Pass {
    let mut pass = on_cpu(footprint.host, capacity, |_| 0.0);
    if scenario.tactics.inputs_in_ram {
        pass.ram.push((Component::Activations, footprint.device.disk as f64));
    }
    Pass { gpu: entries(&footprint.device, cache_bytes(footprint.device.cache)), ..pass }
}

/// Refuses a pass whose footprint could overflow.
///
/// Experts make a layer wider than any single field of a config can, and so wider than the decoder's checks allow for.
fn check_size(capacity: Capacity, dimensions: &Dimensions) -> Result<(), Error> {
    let mlp_activations = capacity.sweep_tokens() as f64 * dimensions.intermediate as f64 * dimensions.layers as f64;
    if mlp_activations > MOST_MLP_ACTIVATIONS { Err(Error::TooLarge) } else { Ok(()) }
}

fn entries(footprint: &Footprint, cache_bytes: f64) -> Vec<Entry> {
    vec![
        (Component::Activations, footprint.activations as f64),
        (Component::Logits, footprint.logits as f64),
        (Component::KvCache, cache_bytes),
        (Component::Scratch, footprint.scratch as f64),
    ]
}
