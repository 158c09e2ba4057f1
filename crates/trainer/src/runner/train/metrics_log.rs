//! `metrics.jsonl`: a line for each step and each evaluation. It has no times, so that a resumed run writes the same.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};
use tightfit_store::Error as FileError;

use crate::runner::Metrics;
use crate::{Preferences, Step};

pub const FILE: &str = "metrics.jsonl";
/// A resumed run's usual loss is the mean of this many steps.
const RECENT_STEPS: usize = 10;

/// What the log has of one evaluation whose loss was finite.
#[derive(Clone, Copy)]
pub struct LoggedEvaluation {
    pub step: usize,
    pub loss: f64,
    pub preference_accuracy: Option<f64>,
}

/// The file, and the totals of what it holds.
pub struct MetricsLog {
    path: PathBuf,
    file: File,
    /// The file's length.
    pub bytes: u64,
    /// The loss of each step so far.
    pub losses: Vec<f32>,
    /// How each step so far ranked its answers, if the rows are ranked.
    pub preferences: Vec<Preferences>,
    pub evaluations: Vec<LoggedEvaluation>,
    pub tokens: usize,
    pub skipped_steps: usize,
    /// The steps that it had when it was opened.
    pub resumed_steps: usize,
}

impl MetricsLog {
    /// Keeps the first `bytes` of the file, which are what a checkpoint had seen. `steps` are those of the whole run.
    pub fn open(folder: &Path, bytes: u64, steps: usize) -> Result<Self, FileError> {
        let path = folder.join(FILE);
        if bytes == 0 {
            // It may be a link to a file that is not ours, which a new one leaves alone.
            let _ = std::fs::remove_file(&path);
        }
        let file =
            File::options().read(true).append(true).create(true).open(&path).map_err(FileError::writing(&path))?;
        let bytes = bytes.min(file.metadata().map_err(FileError::reading(&path))?.len());
        // Windows cannot shorten a file through a handle that appends.
        let shortened = File::options().write(true).open(&path).and_then(|file| file.set_len(bytes));
        shortened.map_err(FileError::writing(&path))?;

        let reader = BufReader::new(File::open(&path).map_err(FileError::reading(&path))?);
        let mut log = Self {
            path,
            file,
            bytes,
            losses: Vec::with_capacity(steps),
            preferences: Vec::new(),
            evaluations: Vec::new(),
            tokens: 0,
            skipped_steps: 0,
            resumed_steps: 0,
        };
        for line in reader.lines().map_while(Result::ok) {
            if let Ok(entry) = serde_json::from_str(&line) {
                log.add_to_totals(&entry);
            }
        }
        log.resumed_steps = log.losses.len();
        Ok(log)
    }

    pub fn add_step(&mut self, step: &Step) -> Result<(), FileError> {
        let entry = json!({
            "step": step.number,
            "loss": step.loss,
            "tokens": step.tokens,
            "gradient_norm": step.gradient_norm,
            "learning_rate": step.learning_rate,
            "skipped": step.skipped,
        });
        self.write(with_preferences(entry, "", step.preferences))
    }

    pub fn add_evaluation(&mut self, metrics: &Metrics) -> Result<(), FileError> {
        let exact_match = metrics.accuracy.as_ref().map(|accuracy| accuracy.exact_match);
        let entry = json!({"step": metrics.step, "eval_loss": metrics.loss, "exact_match": exact_match});
        self.write(with_preferences(entry, "eval_", metrics.preferences))
    }

    /// The mean of each figure over the last few steps, if the rows are ranked.
    pub fn recent_preferences(&self) -> Option<Preferences> {
        let recent = self.preferences.rchunks(RECENT_STEPS).next()?;
        let mean = |figure: fn(&Preferences) -> Option<f64>| {
            let values = Vec::from_iter(recent.iter().filter_map(figure));
            (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
        };
        Some(Preferences {
            preference_accuracy: mean(|step| step.preference_accuracy),
            margin: mean(|step| step.margin),
            chosen_reward: mean(|step| step.chosen_reward),
            rejected_reward: mean(|step| step.rejected_reward),
        })
    }

    /// The loss of the first step that had a finite one.
    pub fn first_loss(&self) -> Option<f64> {
        self.losses.iter().copied().find(|loss| loss.is_finite()).map(f64::from)
    }

    /// What a step's loss should not be far above: the first or, if that is lower, the mean of the last few before
    /// the run resumed.
    pub fn usual_loss(&self) -> Option<f64> {
        let first = self.first_loss()?;
        let recent = &self.losses[self.resumed_steps.saturating_sub(RECENT_STEPS)..self.resumed_steps];
        let recent: Vec<f32> = recent.iter().copied().filter(|loss| loss.is_finite()).collect();
        if recent.is_empty() {
            return Some(first);
        }
        let mean = recent.iter().sum::<f32>() / recent.len() as f32;
        Some(first.min(mean.into()))
    }

    pub fn sync(&self) -> Result<(), FileError> {
        self.file.sync_data().map_err(FileError::writing(&self.path))
    }

    fn write(&mut self, entry: Value) -> Result<(), FileError> {
        let line = format!("{entry}\n");
        self.file.write_all(line.as_bytes()).map_err(FileError::writing(&self.path))?;
        self.bytes += line.len() as u64;
        self.add_to_totals(&entry);
        Ok(())
    }

    fn add_to_totals(&mut self, entry: &Value) {
        let number = |key| entry[key].as_u64().unwrap_or(0) as usize;
        if let Some(loss) = entry.get("eval_loss") {
            // A loss that is not finite is written as null.
            if let Some(loss) = loss.as_f64() {
                let preference_accuracy = entry["eval_preference_accuracy"].as_f64();
                self.evaluations.push(LoggedEvaluation { step: number("step"), loss, preference_accuracy });
            }
            return;
        }
        self.losses.push(entry["loss"].as_f64().unwrap_or(f64::NAN) as f32);
        if entry.get("margin").is_some() {
            self.preferences.push(Preferences::deserialize(entry).unwrap_or_default());
        }
        self.tokens += number("tokens");
        if entry["skipped"] == true {
            self.skipped_steps += 1;
        }
    }
}

/// `entry` with any of these figures, whose keys get a `prefix`.
fn with_preferences(mut entry: Value, prefix: &str, preferences: Option<Preferences>) -> Value {
    for (key, figure) in json!(preferences).as_object().into_iter().flatten() {
        entry[format!("{prefix}{key}")] = figure.clone();
    }
    entry
}
