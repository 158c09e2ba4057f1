//! The steps of a run, with its evaluations and checkpoints.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tightfit_store::AtomicFile;
use tightfit_trainer::{Accuracy, BaseModel, Error, Record, SavedRun, Step, Trainer};

use super::divergence::ResumedLosses;
use super::journal::Journal;
use super::team::{Team, Word};
use crate::args::{SavingOptions, saved_config};
use crate::commands::with_row_progress;
use crate::signals::Signals;
use crate::terminal::duration;
use crate::{FAILED, Refusal};

/// A second name for the checkpoint before the latest, until the latest one's weights have given a sound loss.
pub const PREVIOUS: &str = ".previous-checkpoint";
const BETWEEN_LINES: Duration = Duration::from_millis(500);

/// An evaluation after `step`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Marks {
    pub step: usize,
    /// `None` if it was not finite.
    pub loss: Option<f64>,
    pub accuracy: Option<Accuracy>,
}

/// What a checkpoint keeps for the command.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    pub journal_bytes: u64,
    pub before: Option<Marks>,
    /// With `--keep-best`, the evaluation of the best output saved so far.
    pub best: Option<Marks>,
    /// The fingerprint of the rows that those two were measured on.
    pub evaluation_data: Option<u64>,
    /// The journal's evaluations up to this step were of other rows.
    pub evaluations_after_step: Option<usize>,
    /// Whether the first release began the run, which then keeps that release's defaults.
    pub has_first_defaults: bool,
}

pub struct Run<'a> {
    pub trainer: Trainer<'a>,
    pub options: &'a SavingOptions,
    pub folder: &'a Path,
    pub base: BaseModel,
    /// The text of `train.toml`, until it is written. A resumed run's new settings count only once they have worked.
    pub unsaved_settings: Option<String>,
    pub vocabulary_size: usize,
    pub steps: usize,
    pub held_out_rows: usize,
    /// What the loss on those is called.
    pub loss_name: &'static str,
    pub journal: Journal,
    pub notes: Notes,
    pub resumed_losses: Option<ResumedLosses>,
    pub pace: Pace,
    pub team: Team<'a>,
}

/// The steps that this process has made.
#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub began: Option<Instant>,
    pub steps: usize,
    pub tokens: usize,
    pub time: Duration,
}

impl Pace {
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64()
    }
}

pub fn forget_previous(folder: &Path) {
    let _ = fs::remove_file(folder.join(PREVIOUS));
}

/// Runs `work` on `rows`, while a bar and the team are told of its progress.
fn reporting<T>(team: Team<'_>, title: &str, rows: usize, work: impl FnOnce(&mut dyn FnMut(usize)) -> T) -> T {
    with_row_progress(title, rows, |progress| {
        work(&mut |done| {
            progress(done);
            // If this fails, so will the next step.
            let _ = team.exchange(Word::Wait);
        })
    })
}

/// Evaluates the trainer's weights as they are, if it has `rows` to evaluate on.
pub fn evaluate(trainer: &mut Trainer<'_>, rows: usize, team: Team<'_>) -> Result<Option<Marks>> {
    let Some(result) = reporting(team, "Evaluating", rows, |progress| trainer.evaluate(progress))? else {
        return Ok(None);
    };
    let mut marks = Marks { step: trainer.steps_done(), loss: None, accuracy: None };
    if result.loss.is_finite() {
        marks.loss = Some(result.loss);
        marks.accuracy = reporting(team, "Answering", rows, |progress| trainer.accuracy(progress))?;
    }
    Ok(Some(marks))
}

