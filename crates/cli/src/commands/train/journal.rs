//! `metrics.jsonl`: a line for each step and each evaluation. It has no times, so that a resumed run writes the same.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use tightfit_store::Error as FileError;
use tightfit_trainer::Step;

use super::run::Marks;

pub const FILE: &str = "metrics.jsonl";

pub struct Journal {
    path: PathBuf,
    file: File,
    pub bytes: u64,
    /// Of each step so far.
    pub losses: Vec<f32>,
    /// Each evaluation's step and loss.
    pub evaluations: Vec<(usize, f64)>,
    pub tokens: usize,
    pub skipped: usize,
    /// The steps that it had when it was opened.
    pub resumed_steps: usize,
}

impl Journal {
    /// Keeps the first `bytes`, which are what a checkpoint had seen.
    pub fn open(folder: &Path, bytes: u64, steps: usize) -> Result<Self> {
        let path = folder.join(FILE);
        if bytes == 0 {
            // It may be a link to a file that is not ours, which a new one leaves alone.
            let _ = std::fs::remove_file(&path);
        }
        let file =
            File::options().read(true).append(true).create(true).open(&path).map_err(FileError::writing(&path))?;
        let bytes = bytes.min(file.metadata().map_err(FileError::reading(&path))?.len());
        File::options()
            .write(true)
            .open(&path)
            .and_then(|file| file.set_len(bytes))
            .map_err(FileError::writing(&path))?;
        let lines = BufReader::new(File::open(&path).map_err(FileError::reading(&path))?).lines();
        let mut journal = Self {
            path,
            file,
            bytes,
            losses: Vec::with_capacity(steps),
            evaluations: Vec::new(),
            tokens: 0,
            skipped: 0,
            resumed_steps: 0,
        };
        lines
            .map_while(Result::ok)
            .filter_map(|line| serde_json::from_str(&line).ok())
            .for_each(|entry| journal.count(&entry));
        journal.resumed_steps = journal.losses.len();
        Ok(journal)
    }

    fn count(&mut self, entry: &Value) {
        let number = |key| entry[key].as_u64().unwrap_or(0) as usize;
        if let Some(loss) = entry.get("eval_loss") {
            return self.evaluations.extend(loss.as_f64().map(|loss| (number("step"), loss)));
        }
        self.losses.push(entry["loss"].as_f64().unwrap_or(f64::NAN) as f32);
        self.tokens += number("tokens");
        self.skipped += usize::from(entry["skipped"] == true);
    }

    fn write(&mut self, entry: Value) -> Result<()> {
        let line = format!("{entry}\n");
        self.file.write_all(line.as_bytes()).map_err(FileError::writing(&self.path))?;
        self.bytes += line.len() as u64;
        self.count(&entry);
        Ok(())
    }

    pub fn step(
        &mut self,
        &Step { number, loss, tokens, gradient_norm, learning_rate, skipped, .. }: &Step,
    ) -> Result<()> {
        self.write(json!({
            "step": number, "loss": loss, "tokens": tokens, "gradient_norm": gradient_norm,
            "learning_rate": learning_rate, "skipped": skipped,
        }))
    }

    pub fn evaluation(&mut self, marks: &Marks) -> Result<()> {
        let exact_match = marks.accuracy.as_ref().map(|accuracy| accuracy.exact_match);
        self.write(json!({"step": marks.step, "eval_loss": marks.loss, "exact_match": exact_match}))
    }

    /// The loss of the first step that had a finite one.
    pub fn first_loss(&self) -> Option<f64> {
        self.losses.iter().copied().find(|loss| loss.is_finite()).map(f64::from)
    }

    /// What a step's loss should not be far above: the first or, if that is lower, the mean of the last few before
    /// the run resumed.
    pub fn usual_loss(&self) -> Option<f64> {
        const FEW: usize = 10;
        let latest = &self.losses[self.resumed_steps.saturating_sub(FEW)..self.resumed_steps];
        let latest: Vec<f32> = latest.iter().copied().filter(|loss| loss.is_finite()).collect();
        // With none, the mean is NaN, which `min` passes over.
        Some(self.first_loss()?.min((latest.iter().sum::<f32>() / latest.len() as f32).into()))
    }

    pub fn sync(&self) -> Result<()> {
        Ok(self.file.sync_data().map_err(FileError::writing(&self.path))?)
    }
}
