//! The leader's loop over the steps.

use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::divergence::ResumedLosses;
use super::folder;
use super::metrics_log::MetricsLog;
use super::planning::TrainingPlan;
use super::saving::settings_text;
use super::setup::Setup;
use crate::runner::context::Context;
use crate::runner::process_group::PeerMessage;
use crate::runner::{Activity, Event, Metrics, StepProgress};
use crate::{BaseModel, Dataset, Error, HeldOutRows, Prediction, Record, Step, Trainer};

/// A step reports its own progress from this time on.
const LONG_STEP: Duration = Duration::from_secs(5);

/// What a checkpoint keeps of a run, beside the trainer's own state. The fields' names are part of its format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunState {
    /// The length of the metrics' log when the checkpoint was written.
    #[serde(rename = "journal_bytes")]
    pub log_bytes: u64,
    /// The evaluation before the first step.
    pub before: Option<Metrics>,
    /// The evaluation of the best output saved so far, if the run keeps the best.
    pub best: Option<Metrics>,
    /// The fingerprint of the rows that those two were measured on.
    pub evaluation_data: Option<u64>,
    /// The log's evaluations up to this step were of other rows.
    pub evaluations_after_step: Option<usize>,
    /// Whether the first release began the run, which then keeps that release's defaults.
    pub has_first_defaults: bool,
    /// Whether the run has had too little memory to share a prefix, which decides its rounding.
    pub repeats_prefix: bool,
    /// Whether any split is one in which each prompt decides its own side.
    pub has_stable_split: bool,
}

impl RunState {
    pub fn new(evaluation_data: Option<&Dataset>) -> Self {
        Self { evaluation_data: evaluation_data.map(Dataset::fingerprint), ..Self::default() }
    }
}

/// The steps that this process has taken, and their time.
#[derive(Clone, Copy, Default)]
pub struct Throughput {
    pub first_step_at: Option<Instant>,
    pub steps: usize,
    pub tokens: usize,
    pub time: Duration,
    /// The time in which the reference scored the training rows.
    pub reference_time: Duration,
}

impl Throughput {
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64()
    }
}

/// A run whose weights are loaded. `saving.rs` has what it writes, `evaluating.rs` its evaluations, and `divergence.rs` how it
/// notices ruined weights.
pub struct Run<'a> {
    pub trainer: Trainer<'a>,
    pub setup: &'a Setup<'a>,
    pub folder: &'a Path,
    pub base: BaseModel,
    /// The steps in the whole run.
    pub steps: usize,
    pub state: RunState,
    pub log: MetricsLog,
    pub throughput: Throughput,
    /// The text of `train.toml`, until it is written. A resumed run's new settings count only once they have worked.
    pub unsaved_settings: Option<String>,
    pub resumed_losses: Option<ResumedLosses>,
    /// The output's first wrong answers, if this process has seen it answer.
    pub wrong_rows: Option<Vec<Prediction>>,
}

impl<'a> Run<'a> {
    /// Opens the log, and writes the files that describe the run.
    pub fn start(
        trainer: Trainer<'a>,
        setup: &'a Setup<'a>,
        plan: &TrainingPlan,
        state: RunState,
        folder: &'a Path,
    ) -> Result<Self, Error> {
        let mut base = setup.model.source.as_base(&setup.model.base_name);
        base.amended_files = setup.prepared.amended_files.clone();
        let mut unsaved_settings = None;
        if folder::may_write_settings(setup.options, folder) {
            unsaved_settings = Some(settings_text(setup, &plan.memory.plan.job, &base, &state, folder)?);
        }
        let mut run = Self {
            trainer,
            setup,
            folder,
            base,
            steps: plan.steps,
            log: MetricsLog::open(folder, state.log_bytes, plan.steps)?,
            state: RunState {
                has_stable_split: setup.prepared.stable_share.is_some(),
                repeats_prefix: plan.memory.plan.tactics.repeats_prefix,
                ..state
            },
            throughput: Throughput::default(),
            unsaved_settings,
            resumed_losses: None,
            wrong_rows: None,
        };
        if !setup.inherited.has_begun {
            run.save_settings()?;
        }
        if let Some(held_out) = setup.evaluation_data().filter(|_| setup.options.eval_split.is_some()) {
            let stable_split = setup.prepared.stable_share.map(|share| (share, setup.settings.seed));
            HeldOutRows::write(folder, held_out, &setup.files.training, &setup.prepared.reading, stable_split)?;
        }
        Ok(run)
    }

    /// Takes the remaining steps and saves the output. Returns the output's evaluation.
    pub fn train_to_end(&mut self) -> Result<Option<Metrics>, Error> {
        let context = self.setup.context;
        if self.trainer.steps_done() == 0 && self.state.before.is_none() {
            self.state.before = self.evaluate()?;
        }
        if (1..self.steps).contains(&self.trainer.steps_done()) {
            self.resumed_losses = self.measure_resumed_losses()?;
        }
        context.report(Event::TrainingStarted);
        if self.score_reference()? {
            self.take_steps()?;
        }
        if self.trainer.steps_done() >= self.steps {
            return self.conclude();
        }

        context.report(Event::Stopping);
        let saved = self.save_on_stop();
        let _ = context.group.exchange(PeerMessage::Stopped);
        saved?;
        Err(Error::Stopped(self.where_it_stopped()))
    }

