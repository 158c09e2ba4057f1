//! Noticing weights that the updates have ruined, so that they replace nothing.

use std::fs;

use anyhow::{Result, anyhow};
use tightfit_trainer::SavedRun;

use super::run::{PREVIOUS, Run, forget_previous};
use super::team::Word;

/// A loss this far above another, in nats, is no longer noise: the right tokens have become e times less likely.
const FAR_ABOVE: f64 = 1.0;

/// The losses on the rows of a run's first and last update, with the weights that it resumed with.
#[derive(Clone, Copy)]
pub struct ResumedLosses {
    first: f64,
    last: f64,
}

impl Run<'_> {
    /// Whether `loss` is finite, not far above the loss at the `start`, and not that of a model that has collapsed.
    pub fn is_sound(&self, loss: f64, start: Option<f64>) -> bool {
        loss.is_finite() && start.is_none_or(|start| loss <= start + FAR_ABOVE) && !self.has_collapsed(loss)
    }

    /// Once activations overflow, the last norm gives zeros, and every token is exactly as likely as any other.
    fn has_collapsed(&self, loss: f64) -> bool {
        (loss - (self.vocabulary_size as f64).ln()).abs() < 1e-5
    }

    fn loss_on_first(&mut self) -> Result<f64> {
        self.team.exchange(Word::LossOnFirst)?;
        Ok(self.trainer.loss_on_step(1)?)
    }

    fn loss_on_last(&mut self) -> Result<f64> {
        self.team.exchange(Word::LossOnLast)?;
        Ok(self.trainer.loss_on_step(usize::MAX)?)
    }

    /// What a resumed run must not end far above. Weights that are ruined already set no standard.
    pub fn measure_resumed_losses(&mut self) -> Result<Option<ResumedLosses>> {
        let first = self.loss_on_first()?;
        if !self.is_sound(first, self.journal.first_loss()) {
            return Ok(None);
        }
        Ok(Some(ResumedLosses { first, last: self.loss_on_last()? }))
    }

    /// What is wrong with the weights, if anything is.
    ///
    /// The first update's rows are compared with their own loss at the start. One of them may be an odd one that the
    /// model has rightly unlearned, so the last update's rows must agree.
    pub fn find_divergence(&mut self) -> Result<Option<String>> {
        let [first_start, last_start] = match self.resumed_losses {
            Some(ResumedLosses { first, last }) => [Some(first), Some(last)],
            // With no new update, the rise has been judged already.
            None if self.pace.steps == 0 => [None; 2],
            None => [self.journal.first_loss(); 2],
        };
        let loss = self.loss_on_first()?;
        if self.is_sound(loss, first_start) {
            return Ok(None);
        }
        let last = self.loss_on_last()?;
        if loss.is_finite() && self.is_sound(last, last_start) {
            return Ok(None);
        }
        let change = match first_start {
            _ if self.has_collapsed(loss) => "is that of guessing tokens at random".into(),
            Some(start) if loss.is_finite() => format!("has risen from {start:.4} to {loss:.4}"),
            _ => "is not finite".into(),
        };
        let done = self.trainer.steps_done();
        Ok(Some(format!(
            "the run diverged: after step {done} the loss {change}, so those weights are not saved. Try a lower --lr"
        )))
    }

    /// Goes back to the last checkpoint whose weights were seen to be sound, and says so.
    pub fn diverged(&self, problem: impl std::fmt::Display) -> anyhow::Error {
        let _ = fs::rename(self.folder.join(PREVIOUS), self.folder.join(SavedRun::FILE));
        // Renaming does nothing if both are names of one file.
        forget_previous(self.folder);
        let is_good = |saved: &SavedRun| {
            let was_measured = self.resumed_losses.is_some() && saved.steps_done() <= self.journal.resumed_steps;
            let mut later_losses = self.journal.losses.iter().skip(saved.steps_done());
            was_measured || later_losses.any(|&loss| self.is_sound(loss.into(), self.journal.usual_loss()))
        };
        let best = self.notes.best.as_ref().map(|best| format!(". The output of step {} is kept", best.step));
        let best = best.unwrap_or_default();
        match SavedRun::open(self.folder).ok().flatten() {
            Some(saved) if is_good(&saved) => anyhow!(
                "{problem}{best}. The last good checkpoint is from step {}, and --resume goes on from there",
                saved.steps_done()
            ),
            _ => anyhow!(
                "{problem}{best}. No good checkpoint is left, so start afresh: pass --overwrite, and not --resume"
            ),
        }
    }
}
