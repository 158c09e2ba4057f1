//! `tightfit plan`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tightfit_model::CONFIG_FILE;
use tightfit_planner::{Ceiling, Device, Job, Outline, Plan, Planner, Runtime, Task, Verdict};

use crate::args::PlanOptions;
use crate::source::Source;
use crate::terminal::{bytes, count, print};
use crate::{Refusal, process, report, source};

const MOST_CELLS: usize = 10_000;

pub fn run(options: &PlanOptions, host_bytes: usize, json: bool) -> Result<()> {
    let model = match options.instead.as_ref().or(options.model.as_ref()) {
        _ if options.list_devices => return list_devices(json),
        Some(model) if !options.list_models => model,
        _ => return list_models(json),
    };
    let device = options.device.as_deref().map(Device::find).transpose()?;
    let (runtime, outline) =
        (runtime(options, device.as_ref())?, source::outline(model, options.hub.revision.as_deref())?);
    let jobs: Vec<_> = options.job.jobs().take(MOST_CELLS + 1).map(|job| completed(job, options, runtime)).collect();
    if jobs.len() > MOST_CELLS {
        bail!(Refusal::bad_usage(format!("the lists give more than {MOST_CELLS} combinations. Shorten them")));
    }
    let mut planner = Planner::new(&outline, ceiling(options, device.as_ref(), runtime)?);
    if runtime == Runtime::Tightfit {
        let folder = folder_at_hand(model, options.hub.revision.as_deref())?;
        planner = process::before_start(planner, &outline, folder.as_deref(), jobs[0].threads, host_bytes);
    }
    let plan = planner.plan(&jobs[0])?;
    let grid =
        jobs.iter().filter(|_| jobs.len() > 1).map(|job| planner.plan_alone(job)).collect::<Result<Vec<_>, _>>()?;

    if json {
        let mut object = report::plan_json(model, &plan);
        if !grid.is_empty() {
            object["grid"] = grid.iter().map(cell_json).collect();
        }
        print(object)?;
    } else {
        print(report::plan_text(model, &outline, &plan))?;
        print(report::comparisons_text(&plan, &grid))?;
    }
    if grid.iter().any(|cell| cell.verdict != Verdict::WontFit) { Ok(()) } else { Ok(report::require_fit(&plan)?) }
}

/// Where the model's other files are, if any are on this machine. A built-in name takes no network.
fn folder_at_hand(model: &str, revision: Option<&str>) -> Result<Option<PathBuf>> {
    let path = Path::new(model);
    if path.is_file() {
        return Ok(if path.ends_with(CONFIG_FILE) { path.parent().map(PathBuf::from) } else { None });
    }
    if path.is_dir() || Outline::parse(model)?.is_some() {
        return Ok(Source::folder_at_hand(model, revision));
    }
    Ok(Some(Source::resolve(model, revision)?.folder()?.into()))
}

fn cell_json(plan: &Plan) -> Value {
    let Plan { job, peak_bytes, reserve_bytes, verdict, trainable_params, tactics, .. } = plan;
    json!({
        "rank": job.rank, "seq_len": job.seq_len, "micro_batch": job.micro_batch, "method": job.method,
        "quant": job.quantization.quant, "tactics": tactics, "trainable_params": trainable_params,
        "peak_bytes": peak_bytes, "reserve_bytes": reserve_bytes, "verdict": verdict,
    })
}

/// Adds the options that only `plan` has.
fn completed(mut job: Job, options: &PlanOptions, runtime: Runtime) -> Job {
    (job.runtime, job.gpus, job.sharding) = (runtime, options.gpus, options.sharding);
    (job.no_upcast, job.quantization.bits) = (options.no_upcast, options.bits);
    job.task = if options.inference { Task::Inference } else { Task::Train };
    job
}

fn runtime(options: &PlanOptions, device: Option<&Device>) -> Result<Runtime, Refusal> {
    match (options.runtime, device.filter(|device| device.is_gpu)) {
        (None | Some(Runtime::Pytorch), Some(_)) => Ok(Runtime::Pytorch),
        (Some(runtime), Some(gpu)) => {
            Err(Refusal::bad_usage(format!("--runtime {runtime} does not run on {}. Use --runtime pytorch", gpu.name)))
        }
        (runtime, None) => Ok(runtime.unwrap_or(Runtime::Tightfit)),
    }
}

fn ceiling(options: &PlanOptions, device: Option<&Device>, runtime: Runtime) -> Result<Ceiling> {
    let budget = options.job.resources.budget;
    match (device, budget) {
        (Some(device), Some(budget)) => Ok(device.ceiling().with_budget(budget)),
        (Some(device), None) => Ok(device.ceiling()),
        (None, None) if runtime == Runtime::Pytorch => {
            if let Some(ceiling) = Ceiling::this_machines_gpus(options.gpus) {
                return Ok(ceiling);
            }
            let mut ceiling = super::ceiling(None)?;
            ceiling.source += ", as no NVIDIA GPU was found";
            if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
                ceiling.source += " among CUDA_VISIBLE_DEVICES";
            }
            ceiling.source += "; name one with --device";
            Ok(ceiling)
        }
        (None, _) => super::ceiling(budget),
    }
}

fn list_devices(json: bool) -> Result<()> {
    if json {
        return print(json!({"devices": Device::all().collect::<Vec<_>>()}));
    }
    Device::all().try_for_each(|device| print(format!("{:<16}{:>10} usable", device.name, bytes(device.usable_bytes))))
}

fn list_models(json: bool) -> Result<()> {
    let models = Outline::built_in_ids().filter_map(|id| Some((id, Outline::built_in(id)?)));
    let families: Vec<_> = Outline::families().collect();
    if json {
        let row = |(id, model): (_, Outline)| json!({"id": id, "family": model.family(), "params": model.parameters()});
        return print(json!({"models": Value::from_iter(models.map(row)), "families": families}));
    }
    for (id, model) in models {
        print(format!("{id:<40}{:<14}{:>16}", model.family(), count(model.parameters())))?;
    }
    print(format!("\nA config.json may have the model_type {}", families.join(", ")))
}