    /// Has any reference score the training rows, with checkpoints along the way. Returns false if it is told to stop.
    fn score_reference(&mut self) -> Result<bool, Error> {
        let context = self.setup.context;
        let (done, updates) = self.trainer.reference_progress();
        let batch_size = self.setup.job.batch_size();
        let total = (updates * batch_size).min(self.setup.prepared.data.rows());
        let report = |done: usize| {
            context.report(Event::Progress { activity: Activity::ScoringReference, done: done.min(total), total })
        };
        let mut saved_at = Instant::now();
        for update in done..updates {
            if context.stop.is_stopped() {
                return Ok(false);
            }
            if update == done {
                report(0);
            }
            context.group.exchange(PeerMessage::ScoreReference)?;
            let started = Instant::now();
            self.trainer.extend_reference()?;
            self.throughput.reference_time += started.elapsed();
            report((update + 1) * batch_size);
            if self.is_checkpoint_due(saved_at) {
                self.save_checkpoint()?;
                saved_at = Instant::now();
            }
        }
        Ok(true)
    }

    fn is_checkpoint_due(&self, saved_at: Instant) -> bool {
        saved_at.elapsed().as_secs_f64() >= 60.0 * self.setup.options.saving.save_minutes
    }

    /// Returns at the end of the run, or when it is told to stop.
    fn take_steps(&mut self) -> Result<(), Error> {
        let saving = &self.setup.options.saving;
        let mut saved_at = Instant::now();
        while let Some(step) = self.step()? {
            // The end has its own evaluation and checkpoint.
            if step.number == self.steps {
                break;
            }
            let is_due = |every: Option<usize>| every.is_some_and(|every| step.number.is_multiple_of(every));
            if is_due(saving.eval_every) {
                self.evaluate().map_err(|error| self.keep_work_after(error))?;
            }
            // Weights that give no finite loss must not replace a good checkpoint.
            if !step.skipped && (self.is_checkpoint_due(saved_at) || is_due(saving.save_every)) {
                self.save_checkpoint()?;
                saved_at = Instant::now();
            }
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Option<Step>, Error> {
        let started = Instant::now();
        self.throughput.first_step_at.get_or_insert(started);
        let context = self.setup.context;
        let mut progress = progress_if_long(context, Activity::Stepping);
        let outcome =
            context.group.exchange(PeerMessage::Step).and_then(|_| self.trainer.step_reporting(&mut progress));
        let step = match outcome {
            Ok(Some(step)) => step,
            Ok(None) => return Ok(None),
            Err(error @ Error::Diverged { .. }) => return Err(self.roll_back(error.message())),
            Err(error) => return Err(self.keep_work_after(error)),
        };
        self.throughput.steps += 1;
        self.throughput.tokens += step.tokens;
        self.throughput.time += started.elapsed();

        self.log.add_step(&step)?;
        if !step.skipped && self.is_sound(step.loss, self.log.usual_loss()) {
            folder::forget_previous_checkpoint(self.folder);
        }
        self.report(step);
        Ok(Some(step))
    }

    fn report(&self, step: Step) {
        let context = self.setup.context;
        if step.skipped {
            context.warn(format!("step {} was skipped, as its loss or gradient was not finite", step.number));
        }
        let seconds_per_step = self.throughput.time.as_secs_f64() / self.throughput.steps as f64;
        context.report(Event::Step(StepProgress {
            step,
            steps: self.steps,
            tokens_per_second: self.throughput.tokens_per_second(),
            seconds_left: seconds_per_step * (self.steps - step.number) as f64,
        }));
    }

    fn save_on_stop(&mut self) -> Result<(), Error> {
        self.save_checkpoint()?;
        // Neither the best output nor an earlier run's may give way to weights that have learned nothing.
        if self.state.best.is_some() || self.trainer.steps_done() == 0 {
            return Ok(());
        }
        // The check takes time that a run which is told to stop may not have, so it only guards an earlier output.
        if self.folder.join(Record::FILE).exists() {
            self.require_sound_weights()?;
        }
        self.save_output()
    }

    /// Saves the finished run, and returns the evaluation of its output.
    fn conclude(&mut self) -> Result<Option<Metrics>, Error> {
        self.require_sound_weights()?;
        self.save_checkpoint()?;
        self.save_settings()?;
        if self.state.best.is_none() {
            self.save_output()?;
        }
        let last = self.evaluate()?;
        if self.state.best.as_ref().is_some_and(|best| best.step == self.trainer.steps_done()) {
            // The checkpoint learns of the new best but not of the log's last line, so that a run which is resumed at
            // its end evaluates again and writes that line once.
            self.write_checkpoint()?;
        }
        folder::forget_previous_checkpoint(self.folder);
        self.warn_of_missing_predictions();
        Ok(self.state.best.clone().or(last))
    }
}

/// Reports how far an `activity` that starts now has got, once it has lasted long enough for a user to wonder.
pub fn progress_if_long(context: &Context<'_>, activity: Activity) -> impl FnMut(usize, usize) {
    let started = Instant::now();
    let mut has_begun = false;
    move |done, total| {
        if started.elapsed() < LONG_STEP {
            return;
        }
        if !std::mem::replace(&mut has_begun, true) {
            context.report(Event::Progress { activity, done: 0, total });
        }
        context.report(Event::Progress { activity, done, total });
    }
}
