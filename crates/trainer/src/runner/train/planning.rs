//! A run's plan, for its real rows and this process.

use serde::Serialize;
use tightfit_model::Architecture;
use tightfit_planner::internal::message;
use tightfit_planner::{Component, Method, Phase, Plan, Planner, Setting, Verdict};

use super::setup::Setup;
use crate::runner::disk::Volume;
use crate::runner::memory::{ModelPlan, require_fit};
use crate::{Curriculum, Error, Preferences, Settings};

/// What a run will do, and the memory that it will take.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainingPlan {
    /// The updates in the whole run.
    pub steps: usize,
    /// The passes over the data that they make.
    #[serde(skip)]
    pub epochs: f64,
    /// The processes that share the run.
    #[serde(skip)]
    pub processes: usize,
    /// `cpu`, or the name of the GPU that it runs on.
    pub device: String,
    /// The most memory that this process will need.
    pub planned_peak_bytes: usize,
    /// The learning rate and the other settings that do not affect the memory.
    pub settings: Settings,
    /// The job, with every choice made, and its memory in detail.
    #[serde(rename = "plan")]
    pub memory: ModelPlan,
}

impl Setup<'_> {
    /// The plan, unless it does not fit in memory or on `volume`, which the run writes to.
    pub fn plan(
        &self,
        architecture: &Architecture,
        curriculum: &Curriculum<'_>,
        volume: &Volume,
    ) -> Result<TrainingPlan, Error> {
        let Self { job, context, .. } = self;
        // A list that grows a step at a time may have room for twice as many.
        let preference_bytes = if job.objective.is_supervised() { 0 } else { 2 * size_of::<Preferences>() };
        let loss_history_bytes = (size_of::<f32>() + preference_bytes) * curriculum.steps();
        let planner = Planner::new(architecture, context.memory.ceiling.clone())
            .with_workload(curriculum)
            .with_temporary_files_in_ram(volume.is_ram)
            .with_repeated_prefix(self.inherited.repeats_prefix)
            .with_component(Component::Data, curriculum.bytes() + loss_history_bytes, None)
            .with_component(Component::Process, context.group.network_bytes(), None);
        let mut planner = context.add_to(planner, architecture.as_ref(), curriculum.bytes());
        if job.on_gpu && job.method == Method::Full && context.group.count() > 1 {
            // The processes sum the weights' gradients on the host.
            planner = planner.with_component(
                Component::Gradients,
                size_of::<f32>() * architecture.parameters(),
                Some(Phase::Step),
            );
        }

        let mut plan = self.plan_with(&planner)?;
        let saved = planner.saved_sizes(&plan)?;
        if plan.tactics.inputs_on_disk && self.require_room(volume, &plan, saved).is_err() {
            // A slower way may fit both the memory and the disk.
            planner = planner.sparing_disk();
            let sparing = self.plan_with(&planner)?;
            if sparing.verdict != Verdict::WontFit {
                plan = sparing;
            }
        }

        let plan = ModelPlan::new(&self.options.model, architecture.as_ref(), plan);
        let way_out = message!("Choose an {} that is on a disk", Setting::named("out"));
        let memory = require_fit(plan, planner, job, self.prepared.whole_rows.as_ref())
            .map_err(|error| volume.explain_refusal(error, way_out))?;
        self.require_room(volume, &memory.plan, saved)?;
        Ok(TrainingPlan {
            steps: curriculum.steps(),
            epochs: curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64,
            processes: context.group.count(),
            device: context.device_name(),
            planned_peak_bytes: memory.plan.peak_bytes,
            settings: self.settings,
            memory,
        })
    }

    /// A run that goes on keeps its micro-batch, and so its rounding, if there is room.
    fn plan_with(&self, planner: &Planner<'_>) -> Result<Plan, Error> {
        let job = &self.job;
        let mut as_saved = job.clone();
        let saved_micro_batch = self.inherited.micro_batch.filter(|&rows| rows <= job.batch_size());
        as_saved.micro_batch = job.micro_batch.or(saved_micro_batch);
        let plan = planner.plan(&as_saved)?;
        if plan.verdict == Verdict::WontFit && as_saved != *job { Ok(planner.plan(job)?) } else { Ok(plan) }
    }
}
