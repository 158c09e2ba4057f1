//! Noticing weights that the updates have ruined, so that they replace nothing.

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::folder;
use super::run::{Run, progress_if_long};
use crate::runner::Activity;
use crate::runner::process_group::PeerMessage;
use crate::{Error, SavedRun};

/// A loss this far above another, in nats, is no longer noise: the right tokens have become e times less likely.
const FAR_ABOVE: f64 = 1.0;
/// A loss this close to the logarithm of the vocabulary's size is that of a uniform guess.
const UNIFORM_TOLERANCE: f64 = 1e-5;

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
        let vocabulary = self.setup.model.architecture.dimensions().vocabulary;
        (loss - (vocabulary as f64).ln()).abs() < UNIFORM_TOLERANCE
    }

    fn loss_on_first(&mut self) -> Result<f64, Error> {
        self.setup.context.group.exchange(PeerMessage::LossOnFirst)?;
        self.loss_on_step(1)
    }

    fn loss_on_last(&mut self) -> Result<f64, Error> {
        self.setup.context.group.exchange(PeerMessage::LossOnLast)?;
        self.loss_on_step(usize::MAX)
    }

    fn loss_on_step(&mut self, number: usize) -> Result<f64, Error> {
        self.trainer.loss_on_step_reporting(number, &mut progress_if_long(self.setup.context, Activity::Checking))
    }

    /// The losses that a resumed run must not end far above. Weights that are ruined already set no standard.
    pub fn measure_resumed_losses(&mut self) -> Result<Option<ResumedLosses>, Error> {
        let first = self.loss_on_first()?;
        if !self.is_sound(first, self.log.first_loss()) {
            return Ok(None);
        }
        Ok(Some(ResumedLosses { first, last: self.loss_on_last()? }))
    }

    /// Fails, after going back to the last good checkpoint, if the weights are ruined.
    pub fn require_sound_weights(&mut self) -> Result<(), Error> {
        match self.find_divergence() {
            Ok(None) => Ok(()),
            Ok(Some(problem)) => Err(self.roll_back(problem)),
            Err(error) => Err(self.keep_work_after(error)),
        }
    }

    /// What is wrong with the weights, if anything is.
    ///
    /// The first update's rows are compared with their own loss at the start. One of them may be an odd one that the
    /// model has rightly unlearned, so the last update's rows must agree.
    fn find_divergence(&mut self) -> Result<Option<Message>, Error> {
        let (first_at_start, last_at_start) = match self.resumed_losses {
            Some(ResumedLosses { first, last }) => (Some(first), Some(last)),
            // With no new update, the rise has been judged already.
            None if self.throughput.steps == 0 => (None, None),
            None => (self.log.first_loss(), self.log.first_loss()),
        };
        let first = self.loss_on_first()?;
        if self.is_sound(first, first_at_start) {
            return Ok(None);
        }
        let last = self.loss_on_last()?;
        if first.is_finite() && self.is_sound(last, last_at_start) {
            return Ok(None);
        }

        let change = match first_at_start {
            _ if self.has_collapsed(first) => "is that of guessing tokens at random".into(),
            Some(start) if first.is_finite() => format!("has risen from {start:.4} to {first:.4}"),
            _ => "is not finite".into(),
        };
        let step = self.trainer.steps_done();
        Ok(Some(message!(
            "the run diverged: after step {step} the loss {change}, so those weights are not saved. Try a lower {}",
            Setting::named("lr")
        )))
    }

    /// Goes back to the last checkpoint whose weights were seen to be sound. Returns the error that says so.
    pub fn roll_back(&self, mut problem: Message) -> Error {
        folder::restore_previous_checkpoint(self.folder);
        if let Some(best) = &self.state.best {
            let step = best.step;
            problem = message!("{}. The output of step {step} is kept", problem);
        }
        let resume = Setting::named("resume");
        Error::RunDiverged(match SavedRun::open(self.folder) {
            Ok(Some(saved)) if self.is_good(&saved) => {
                let step = saved.steps_done();
                message!("{}. The last good checkpoint is from step {step}, and {} goes on from there", problem, resume)
            }
            _ => message!(
                "{}. No good checkpoint is left, so start afresh: pass {}, and not {}",
                problem,
                Setting::named("overwrite"),
                resume
            ),
        })
    }

    /// Whether a checkpoint's weights were measured on resuming, or gave a sound loss in a later step.
    fn is_good(&self, saved: &SavedRun) -> bool {
        let was_measured = self.resumed_losses.is_some() && saved.steps_done() <= self.log.resumed_steps;
        let mut later_losses = self.log.losses.iter().skip(saved.steps_done());
        was_measured || later_losses.any(|&loss| self.is_sound(loss.into(), self.log.usual_loss()))
    }
}
