//! What training keeps from one step to the next: the adapters, the gradients and the optimizer's moments.

use crate::ledger::{Entry, F32_BYTES};
use crate::scenario::Scenario;
use crate::{Component, Error, Method};

/// The whole state, wherever it is.
pub(crate) fn whole_state(scenario: &Scenario<'_>) -> Result<[Entry; 3], Error> {
    let precision = scenario.job.optimizer().precision();
    let mut moment_bytes = 0.0;
    for tensors in scenario.trained_tensors() {
        moment_bytes += precision.footprint(tensors.len)? as f64 * tensors.count as f64;
    }
    let trained_bytes = F32_BYTES * scenario.trained_values();
    Ok([
        (Component::Adapters, if scenario.job.has_adapters() { trained_bytes } else { 0.0 }),
        (Component::Gradients, trained_bytes),
        (Component::Optimizer, moment_bytes),
    ])
}

/// The part of it that is in memory. If it is streamed, that is one layer's adapters and gradients, and one tensor's
/// moments.
pub(super) fn in_memory(scenario: &Scenario<'_>) -> Result<[Entry; 3], Error> {
    let adapters = (Component::Adapters, adapter_bytes(scenario));
    if !scenario.tactics.streamed_adapters {
        let [_, gradients, moments] = whole_state(scenario)?;
        return Ok([adapters, gradients, moments]);
    }
    Ok([adapters, (Component::Gradients, largest_layer_bytes(scenario)), largest_moments(scenario)?])
}

/// The moments of the largest tensor.
pub(super) fn largest_moments(scenario: &Scenario<'_>) -> Result<Entry, Error> {
    let precision = scenario.job.optimizer().precision();
    let mut moment_bytes = 0;
    for tensors in scenario.trained_tensors() {
        moment_bytes = moment_bytes.max(precision.footprint(tensors.len)?);
    }
    Ok((Component::Optimizer, moment_bytes as f64))
}

/// The bytes that adapters take in memory.
pub(super) fn adapter_bytes(scenario: &Scenario<'_>) -> f64 {
    if !scenario.job.has_adapters() {
        return 0.0;
    }
    let is_streamed = scenario.tactics.streamed_adapters;
    let mut bytes = if is_streamed { largest_layer_bytes(scenario) } else { F32_BYTES * scenario.trained_values() };
    if scenario.job.method == Method::Dora {
        // DoRA caches the norm of each row of each adapted weight.
        let rows: usize = scenario.adapters.sets().map(|layer| layer.outputs).sum();
        bytes += F32_BYTES * rows as f64;
    }
    bytes
}

/// The bytes of the adapters in the layer that has the largest.
pub(super) fn largest_layer_bytes(scenario: &Scenario<'_>) -> f64 {
    let job = scenario.job;
    let values = scenario.adapters.sets().map(|layer| layer.values(job.rank, job.method == Method::Dora));
    F32_BYTES * values.fold(0.0, f64::max)
}
