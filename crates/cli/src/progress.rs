//! Drawing a job's events on stderr.

use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use tightfit_planner::Message;
use tightfit_trainer::{Activity, Event, Metrics, StepProgress};

use crate::report;
use crate::terminal::{duration, progress_bar};

/// The least time between the lines of two steps.
const BETWEEN_STEP_LINES: Duration = Duration::from_millis(500);
/// Where no bar can be drawn, calibration prints about this many lines.
const CALIBRATION_LINES: usize = 20;
/// Where no bar can be drawn, work that may be long prints a line this often.
const BETWEEN_WAITING_LINES: Duration = Duration::from_secs(15);

/// Turns events into lines and progress bars.
pub struct Progress {
    spell: fn(&Message) -> String,
    bar: Option<ProgressBar>,
    step_shown_at: Option<Instant>,
    /// When such work began, or last printed a line.
    waiting_shown_at: Instant,
}

impl Progress {
    /// `spell` writes a message with its settings as the user knows them.
    pub fn new(spell: fn(&Message) -> String) -> Self {
        Self { spell, bar: None, step_shown_at: None, waiting_shown_at: Instant::now() }
    }

    /// Draws one event. An answer's text is not progress, and is left to the caller.
    pub fn show(&mut self, event: &Event) {
        if let Event::Progress { activity, done, total } = *event {
            return self.advance_bar(activity, done, total);
        }
        self.clear_bar();
        match event {
            Event::Note { message } => note!("{}", (self.spell)(message)),
            Event::Warning { message } => note!("warning: {}", (self.spell)(message)),
            Event::Planned(plan) => note!("\n{}", report::training_plan_text(plan)),
            Event::Step(progress) => self.show_step(progress),
            Event::Evaluated { metrics, is_on_training_rows } => show_evaluation(metrics, *is_on_training_rows),
            Event::Stopping => note!("Saving. A second signal stops at once"),
            _ => {}
        }
    }

    fn show_step(&mut self, progress: &StepProgress) {
        let StepProgress { step, steps, tokens_per_second, seconds_left, .. } = *progress;
        let is_due = self.step_shown_at.is_none_or(|at| at.elapsed() >= BETWEEN_STEP_LINES);
        // A skipped step has had its warning.
        if step.skipped || !(is_due || step.number == steps) {
            return;
        }
        self.step_shown_at = Some(Instant::now());
        let width = steps.to_string().len();
        let left = duration(seconds_left);
        let ranking = step.preferences.as_ref().map(report::preferences_line).unwrap_or_default();
        note!(
            "step {:>width$}/{steps}  loss {:.4}{ranking}  {tokens_per_second:.0} tokens/s  {left} left",
            step.number,
            step.loss
        );
    }

    fn advance_bar(&mut self, activity: Activity, done: usize, total: usize) {
        if done == 0 {
            self.clear_bar();
        }
        let (title, items) = match activity {
            Activity::Hashing => ("Hashing", "tensors"),
            Activity::Loading => ("Loading", "tensors"),
            Activity::Stepping => ("This step", "runs through a layer"),
            Activity::Checking => ("Checking the weights", "runs through a layer"),
            Activity::ScoringReference => ("Scoring with the reference", "rows"),
            Activity::Evaluating => ("Evaluating", "rows"),
            Activity::Answering => ("Answering", "rows"),
            Activity::Quantizing | Activity::Calibrating => ("Quantizing", "tensors"),
            _ => ("Writing", "tensors"),
        };
        let new_bar = || progress_bar(title, total as u64, &format!("{{pos}} of {{len}} {items}"));
        let bar = self.bar.get_or_insert_with(new_bar);
        bar.set_position(done as u64);

        // Calibration takes long enough that a log should show it too.
        let is_line_due = done > 0 && done.is_multiple_of(total.div_ceil(CALIBRATION_LINES));
        if activity == Activity::Calibrating && bar.is_hidden() && is_line_due {
            note!("{done} of {total} tensors, {} left", duration(bar.eta().as_secs_f64()));
        }
        if matches!(
            activity,
            Activity::Hashing
                | Activity::Loading
                | Activity::Stepping
                | Activity::Checking
                | Activity::ScoringReference
                | Activity::Answering
        ) {
            self.show_waiting(done, total, items);
        }
    }

    fn show_waiting(&mut self, done: usize, total: usize, items: &str) {
        let Some(bar) = &self.bar else { return };
        if done == 0 {
            self.waiting_shown_at = Instant::now();
        } else if done == total {
            // An answer may be printed next, with no event that would clear the bar.
            self.clear_bar();
        } else if bar.is_hidden() && self.waiting_shown_at.elapsed() >= BETWEEN_WAITING_LINES {
            self.waiting_shown_at = Instant::now();
            note!("{}: {done} of {total} {items}", bar.message());
        }
    }

    fn clear_bar(&mut self) {
        if let Some(bar) = self.bar.take() {
            bar.finish_and_clear();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear_bar();
    }
}

fn show_evaluation(metrics: &Metrics, is_on_training_rows: bool) {
    let when = if metrics.step == 0 { "before training".into() } else { format!("after step {}", metrics.step) };
    let ranking = metrics.preferences.as_ref().map(report::preferences_line).unwrap_or_default();
    note!("{} {when}: {:.4}{ranking}", report::loss_name(is_on_training_rows), metrics.loss.unwrap_or(f64::NAN));
}
