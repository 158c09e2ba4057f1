//! What a run returns.

use std::path::PathBuf;
use std::time::Instant;

use serde::Serialize;
use tightfit_planner::{Method, Objective, Precision};

use super::planning::TrainingPlan;
use super::run::Run;
use super::setup::Setup;
use crate::runner::Metrics;
use crate::runner::destination::lossy_path;
use crate::runner::memory::{ModelPlan, peak_resident_bytes};
use crate::runner::model::ModelSource;
use crate::{Accuracy, GpuWork, Prediction, Preferences, Settings, Trainer};

/// What [`Runner::dry_run`](crate::Runner::dry_run) found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// About how long the steps will take on this machine, without loading and evaluation.
    pub estimated_seconds: f64,
    /// How much of that time it reads streamed weights, which it does while it computes.
    pub reading_seconds: f64,
    /// The speed of that reading, if there is any. It is the disk's, unless the weights fit in the page cache.
    pub bytes_read_per_second: Option<f64>,
    /// What the run would do.
    #[serde(flatten)]
    pub plan: TrainingPlan,
}

/// What [`Runner::train`](crate::Runner::train) did. Among several processes, only rank 0 has the losses, the
/// evaluations and the speed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TrainOutcome {
    /// The folder of the adapter or the model.
    #[serde(serialize_with = "lossy_path")]
    pub out: PathBuf,
    /// The steps of the whole run.
    pub steps: usize,
    /// The steps that had been taken before this call.
    pub resumed_after_step: usize,
    /// The step whose output was kept, if the run keeps the best.
    pub best_step: Option<usize>,
    /// The steps that changed nothing, as their loss or gradient was not finite.
    pub skipped_steps: usize,
    /// The tokens of the whole run's steps.
    pub train_tokens: usize,
    /// The speed of this call's steps. It is NaN if there were none.
    pub tokens_per_second: f64,
    /// `cpu`, or the name of the GPU that it ran on.
    pub device: String,
    /// The arithmetic of the steps.
    pub precision: Precision,
    /// The number of values that were trained.
    pub trainable_params: usize,
    /// Training rows that were cut to the length.
    pub truncated_rows: usize,
    /// Training rows that were left out, as their answer starts beyond the length.
    pub dropped_rows: usize,
    /// Bad training rows that were passed over.
    pub skipped_rows: usize,
    /// The loss of each step of the whole run.
    pub losses: Vec<f32>,
    /// The evaluation loss before the first step.
    pub eval_loss_before: Option<f64>,
    /// The evaluation loss of the output.
    pub eval_loss_after: Option<f64>,
    /// The rows that were evaluated.
    pub eval_rows: Option<usize>,
    /// How many rows of the evaluation data are training rows too.
    pub eval_rows_in_training: Option<usize>,
    /// Whether all of them are, so that the figures flatter the model.
    pub eval_is_on_training_rows: Option<bool>,
    /// Why accuracy was not measured, unless the options declined it.
    pub no_accuracy_reason: Option<String>,
    /// The accuracy before the first step.
    pub accuracy_before: Option<Accuracy>,
    /// The accuracy of the output.
    pub accuracy_after: Option<Accuracy>,
    /// The first few evaluation rows that the output answers wrongly.
    pub wrong_rows: Vec<Prediction>,
    /// What was minimised.
    pub objective: Objective,
    /// How the evaluation rows' answers were ranked before the first step, if the rows rank them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preferences_before: Option<Preferences>,
    /// How the output ranks them. With no evaluation rows, these are the means over the last ten steps.
    #[serde(flatten)]
    pub preferences: Option<Preferences>,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
    /// On a GPU, the most memory there that the plan allowed for.
    pub planned_gpu_bytes: Option<usize>,
    /// On a GPU, the most memory that its allocator has reported.
    pub peak_gpu_bytes: Option<usize>,
    /// On a GPU, what it did in the last step.
    pub gpu_step: Option<GpuWork>,
    /// The time that reading, loading and the first evaluation took.
    pub seconds_before_first_step: Option<f64>,
    /// The part of that time in which any reference scored the training rows.
    pub reference_seconds: f64,
    /// The learning rate and the other settings that do not affect the memory.
    pub settings: Settings,
    /// The job, with every choice made, and its memory in detail.
    pub plan: ModelPlan,
    /// Whether the base is a GGUF file, on which llama.cpp can put the adapter once that is exported.
    #[serde(skip)]
    pub fits_gguf_base: bool,
    /// Whether the rows were conversations, and not plain text.
    #[serde(skip)]
    pub is_chat: bool,
    /// The files that it was evaluated on, unless it held out rows of the training data.
    #[serde(skip)]
    pub eval_files: Vec<PathBuf>,
    /// The tokens of this call's steps.
    #[serde(skip)]
    pub tokens_in_call: usize,
    /// The time of this call's steps.
    #[serde(skip)]
    pub seconds_in_steps: f64,
}

