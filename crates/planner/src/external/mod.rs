//! Plans for other runtimes: PyTorch with transformers, PEFT and bitsandbytes, and MLX.
//!
//! tightfit has no footprints for these, so the plans count the tensors that each runtime's autograd keeps. The tests
//! hold PyTorch's plans to published peaks and to its own memory tracker.

mod activations;
mod attention;
mod phases;
mod settings;
mod setup;
mod weights;

use crate::ledger::{Entry, Ledger, Ledgers, total};
use crate::scenario::Scenario;
use crate::{Component, Error, Phase, Task};
use setup::Setup;
use weights::Weights;

pub(crate) use settings::{mlx_settings, pytorch_settings};

/// What the CUDA context and its libraries take outside PyTorch's allocator.
const CUDA_CONTEXT_BYTES: f64 = 500e6;
/// The allocator keeps blocks that it cannot reuse. They come to this share of what is allocated and freed in a step.
const FRAGMENTATION: f64 = 1.0 / 3.0;
/// The share that is added to each of PyTorch's phases after loading, so that no peak measured on a GPU is above its
/// plan. It stands for cuBLAS's workspaces, rotary tables, the allocator's rounding, and what differs between versions
/// of transformers.
const MARGIN: f64 = 0.01;
/// The margin on several GPUs, where measured peaks scatter more.
const MARGIN_ON_SEVERAL_GPUS: f64 = 0.05;

/// What the run holds on one GPU. What these runtimes hold in RAM or on disk is not planned.
pub(crate) fn ledgers(scenario: &Scenario<'_>) -> Result<Ledgers, Error> {
    Ok(Ledgers { device: device_ledger(&Setup::new(scenario))?, ..Ledgers::default() })
}

fn device_ledger(setup: &Setup<'_>) -> Result<Ledger, Error> {
    let weights = Weights::new(setup)?;
    let mut phases = match setup.job.task {
        Task::Train => phases::training(setup, &weights),
        _ => phases::forward_only(setup, &weights),
    };
    let (_, last_phase) = phases.last().expect("every job has phases");
    let between_passes: Vec<Entry> = last_phase.iter().copied().filter(|&(part, _)| outlives_a_pass(part)).collect();
    let peak = phases.iter().map(|(_, entries)| total(entries)).fold(0.0, f64::max);
    let fragmentation = FRAGMENTATION * (peak - total(&between_passes));
    if setup.is_mlx() {
        return Ok(Ledger { phases, between_passes, reserve_bytes: fragmentation });
    }

    let margin = if setup.job.gpus > 1 { MARGIN_ON_SEVERAL_GPUS } else { MARGIN };
    for (phase, entries) in &mut phases {
        if *phase != Phase::Load {
            entries.push((Component::Margin, margin * total(entries)));
        }
    }
    Ok(Ledger { phases, between_passes, reserve_bytes: CUDA_CONTEXT_BYTES + fragmentation })
}

fn outlives_a_pass(component: Component) -> bool {
    use Component::{Adapters, Embeddings, Head, KvCache, Optimizer, Weights};
    matches!(component, Weights | Embeddings | Head | Adapters | Optimizer | KvCache)
}
