//! What a run writes: its settings, its checkpoints, its output and its reports.

use std::path::Path;

use serde_json::json;
use tightfit_planner::internal::message;
use tightfit_planner::{Job, Message, Setting};
use tightfit_store::internal::AtomicFile;

use super::planning::TrainingPlan;
use super::run::{Run, RunState};
use super::setup::Setup;
use super::{card, curve, folder};
use crate::options::saved;
use crate::runner::{Event, Metrics};
use crate::{BaseModel, Error, SpecialTokens};

/// The text of `train.toml`: the options, with all that the run chose or inherited and so must be given to repeat it.
/// `job` is the plan's.
pub fn settings_text(
    setup: &Setup<'_>,
    job: &Job,
    base: &BaseModel,
    state: &RunState,
    folder: &Path,
) -> Result<String, Error> {
    let mut options = setup.options.clone();
    options.revision = base.revision.clone().or(options.revision);

    options.job.method = job.method;
    if let Some(preference) = setup.settings.preference {
        options.job.loss.objective = Some(preference.objective);
    }
    options.job.base.quant.quant = job.quantization.quant;
    options.job.optimizer = Some(job.optimizer());
    options.job.resources.precision = Some(job.precision);
    options.eval_precision = Some(job.eval_precision).filter(|&precision| precision != Job::default().eval_precision);
    options.job.batch_size = Some(job.batch_size());
    options.job.micro_batch = job.micro_batch.into_iter().collect();

    let reading = &setup.prepared.reading;
    if !reading.keeps_rows_whole {
        options.job.seq_len = vec![job.seq_len];
    }
    options.reading.encoding = reading.encoding.clone();
    if state.has_first_defaults {
        options.reading.prompting.special_tokens = Some(SpecialTokens::Control);
    }

    options.settings.lr = Some(setup.settings.learning_rate);
    options.settings.schedule = Some(setup.settings.schedule);
    options.settings.seed = Some(setup.settings.seed);
    saved::text(&options, folder)
}

impl Run<'_> {
    /// Writes `train.toml`, unless it has been written or must be left alone.
    pub fn save_settings(&mut self) -> Result<(), Error> {
        match self.unsaved_settings.take() {
            Some(text) => self.write_text(saved::FILE, &text),
            None => Ok(()),
        }
    }

    /// Writes the adapter or the model.
    pub fn save_output(&mut self) -> Result<(), Error> {
        self.trainer.save(self.folder, self.base.clone())?;
        self.save_settings()
    }

    /// Writes a checkpoint that covers the whole log so far.
    pub fn save_checkpoint(&mut self) -> Result<(), Error> {
        self.state.log_bytes = self.log.bytes;
        self.write_checkpoint()
    }

    /// Writes a checkpoint that covers as much of the log as the last one did.
    pub fn write_checkpoint(&mut self) -> Result<(), Error> {
        if self.setup.options.saving.no_checkpoints {
            return Ok(());
        }
        self.log.sync()?;
        folder::keep_previous_checkpoint(self.folder);
        self.trainer.save_run(self.folder, json!(self.state))?;
        self.setup.context.report(Event::CheckpointSaved { step: self.trainer.steps_done() });
        Ok(())
    }

    /// Saves the steps so far after an error that left the weights as they were, and adds that to the error.
    pub fn keep_work_after(&mut self, error: Error) -> Error {
        if self.throughput.steps == 0 || self.save_checkpoint().is_err() {
            return error;
        }
        Error::Interrupted { progress: self.where_it_stopped(), cause: error.into() }
    }

    /// How far the run got, and how to go on.
    pub fn where_it_stopped(&self) -> Message {
        let stopped = format!("stopped after step {} of {}", self.trainer.steps_done(), self.steps);
        if self.setup.options.saving.no_checkpoints {
            return stopped.into();
        }
        let folder = self.folder.display();
        message!("{stopped}, and saved in {folder}. To go on, repeat the job with {}", Setting::named("resume"))
    }

    /// Writes the loss curve and the model card. `after` is the output's evaluation.
    pub fn write_reports(&self, plan: &TrainingPlan, after: Option<&Metrics>) -> Result<(), Error> {
        let mut evaluations = self.log.evaluations.clone();
        if let Some(last_on_other_rows) = self.state.evaluations_after_step {
            evaluations.retain(|evaluation| evaluation.step > last_on_other_rows);
        }
        self.write_text(curve::FILE, &curve::svg(&self.log.losses, &self.log.preferences, &evaluations))?;
        if card::may_replace(&self.folder.join(card::FILE)) {
            self.write_text(card::FILE, &card::text(self, &plan.memory.plan, after))?;
        }
        Ok(())
    }

    fn write_text(&self, name: &str, text: &str) -> Result<(), Error> {
        Ok(AtomicFile::with_text(&self.folder.join(name), text)?.commit()?)
    }
}
