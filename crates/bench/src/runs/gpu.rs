//! Whole runs on a GPU against their plans.

use anyhow::{Context, Result, ensure};
use tightfit_planner::Plan;

use super::cases::{self, Case};
use super::{Workspace, train_arguments};
use crate::{CountingAllocator, GpuRun, Options};

/// Measures every case for a GPU on the one that `device` names.
pub(crate) fn measure(allocator: &CountingAllocator, options: &Options, device: &str) -> Result<Vec<GpuRun>> {
    ensure!(!options.command.is_empty(), "runs on a GPU need the `tightfit` command");
    let mut runs = Vec::new();
    for model in cases::models_for_gpu(options.quick) {
        let folder = tempfile::tempdir()?;
        let section = format!("Training {} on a GPU", model.name);
        let workspace = Workspace { allocator, command: &options.command, folder: folder.path(), section };
        workspace.prepare(&model)?;
        for case in &model.cases {
            runs.push(measure_case(&workspace, case, device)?);
        }
    }
    Ok(runs)
}

fn measure_case(workspace: &Workspace<'_>, case: &Case, device: &str) -> Result<GpuRun> {
    let mut arguments = format!("{} --device {device}", train_arguments(case));
    if case.has_smallest_budget {
        arguments += &format!(" --gpu-budget {}", workspace.smallest_budget(&arguments, "--gpu-budget")?);
    }
    let result = workspace.run_command(&arguments)?;
    let plan: Plan = serde_json::from_value(result["plan"].clone())?;
    case.check_tactics(plan.tactics)?;
    let number = |pointer: &str| {
        let number = result.pointer(pointer).and_then(|value| value.as_u64());
        number.map(|number| number as usize).with_context(|| format!("tightfit {arguments} gave no {pointer}"))
    };
    Ok(GpuRun {
        section: workspace.section.clone(),
        case: case.name.into(),
        planned_gpu_bytes: number("/planned_gpu_bytes")?,
        gpu_bytes: number("/peak_gpu_bytes")?,
        planned_bytes: plan.peak_bytes,
        rss_bytes: number("/peak_rss_bytes").ok(),
        step_buffers: number("/gpu_step/buffers")?,
        step_readbacks: number("/gpu_step/readbacks")?,
        inputs_leave: plan.tactics.inputs_in_ram || plan.tactics.inputs_on_disk,
    })
}
