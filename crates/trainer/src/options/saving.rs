//! The options that say when a run evaluates and saves.

use tightfit_planner::{Setting, message};

use super::checks::{check_not_zero, conflict, needs};
use crate::Error;

/// When a run evaluates and saves checkpoints, and whether it goes on from one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SavingOptions {
    /// Also evaluates after every this many steps, and not only before and after training.
    pub eval_every: Option<usize>,
    /// Keeps the output with the lowest evaluation loss, not the last. It needs `eval_every`.
    pub keep_best: bool,
    /// Saves a checkpoint after every this many steps.
    pub save_every: Option<usize>,
    /// Saves a checkpoint after this many minutes without one. The default is 10.
    pub save_minutes: f64,
    /// Saves no checkpoint, not even at the end.
    pub no_checkpoints: bool,
    /// Goes on from the checkpoint in the output folder, or starts afresh if there is none.
    pub resume: bool,
}

impl Default for SavingOptions {
    fn default() -> Self {
        Self {
            eval_every: None,
            keep_best: false,
            save_every: None,
            save_minutes: 10.0,
            no_checkpoints: false,
            resume: false,
        }
    }
}

impl SavingOptions {
    pub(super) fn validate(&self) -> Result<(), Error> {
        check_not_zero("eval_every", self.eval_every)?;
        check_not_zero("save_every", self.save_every)?;
        let minutes = self.save_minutes;
        if minutes.is_nan() || minutes < 0.0 {
            return Err(Error::Usage(message!(
                "{} is {minutes}, but must be 0 or more",
                Setting::named("save_minutes")
            )));
        }
        if self.keep_best && self.eval_every.is_none() {
            return Err(needs("keep_best", "eval_every"));
        }
        if self.no_checkpoints && self.save_every.is_some() {
            return Err(conflict("no_checkpoints", "save_every"));
        }
        if self.no_checkpoints && minutes != Self::default().save_minutes {
            return Err(conflict("no_checkpoints", "save_minutes"));
        }
        if self.no_checkpoints && self.resume {
            return Err(conflict("no_checkpoints", "resume"));
        }
        Ok(())
    }
}