impl TrainOutcome {
    /// What every process knows of a run that has ended.
    pub(super) fn new(setup: &Setup<'_>, plan: TrainingPlan, trainer: &mut Trainer<'_>) -> Self {
        let report = &setup.prepared.report;
        let evaluation = setup.prepared.evaluation.as_ref();
        let is_plain_lora = matches!(plan.memory.plan.job.method, Method::Lora | Method::Qlora)
            && !setup.model.architecture.as_ref().table_changes().has_adapters();
        let fits_gguf_base = is_plain_lora && matches!(setup.model.source, ModelSource::Gguf(_));
        Self {
            out: setup.options.out.clone().unwrap_or_default(),
            steps: trainer.steps_done(),
            resumed_after_step: 0,
            best_step: None,
            skipped_steps: 0,
            train_tokens: 0,
            tokens_per_second: f64::NAN,
            device: plan.device,
            precision: plan.memory.plan.job.precision,
            trainable_params: plan.memory.plan.trainable_params,
            truncated_rows: report.truncated_rows,
            dropped_rows: report.dropped_rows,
            skipped_rows: report.skipped_rows,
            losses: Vec::new(),
            eval_loss_before: None,
            eval_loss_after: None,
            eval_rows: evaluation.map(|evaluation| evaluation.data.rows()),
            eval_rows_in_training: evaluation.map(|evaluation| evaluation.training_rows),
            eval_is_on_training_rows: evaluation.map(|evaluation| evaluation.is_training_data),
            no_accuracy_reason: None,
            accuracy_before: None,
            accuracy_after: None,
            wrong_rows: Vec::new(),
            objective: plan.memory.plan.job.objective,
            preferences_before: None,
            preferences: None,
            planned_peak_bytes: plan.planned_peak_bytes,
            peak_rss_bytes: peak_resident_bytes(),
            planned_gpu_bytes: plan.memory.plan.gpu.as_ref().map(|_| plan.memory.plan.gpu_bytes),
            peak_gpu_bytes: trainer.peak_gpu_bytes(),
            gpu_step: trainer.gpu_step(),
            seconds_before_first_step: None,
            reference_seconds: 0.0,
            settings: plan.settings,
            plan: plan.memory,
            fits_gguf_base,
            is_chat: setup.prepared.data.is_chat(),
            eval_files: setup.files.evaluation.clone(),
            tokens_in_call: 0,
            seconds_in_steps: 0.0,
        }
    }

    /// `after` is the output's evaluation, and `started` when the call began.
    pub(super) fn of_leader(
        run: Run<'_>,
        plan: TrainingPlan,
        after: Option<Metrics>,
        no_accuracy_reason: Option<String>,
        started: Instant,
    ) -> Self {
        let Run { mut trainer, setup, state, log, throughput, wrong_rows, .. } = run;
        Self {
            resumed_after_step: trainer.steps_done() - throughput.steps,
            best_step: state.best.map(|best| best.step),
            skipped_steps: log.skipped_steps,
            train_tokens: log.tokens,
            tokens_per_second: throughput.tokens_per_second(),
            wrong_rows: wrong_rows.unwrap_or_default(),
            preferences_before: state.before.as_ref().and_then(|before| before.preferences),
            preferences: after.as_ref().map_or(log.recent_preferences(), |after| after.preferences),
            losses: log.losses,
            eval_loss_before: state.before.as_ref().and_then(|before| before.loss),
            eval_loss_after: after.as_ref().and_then(|after| after.loss),
            no_accuracy_reason,
            accuracy_before: state.before.and_then(|before| before.accuracy),
            accuracy_after: after.and_then(|after| after.accuracy),
            seconds_before_first_step: throughput.first_step_at.map(|at| (at - started).as_secs_f64()),
            reference_seconds: throughput.reference_time.as_secs_f64(),
            tokens_in_call: throughput.tokens,
            seconds_in_steps: throughput.time.as_secs_f64(),
            ..Self::new(setup, plan, &mut trainer)
        }
    }
}
