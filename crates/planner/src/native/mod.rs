//! Plans for tightfit's own trainer. They sum the same footprints that the trainer's parts allocate from.

mod gpu;
mod passes;
mod state;
mod weights;

use tightfit_model::internal::{CheckpointWriter, Storage};

use crate::ledger::{Ledger, Ledgers, total};
use crate::scenario::Scenario;
use crate::{Component, Error, Job, Phase, Task};

use passes::Pass;
pub(crate) use passes::{forward_capacity, training_capacity};
pub(crate) use state::whole_state;

/// What the run holds in RAM, on any GPU and on disk.
pub(crate) fn ledgers(scenario: &Scenario<'_>) -> Result<Ledgers, Error> {
    let storage = scenario.storage()?;
    let mut device = Ledger::default();
    let ram = if scenario.job.task == Task::Export {
        export_ledger(scenario, &storage)?
    } else {
        let passes = passes(scenario)?;
        if scenario.job.on_gpu {
            device = gpu::device_ledger(scenario, &storage, &passes)?;
        }
        ram_ledger(scenario, &storage, &passes)?
    };
    let disk = disk_ledger(scenario, &storage, &ram)?;
    Ok(Ledgers { ram, device, disk })
}

/// What a reader of the plan could not tell from the job.
pub(crate) fn assumptions(job: &Job) -> Vec<String> {
    if job.task != Task::Inference {
        return Vec::new();
    }
    vec!["The cache is f32, and prompts go in 256 tokens at a time".into()]
}

/// The phases that follow loading, each with what it holds beside the model.
fn passes(scenario: &Scenario<'_>) -> Result<Vec<(Phase, Pass)>, Error> {
    let job = scenario.job;
    let mut phases = Vec::new();
    if job.task == Task::Train {
        phases.push((Phase::Step, passes::decoder(scenario, training_capacity(scenario))?));
    }
    if let Some(shape) = scenario.evaluation_shape {
        phases.push((Phase::Evaluate, passes::decoder(scenario, forward_capacity(scenario, shape))?));
    }
    if let Some(shape) = scenario.generation_shape
        && let Some(dimensions) = scenario.model.outline.dimensions()
    {
        phases.push((Phase::Generate, passes::generator(scenario, shape, dimensions)?));
    } else if job.task == Task::Inference {
        // For a model that cannot generate text, inference is a forward pass.
        phases.push((Phase::Generate, passes::decoder(scenario, forward_capacity(scenario, scenario.shape))?));
    }
    if job.task == Task::Train {
        phases.push((Phase::Save, Pass { ram: vec![(Component::Scratch, saving_bytes(scenario))], gpu: Vec::new() }));
    }
    Ok(phases)
}

fn ram_ledger(scenario: &Scenario<'_>, storage: &Storage, passes: &[(Phase, Pass)]) -> Result<Ledger, Error> {
    let job = scenario.job;
    let bookkeeping = (Component::Bookkeeping, weights::bookkeeping_bytes(scenario));
    let mut loaded = Vec::from(weights::resident(scenario, storage, |_| true)?);
    loaded.push(bookkeeping);
    let mut loading = vec![(Component::Scratch, weights::loading_bytes(scenario, storage)?)];
    if job.task == Task::Train && job.loftq {
        // LoftQ runs once the base is loaded and before there are gradients, so the larger of the two is the peak.
        let adapters = (Component::Adapters, state::adapter_bytes(scenario));
        let loftq = vec![adapters, (Component::Scratch, weights::loftq_bytes(scenario)?)];
        if total(&loftq) >= total(&loading) {
            loading = loftq;
        }
    }

    // `held` is what stays in memory until the run ends.
    let mut held = loaded.clone();
    if job.on_gpu {
        loading.extend(gpu::in_ram_while_loading(scenario));
        held = gpu::kept_in_ram(scenario, storage)?;
        held.push(bookkeeping);
    } else if job.task == Task::Train {
        held.extend(state::in_memory(scenario)?);
    }
    let mut phases = vec![(Phase::Prepare, Vec::new()), (Phase::Load, [loaded, loading].concat())];
    phases.extend(passes.iter().map(|(phase, pass)| (*phase, [&held[..], &pass.ram].concat())));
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
