//! The steps of a run, with its evaluations and checkpoints.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tightfit_trainer::{Accuracy, Error, SavedRun, Step, Trainer};

use super::journal::Journal;
use super::signals::Signals;
use super::team::{Team, Word};
use crate::args::SavingOptions;
use crate::commands::with_row_progress;
use crate::terminal::duration;
use crate::{FAILED, Refusal};

/// A second name for the checkpoint before the latest, until the latest one's weights have given a finite loss.
const PREVIOUS: &str = ".previous-checkpoint";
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
    /// With `--keep-best`, those of the output that is in the folder.
    pub best: Option<Marks>,
}

pub struct Run<'a> {
    pub trainer: Trainer<'a>,
    pub options: &'a SavingOptions,
    pub folder: &'a Path,
    pub base_model: String,
    /// For a whole model's folder.
    pub files: &'a [(&'static str, String)],
    pub steps: usize,
    pub held_out_rows: usize,
    pub journal: Journal,
    pub notes: Notes,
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

impl Run<'_> {
    /// Trains to the end. Returns the evaluation of the output.
    pub fn finish(&mut self) -> Result<Option<Marks>> {
        if self.trainer.steps_done() == 0 && self.notes.before.is_none() {
            self.notes.before = self.evaluate()?;
        }
        let signals = Signals::watch()?;
        let (mut saved_at, mut shown_at) = (Instant::now(), None::<Instant>);
        while let Some(step) = self.step(&signals)? {
            if step.skipped {
                note!("warning: step {} was skipped, as its loss or gradient was not finite", step.number);
            } else if step.number == self.steps || shown_at.is_none_or(|time| time.elapsed() >= BETWEEN_LINES) {
                self.show(&step);
                shown_at = Some(Instant::now());
            }
            let is_due = |every: Option<std::num::NonZeroUsize>| {
                step.number < self.steps && every.is_some_and(|every| step.number % every == 0)
            };
            let (evaluates, saves) = (is_due(self.options.eval_every), is_due(self.options.save_every));
            if evaluates {
                self.evaluate()?;
            }
            // Weights that give no finite loss must not replace a good checkpoint.
            if !step.skipped && (saves || saved_at.elapsed().as_secs_f64() >= 60.0 * self.options.save_minutes) {
                self.save_checkpoint()?;
                saved_at = Instant::now();
            }
        }
        if self.trainer.steps_done() < self.steps {
            let refusal = self.stop(signals.exit_code().unwrap_or(FAILED))?;
            let _ = self.team.exchange(Word::Stopped);
            return Err(refusal.into());
        }
        self.conclude()
    }

    fn step(&mut self, signals: &Signals) -> Result<Option<Step>> {
        let started = Instant::now();
        self.pace.began.get_or_insert(started);
        let step = self.team.exchange(Word::Step);
        let step = match step.and_then(|_| self.trainer.step_unless(&|| signals.exit_code().is_some())) {
            Err(error @ Error::Peers(_)) => bail!("{}: {error}", self.stop(FAILED)?),
            Err(error @ Error::Diverged { .. }) => return Err(self.diverged(error)),
            other => other?,
        };
        if let Some(step) = &step {
            let Pace { steps, tokens, time, .. } = &mut self.pace;
            (*steps, *tokens, *time) = (*steps + 1, *tokens + step.tokens, *time + started.elapsed());
            self.journal.step(step)?;
            if !step.skipped {
                forget_previous(self.folder);
            }
        }
        Ok(step)
    }

    fn diverged(&self, error: Error) -> anyhow::Error {
        let _ = fs::rename(self.folder.join(PREVIOUS), self.folder.join(SavedRun::FILE));
        match SavedRun::open(self.folder)
            .ok()
            .flatten()
            .filter(|saved| self.journal.losses.iter().skip(saved.steps_done()).any(|loss| loss.is_finite()))
        {
            Some(saved) => anyhow!(
                "{error}. The last good checkpoint is from step {}, and --resume goes on from there",
                saved.steps_done()
            ),
            None => error.into(),
        }
    }

    fn show(&self, step: &Step) {
        let (steps, rate, width) = (self.steps, self.pace.tokens_per_second(), self.steps.to_string().len());
        let left = duration(self.pace.time.mul_f64((steps - step.number) as f64 / self.pace.steps as f64));
        note!("step {:>width$}/{steps}  loss {:.4}  {rate:.0} tokens/s  {left} left", step.number, step.loss);
    }

    fn evaluate(&mut self) -> Result<Option<Marks>> {
        let (trainer, rows, team) = (&mut self.trainer, self.held_out_rows, self.team);
        let Some(result) = reporting(team, "Evaluating", rows, |progress| trainer.evaluate(progress))? else {
            return Ok(None);
        };
        let loss = Some(result.loss).filter(|loss| loss.is_finite());
        let accuracy = loss
            .map(|_| reporting(team, "Answering", rows, |progress| trainer.accuracy(progress)))
            .transpose()?
            .flatten();
        let marks = Marks { step: trainer.steps_done(), loss, accuracy };
        let when = if marks.step == 0 { "before training".into() } else { format!("after step {}", marks.step) };
        note!("Evaluation loss {when}: {:.4}", result.loss);
        self.journal.evaluation(&marks)?;
        let best = self.notes.best.as_ref().and_then(|best| best.loss).unwrap_or(f64::INFINITY);
        if self.options.keep_best && marks.step > 0 && result.loss < best {
            self.save_output()?;
            self.notes.best = Some(marks.clone());
        }
        Ok(Some(marks))
    }

    fn save_output(&mut self) -> Result<()> {
        Ok(self.trainer.save_with(self.folder, &self.base_model, self.files)?)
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
            self.save_output()?;
        }
        let advice = if self.options.no_checkpoints { "" } else { ". Add --resume to go on" };
        let (done, folder) = (self.trainer.steps_done(), self.folder.display());
        Ok(Refusal {
            code,
            message: format!("stopped after step {done} of {}, and saved in {folder}{advice}", self.steps),
        })
    }

    /// The last evaluation is left out of the checkpoint's journal, so that a run that is resumed at its end repeats it.
    fn conclude(&mut self) -> Result<Option<Marks>> {
        self.save_checkpoint()?;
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
