//! Finding the built-in models on which a job fits.

use std::cmp::Reverse;
use std::path::Path;

use serde::Serialize;
use tightfit_model::internal::{Storage, has_weights};
use tightfit_planner::{Ceiling, Job, Message, Outline, Plan, Planner, Runtime, Verdict};

use super::forecast::Forecaster;
use super::target::Target;
use super::{Forecast, jobs};
use crate::Error;
use crate::options::PlanOptions;
use crate::runner::Hub;
use crate::runner::memory::ModelPlan;
use crate::runner::model::ModelSource;
use crate::text::Folders;
use crate::units::bytes;

/// What [`Runner::largest_models`](crate::Runner::largest_models) found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LargestModels {
    /// The software that runs the job.
    pub runtime: Runtime,
    /// The memory that the job may use.
    pub ceiling: Ceiling,
    /// The room that there is for temporary files, if tightfit runs the job on this machine.
    pub free_disk_bytes: Option<usize>,
    /// The models on which the job fits in both, the largest first.
    pub models: Vec<KnownModel>,
    /// The [command](Forecast::command) for the largest of them that does not take days, and whose download
    /// fits in that room too.
    pub command: Option<String>,
}

/// A built-in model on which a job fits.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KnownModel {
    /// How it fits. The plan has no alternatives and no remedies.
    #[serde(flatten)]
    pub plan: ModelPlan,
    /// The job's speed and its command, if tightfit runs it.
    #[serde(flatten)]
    pub forecast: Option<Forecast>,
    /// The size of its weights, or 0 if they are in the cache already.
    pub download_bytes: usize,
}

impl KnownModel {
    fn is_practical(&self, free_disk_bytes: Option<usize>) -> bool {
        let has_room = free_disk_bytes.is_none_or(|free| self.download_bytes + self.plan.plan.disk_bytes <= free);
        has_room && self.forecast.as_ref().is_some_and(|forecast| !forecast.takes_days)
    }
}

impl LargestModels {
    /// Why there are no models, or `None` if there are some.
    pub fn refusal(&self) -> Option<Message> {
        let Ceiling { bytes: limit, source, .. } = &self.ceiling;
        let problem = format!("no built-in model fits in {} ({source}). Name one to see what it needs", bytes(*limit));
        self.models.is_empty().then(|| problem.into())
    }
}

pub fn largest_models(options: &PlanOptions, hub: Option<&dyn Hub>, host_bytes: usize) -> Result<LargestModels, Error> {
    let target = Target::new(options, host_bytes)?;
    let job = &jobs(options, &target)?[0];
    let free_disk_bytes = target.free_disk_bytes();
    let mut forecaster = Forecaster::new(options, &target);
    let mut models = Vec::new();
    let mut first_error = None;
    let mut suits_any_model = false;
    for (id, whole) in runnable_models(target.runtime) {
        let outline = target.loaded_part(&whole);
        if outline.max_positions().is_some_and(|most| most < job.seq_len) {
            continue;
        }
        let folder = ModelSource::local_folder(id, None, hub);
        let folders = folder.as_deref().map(|base| Folders { base, embedded: &[], adapter: None });
        // Options such as the targets may suit only some models.
        let plan = match plan_to_fit(&target.planner(outline, folders, job), job) {
            Ok(plan) => plan,
            Err(error) => {
                first_error.get_or_insert(error);
                continue;
            }
        };
        suits_any_model = true;
        if plan.verdict == Verdict::WontFit || free_disk_bytes.is_some_and(|free| free < plan.disk_bytes) {
            continue;
        }
        let plan = ModelPlan::new(id, outline, plan);
        let forecast = forecaster.forecast(outline, &plan)?;
        let download_bytes = download_bytes(&whole, folder.as_deref())?;
        models.push(KnownModel { plan, forecast, download_bytes });
    }
    if let Some(error) = first_error.filter(|_| !suits_any_model) {
        return Err(error.into());
    }

    let practical = models.iter().find(|model| model.is_practical(free_disk_bytes));
    let command = practical.and_then(|model| model.forecast.as_ref()?.command.clone());
    Ok(LargestModels { runtime: target.runtime, ceiling: target.ceiling.clone(), free_disk_bytes, models, command })
}

/// The built-in language models that `runtime` runs, the largest first.
fn runnable_models(runtime: Runtime) -> Vec<(&'static str, Outline)> {
    let mut models = Vec::new();
    for id in Outline::built_in_ids() {
        let Some(outline) = Outline::built_in(id) else { continue };
        if outline.has_head() && (runtime != Runtime::Tightfit || outline.obstacle().is_none()) {
            models.push((id, outline));
        }
    }
    models.sort_by_key(|(_, outline)| Reverse(outline.parameters()));
    models
}

/// Plans the job. tightfit saves memory by itself, and another runtime is told to if the job does not fit as it is.
fn plan_to_fit(planner: &Planner<'_>, job: &Job) -> Result<Plan, tightfit_planner::Error> {
    let plan = planner.plan_alone(job)?;
    if plan.verdict != Verdict::WontFit || job.runtime == Runtime::Tightfit {
        return Ok(plan);
    }
    // Neither setting changes the updates.
    let mut frugal = job.clone();
    frugal.checkpointing = true;
    frugal.micro_batch = job.micro_batch.or(Some(1));
    Ok(planner.plan_alone(&frugal).unwrap_or(plan))
}

/// The size of a model's weights, or 0 if they are in its `folder` already.
pub fn download_bytes(model: &Outline, folder: Option<&Path>) -> Result<usize, Error> {
    if folder.is_some_and(has_weights) {
        return Ok(0);
    }
    model.tensors().iter().map(|spec| Ok(Storage::default().footprint(spec)?)).sum()
}
