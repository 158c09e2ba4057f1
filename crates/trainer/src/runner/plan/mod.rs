//! Planning a job that has not started, for this machine or another.

mod command;
mod forecast;
mod largest;
mod target;

use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use serde_json::json;
use tightfit_model::internal::{CONFIG_FILE, has_weights};
use tightfit_planner::internal::message;
use tightfit_planner::{Job, Message, Outline, Plan, Precision, Runtime, Task, Verdict};

use super::Hub;
use super::memory::ModelPlan;
use super::model::{GgufSource, ModelSource};
use crate::Error;
use crate::options::PlanOptions;
use crate::text::Folders;
use forecast::Forecaster;
use target::Target;

pub use forecast::Forecast;
pub use largest::{KnownModel, LargestModels, largest_models};

/// The most combinations that the options' lists may give.
const MOST_CELLS: usize = 10_000;

/// What [`Runner::plan`](super::Runner::plan) found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PlanOutcome {
    /// The plan for the job or, if the options have lists, for the first value of each.
    #[serde(flatten)]
    pub first: ModelPlan,
    /// That job's speed and its command, if tightfit runs it.
    #[serde(flatten)]
    pub forecast: Option<Forecast>,
    /// The size of the weights, if the model is on the hub and they are not in the cache.
    pub download_bytes: usize,
    /// If the options have lists, a plan for each combination of their values.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "summarize_cells")]
    pub grid: Vec<Plan>,
}

impl PlanOutcome {
    /// Why no job of these fits and what would help, or `None` if one does.
    pub fn refusal(&self) -> Option<Message> {
        if self.grid.iter().any(|cell| cell.verdict != Verdict::WontFit) { None } else { self.first.refusal() }
    }
}

fn summarize_cells<S: Serializer>(grid: &[Plan], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(grid.iter().map(|plan| {
        json!({
            "rank": plan.job.rank,
            "seq_len": plan.job.seq_len,
            "micro_batch": plan.job.micro_batch,
            "method": plan.job.method,
            "quant": plan.job.quantization.quant,
            "tactics": plan.tactics,
            "trainable_params": plan.trainable_params,
            "peak_bytes": plan.peak_bytes,
            "reserve_bytes": plan.reserve_bytes,
            "disk_bytes": plan.disk_bytes,
            "verdict": plan.verdict,
        })
    }))
}

pub fn plan(options: &PlanOptions, hub: Option<&dyn Hub>, host_bytes: usize) -> Result<PlanOutcome, Error> {
    let gguf = GgufSource::resolve(&options.model, options.revision.as_deref(), hub)?;
    // No other runtime trains on such a file.
    let options =
        &PlanOptions { runtime: options.runtime.or(gguf.as_ref().map(|_| Runtime::Tightfit)), ..options.clone() };
    let target = Target::new(options, host_bytes)?;
    let (whole, folder, embedded) = match &gguf {
        Some(gguf) => {
            let headers = gguf.headers()?;
            let embedded = headers.tokenizer_files()?;
            (headers.architecture()?.as_ref().clone(), Some(gguf.path.clone()), embedded)
        }
        None => find_model(options, hub).map(|(outline, folder)| (outline, folder, Vec::new()))?,
    };
    let base = target.loaded_part(&whole);
    let mut jobs = jobs(options, &target)?;
    // The new tokens' ids are not known without the tokenizer, and any rows take the same memory.
    let vocabulary = base.dimensions().map_or(0, |sizes| sizes.vocabulary as u32);
    jobs.iter_mut()
        .for_each(|job| job.trained_tokens = (0..vocabulary).rev().take(options.job.new_tokens().len()).collect());
    let outline = &base.clone().with_tables(&jobs[0].table_changes(base)?)?;

    let folders = folder.as_deref().map(|base| Folders { base, embedded: &embedded, adapter: None });
    let planner = target.planner(outline, folders, &jobs[0]);
    let first = ModelPlan::new(&options.model, outline, planner.plan(&jobs[0])?);
    let mut grid = Vec::new();
    if jobs.len() > 1 {
        for job in &jobs {
            grid.push(planner.plan_alone(job)?);
        }
    }
    let forecast = Forecaster::new(options, &target).forecast(outline, &first)?;
    let is_on_hub = match gguf {
        Some(gguf) => !gguf.is_local(),
        None => !Path::new(&options.model).exists() && command::hub_id(&options.model).is_some(),
    };
    let download_bytes = if is_on_hub { largest::download_bytes(&whole, folder.as_deref())? } else { 0 };
    Ok(PlanOutcome { first, forecast, download_bytes, grid })
}

/// The model's shapes, and the folder of its other files if any are on this machine. Only a hub id that is not built in
/// takes the network, and then only for its config.
fn find_model(options: &PlanOptions, hub: Option<&dyn Hub>) -> Result<(Outline, Option<PathBuf>), Error> {
    let name = &options.model;
    let revision = options.revision.as_deref();
    let path = Path::new(name);
    if path.is_file() {
        let folder = if path.ends_with(CONFIG_FILE) { path.parent().map(PathBuf::from) } else { None };
        return Ok((read_outline(path)?, folder));
    }
    if path.is_dir() && has_weights(path) {
        return Ok((Outline::open(path)?, Some(path.into())));
    }
    if !path.exists()
        && let Some(outline) = Outline::parse(name)?
    {
        return Ok((outline, ModelSource::local_folder(name, revision, hub)));
    }
    let source = ModelSource::resolve(name, revision, hub)?;
    let folder = source.path()?;
    Ok((Outline::open(folder)?, Some(folder.into())))
}

/// Reads a safetensors header, a JSON list of linear layers' shapes, or a config.
fn read_outline(file: &Path) -> Result<Outline, Error> {
    if file.extension().is_some_and(|ending| ending == "safetensors") {
        return Ok(Outline::from_header(file)?);
    }
    match tightfit_store::internal::read_json::<Vec<[usize; 2]>>(file) {
        Ok(shapes) => Ok(Outline::from_shapes(&shapes)?),
        Err(_) => Ok(Outline::read(file)?),
    }
}

/// A job for each combination of the options' lists.
fn jobs(options: &PlanOptions, target: &Target) -> Result<Vec<Job>, Error> {
    let mut jobs: Vec<Job> = options.job.jobs().take(MOST_CELLS + 1).collect();
    if jobs.len() > MOST_CELLS {
        return Err(Error::Usage(message!("the lists give more than {MOST_CELLS} combinations. Shorten them")));
    }
    for job in &mut jobs {
        job.task = if options.inference { Task::Inference } else { Task::Train };
        job.runtime = target.runtime;
        job.on_gpu = target.gpu_memory.is_some();
        job.gpus = options.gpus;
        job.sharding = options.sharding;
        job.no_upcast = options.no_upcast;
        job.quantization.bits = options.bits;
        if let Some(gpu) = &target.own_gpu {
            gpu.ready(job)?;
        } else if target.is_this_machine {
            job.validate_cpu()?;
        } else if job.precision == Precision::Auto {
            // The other machine's choice is not known, and no precision needs more memory than this.
            job.precision = Precision::F32;
        }
    }
    Ok(jobs)
}
