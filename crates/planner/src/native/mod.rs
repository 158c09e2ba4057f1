//! Plans for tightfit's own trainer. They sum the same footprints that the trainer's parts allocate from.

mod passes;
mod state;
mod weights;

use tightfit_model::internal::{CheckpointWriter, Storage};

use crate::ledger::{Entry, Ledger, Ledgers, total};
use crate::scenario::Scenario;
use crate::{Component, Error, Job, Phase, Task};

pub(crate) use passes::{forward_capacity, training_capacity};
pub(crate) use state::whole_state;

/// What the run holds in RAM and on disk. It runs on the CPU, so it holds nothing on a device.
pub(crate) fn ledgers(scenario: &Scenario<'_>) -> Result<Ledgers, Error> {
    let storage = scenario.storage()?;
    let ram = ram_ledger(scenario, &storage)?;
    let disk = disk_ledger(scenario, &storage, &ram)?;
    Ok(Ledgers { ram, device: Ledger::default(), disk })
}

/// What a reader of the plan could not tell from the job.
pub(crate) fn assumptions(job: &Job) -> Vec<String> {
    if job.task != Task::Inference {
        return Vec::new();
    }
    vec!["The cache is f32, and prompts go in 256 tokens at a time".into()]
}

fn ram_ledger(scenario: &Scenario<'_>, storage: &Storage) -> Result<Ledger, Error> {
    let job = scenario.job;
    if job.task == Task::Export {
        return export_ledger(scenario, storage);
    }

    // `held` is what stays in memory until the run ends.
    let mut held = Vec::from(weights::resident(scenario, storage)?);
    held.push((Component::Bookkeeping, weights::bookkeeping_bytes(scenario)));
    let mut loading = vec![(Component::Scratch, weights::loading_bytes(scenario, storage)?)];
    if job.task == Task::Train && job.loftq {
        // LoftQ runs once the base is loaded and before there are gradients, so the larger of the two is the peak.
        let adapters = (Component::Adapters, state::adapter_bytes(scenario));
        let loftq = vec![adapters, (Component::Scratch, weights::loftq_bytes(scenario)?)];
        if total(&loftq) >= total(&loading) {
            loading = loftq;
        }
    }
    let mut phases = vec![(Phase::Prepare, Vec::new()), (Phase::Load, [&held[..], &loading].concat())];

    if job.task == Task::Train {
        held.extend(state::in_memory(scenario)?);
    }
    let mut add_phase = |phase, entries: Vec<Entry>| phases.push((phase, [&held[..], &entries].concat()));
    if job.task == Task::Train {
        add_phase(Phase::Step, passes::decoder(scenario, training_capacity(scenario))?);
    }
    if let Some(shape) = scenario.evaluation_shape {
        add_phase(Phase::Evaluate, passes::decoder(scenario, forward_capacity(scenario, shape))?);
    }
    if let Some(shape) = scenario.generation_shape
        && let Some(dimensions) = scenario.model.outline.dimensions()
    {
        add_phase(Phase::Generate, passes::generator(scenario, shape, dimensions)?);
    } else if job.task == Task::Inference {
        // For a model that cannot generate text, inference is a forward pass.
        add_phase(Phase::Generate, passes::decoder(scenario, forward_capacity(scenario, scenario.shape))?);
    }
    if job.task == Task::Train {
        add_phase(Phase::Save, vec![(Component::Scratch, saving_bytes(scenario))]);
    }
    Ok(Ledger { phases, between_passes: held, reserve_bytes: 0.0 })
}

/// An export reads and writes one tensor at a time, so it never loads the model.
fn export_ledger(scenario: &Scenario<'_>, storage: &Storage) -> Result<Ledger, Error> {
    let bookkeeping = (Component::Bookkeeping, weights::bookkeeping_bytes(scenario));
    let scratch = (Component::Scratch, weights::export_bytes(scenario, storage)?);
    let phases = vec![(Phase::Prepare, Vec::new()), (Phase::Save, vec![bookkeeping, scratch])];
    Ok(Ledger { phases, between_passes: vec![bookkeeping], reserve_bytes: 0.0 })
}

/// A temporary file is made while the model is loaded, or for the first step, and stays in all later phases of `ram`.
fn disk_ledger(scenario: &Scenario<'_>, storage: &Storage, ram: &Ledger) -> Result<Ledger, Error> {
    let mut loaded = Vec::from(weights::in_temporary_file(scenario, storage)?);
    if scenario.tactics.streamed_adapters {
        loaded.extend(whole_state(scenario)?);
    }
    let mut files = loaded.clone();
    files.push((Component::Activations, passes::activations_on_disk(scenario)?));
    if total(&files) == 0.0 {
        return Ok(Ledger::default());
    }
    let mut phases = Vec::new();
    for &(phase, _) in ram.phases.iter().filter(|(phase, _)| *phase >= Phase::Load) {
        phases.push((phase, if phase == Phase::Load { loaded.clone() } else { files.clone() }));
    }
    Ok(Ledger { phases, between_passes: files, reserve_bytes: 0.0 })
}

/// Adapters are written from where they are. A whole model goes through a writer's buffer.
fn saving_bytes(scenario: &Scenario<'_>) -> f64 {
    if !scenario.job.trains_weights() {
        return 0.0;
    }
    let transposing = scenario.model.specs().map(|spec| spec.transposing_bytes()).max().unwrap_or(0);
    (CheckpointWriter::WORKING_BYTES + transposing) as f64
}