impl Run<'_> {
    /// Trains to the end. Returns the evaluation of the output.
    pub fn finish(&mut self, stop: &std::sync::Arc<std::sync::atomic::AtomicBool>) -> Result<Option<Marks>> {
        if self.trainer.steps_done() == 0 && self.notes.before.is_none() {
            self.notes.before = self.evaluate()?;
        }
        if (1..self.steps).contains(&self.trainer.steps_done()) {
            self.resumed_losses = self.measure_resumed_losses()?;
        }
        let signals = Signals::watch(stop)?;
        let mut saved_at = Instant::now();
        let mut shown_at: Option<Instant> = None;
        while let Some(step) = self.step()? {
            if step.skipped {
                note!("warning: step {} was skipped, as its loss or gradient was not finite", step.number);
            } else if step.number == self.steps || shown_at.is_none_or(|time| time.elapsed() >= BETWEEN_LINES) {
                self.show(&step);
                shown_at = Some(Instant::now());
            }
            // The end has its own evaluation and checkpoint.
            if step.number == self.steps {
                break;
            }
            let is_due = |every: Option<std::num::NonZeroUsize>| every.is_some_and(|every| step.number % every == 0);
            if is_due(self.options.eval_every) {
                self.evaluate().map_err(|error| self.keeping_work(error))?;
            }
            let has_waited = saved_at.elapsed().as_secs_f64() >= 60.0 * self.options.save_minutes;
            // Weights that give no finite loss must not replace a good checkpoint.
            if !step.skipped && (has_waited || is_due(self.options.save_every)) {
                self.save_checkpoint()?;
                saved_at = Instant::now();
            }
        }
        if self.trainer.steps_done() < self.steps {
            let refusal = self.stop(signals.exit_code().unwrap_or(FAILED));
            let _ = self.team.exchange(Word::Stopped);
            return Err(refusal?.into());
        }
        self.conclude()
    }

    fn step(&mut self) -> Result<Option<Step>> {
        let started = Instant::now();
        self.pace.began.get_or_insert(started);
        let step = self.team.exchange(Word::Step);
        let step = match step.and_then(|_| self.trainer.step()) {
            Err(error @ Error::Diverged { .. }) => return Err(self.diverged(error)),
            other => other.map_err(|error| self.keeping_work(error.into()))?,
        };
        if let Some(step) = &step {
            self.pace.steps += 1;
            self.pace.tokens += step.tokens;
            self.pace.time += started.elapsed();
            self.journal.step(step)?;
            if !step.skipped && self.is_sound(step.loss, self.journal.usual_loss()) {
                forget_previous(self.folder);
            }
        }
        Ok(step)
    }

    /// Saves the steps so far after an error that left the weights as they were.
    fn keeping_work(&mut self, error: anyhow::Error) -> anyhow::Error {
        if self.pace.steps == 0 || self.save_checkpoint().is_err() {
            return error;
        }
        anyhow!("{}: {error:#}", self.stopped())
    }

    fn require_sound_weights(&mut self) -> Result<()> {
        match self.find_divergence().map_err(|error| self.keeping_work(error))? {
            Some(problem) => Err(self.diverged(problem)),
            None => Ok(()),
        }
    }

    fn show(&self, step: &Step) {
        let steps = self.steps;
        let width = steps.to_string().len();
        let rate = self.pace.tokens_per_second();
        let left = duration(self.pace.time.mul_f64((steps - step.number) as f64 / self.pace.steps as f64));
        note!("step {:>width$}/{steps}  loss {:.4}  {rate:.0} tokens/s  {left} left", step.number, step.loss);
    }

    fn evaluate(&mut self) -> Result<Option<Marks>> {
        let Some(marks) = evaluate(&mut self.trainer, self.held_out_rows, self.team)? else { return Ok(None) };
        let loss = marks.loss.unwrap_or(f64::NAN);
        let when = if marks.step == 0 { "before training".into() } else { format!("after step {}", marks.step) };
        note!("{} {when}: {loss:.4}", self.loss_name);
        self.journal.evaluation(&marks)?;
        let best = self.notes.best.as_ref().and_then(|best| best.loss).unwrap_or(f64::INFINITY);
        let start = self.notes.before.as_ref().and_then(|before| before.loss);
        if self.options.keep_best && marks.step > 0 && loss < best && self.is_sound(loss, start) {
            self.save_output()?;
            self.notes.best = Some(marks.clone());
        }
        Ok(Some(marks))
    }

    pub fn save_settings(&mut self) -> Result<()> {
        if let Some(text) = self.unsaved_settings.take() {
            AtomicFile::with_text(&self.folder.join(saved_config::FILE), &text)?.commit()?;
        }
        Ok(())
    }

    fn save_output(&mut self) -> Result<()> {
        self.trainer.save(self.folder, self.base.clone())?;
        self.save_settings()
    }

    fn save_checkpoint(&mut self) -> Result<()> {
        self.notes.journal_bytes = self.journal.bytes;
        self.write_checkpoint()
    }

    fn write_checkpoint(&mut self) -> Result<()> {
        if self.options.no_checkpoints {
            return Ok(());
        }
        self.journal.sync()?;
        // This fails, as it should, if there is no checkpoint yet or the name is taken.
        let _ = fs::hard_link(self.folder.join(SavedRun::FILE), self.folder.join(PREVIOUS));
        Ok(self.trainer.save_run(self.folder, json!(self.notes))?)
    }

    fn stop(&mut self, code: u8) -> Result<Refusal> {
        note!("Saving. A second signal stops at once");
        self.save_checkpoint()?;
        if self.notes.best.is_none() {
            // The check takes time that a run which is told to stop may not have, so it only guards an earlier output.
            if self.folder.join(Record::FILE).exists() {
                self.require_sound_weights()?;
            }
            self.save_output()?;
        }
        Ok(Refusal { code, message: self.stopped() })
    }

    fn stopped(&self) -> String {
        let stopped = format!("stopped after step {} of {}", self.trainer.steps_done(), self.steps);
        match self.options.no_checkpoints {
            true => stopped,
            false => format!("{stopped}, and saved in {}. Add --resume to go on", self.folder.display()),
        }
    }

    /// The last evaluation is left out of the checkpoint's journal, so that a run that is resumed at its end repeats it.
    fn conclude(&mut self) -> Result<Option<Marks>> {
        self.require_sound_weights()?;
        self.save_checkpoint()?;
        self.save_settings()?;
        if self.notes.best.is_none() {
            self.save_output()?;
        }
        let last = self.evaluate()?;
        if self.notes.best.as_ref().is_some_and(|best| best.step == self.trainer.steps_done()) {
            self.write_checkpoint()?;
        }
        forget_previous(self.folder);
        Ok(self.notes.best.clone().filter(|_| self.options.keep_best).or(last))
    }
}
