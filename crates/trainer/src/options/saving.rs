//! The options that say when a run evaluates and saves.

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::checks::check_not_zero;
use super::named::{Field, NamedOptions};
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
        Ok(())
    }
}

impl NamedOptions for SavingOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("eval_every", &mut self.eval_every),
            Field::new("keep_best", &mut self.keep_best).needs("eval_every"),
            Field::new("save_every", &mut self.save_every).not_saved(),
            Field::new("save_minutes", &mut self.save_minutes).not_saved(),
            Field::new("no_checkpoints", &mut self.no_checkpoints).not_saved().conflicts_with(&[
                "save_every",
                "save_minutes",
                "resume",
            ]),
            Field::new("resume", &mut self.resume).not_saved(),
        ]
    }
}
