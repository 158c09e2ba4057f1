//! The options of training.

use std::path::PathBuf;

use super::checks::{check_model, check_not_zero, conflict, missing};
use super::{JobOptions, ModelOptions, ReadingOptions, SavingOptions, SettingsOptions};
use crate::Error;

/// What to fine-tune, on which data, and how.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TrainOptions {
    /// A Hugging Face id or a model's folder; or an adapter's folder, to train that adapter further.
    pub model: String,
    /// The file that these options were read from, if any. The run never writes over it.
    pub config: Option<PathBuf>,
    /// A PEFT adapter to train further. It decides the targets, ranks and alphas.
    pub adapter: Option<PathBuf>,
    /// Trains the adapter further even on other weights than it was trained on.
    pub allow_other_base: bool,
    /// The branch, tag or commit of a Hugging Face id. The default is the one used in training, or `main`.
    pub revision: Option<String>,
    /// The training data: files of JSONL, JSON, CSV, TSV, Parquet, spreadsheets or plain text, or folders of them.
    pub data: Vec<PathBuf>,
    /// The folder for the adapter, or for the model in full fine-tuning. Only a dry run may go without one.
    pub out: Option<PathBuf>,
    /// Writes into `out` even if it is not empty.
    pub overwrite: bool,
    /// Plans the run and estimates its time, but does not train. No weights are downloaded.
    pub dry_run: bool,
    /// Held-out data, which is evaluated before and after training.
    pub eval_data: Vec<PathBuf>,
    /// Evaluates only this many rows, from the start of the held-out data.
    pub eval_rows: Option<usize>,
    /// Holds out a part of `data` instead: this share of it if below 1, and otherwise this many rows.
    pub eval_split: Option<f64>,
    /// Does not generate answers to measure exact match.
    pub no_accuracy: bool,
    /// Trains even if the model cannot learn to stop, as when `seq_len` cuts the end off most rows.
    pub allow_no_stop: bool,
    /// When the run evaluates and saves, and whether it resumes.
    pub saving: SavingOptions,
    /// How rows become conversations.
    pub reading: ReadingOptions,
    /// How long and how fast the run learns.
    pub settings: SettingsOptions,
    /// The options that decide the memory.
    pub job: JobOptions,
}

impl TrainOptions {
    /// Trains `model` on the file or folder `data`, and writes the result to the folder `out`.
    pub fn new(model: impl Into<String>, data: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), data: vec![data.into()], out: Some(out.into()), ..Self::default() }
    }

    pub(crate) fn model_options(&self) -> ModelOptions {
        ModelOptions {
            model: self.model.clone(),
            adapter: self.adapter.clone(),
            allow_other_base: self.allow_other_base,
            revision: self.revision.clone(),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model)?;
        if self.data.is_empty() {
            return Err(missing("data"));
        }
        if self.out.is_none() && !self.dry_run {
            return Err(missing("out"));
        }
        check_not_zero("eval_rows", self.eval_rows)?;
        if self.eval_split.is_some() && !self.eval_data.is_empty() {
            return Err(conflict("eval_split", "eval_data"));
        }
        if self.eval_split.is_some() && self.eval_rows.is_some() {
            return Err(conflict("eval_split", "eval_rows"));
        }
        self.saving.validate()?;
        self.reading.validate()?;
        self.settings.validate()?;
        self.job.validate()
    }
}
