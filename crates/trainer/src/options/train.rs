//! The options of training.

use std::path::{Path, PathBuf};

use tightfit_planner::Precision;

use super::checks::{check_model, check_not_zero, check_threads, missing};
use super::config_file::ConfigFile;
use super::named::{Field, NamedOptions, Parsed, check_combination, parse_share_or_rows};
use super::{AccuracyOptions, Device, JobOptions, ModelOptions, ReadingOptions, SavingOptions, SettingsOptions};
use crate::Error;
use crate::accuracy::Judging;

/// What to fine-tune, on which data, and how.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TrainOptions {
    /// A Hugging Face id or a model's folder; or an adapter's folder, to train that adapter further.
    pub model: String,
    /// The file that these options came from, which the run never writes over. Setting it reads nothing: use
    /// [`from_file`](Self::from_file) for that.
    pub config: Option<PathBuf>,
    /// A PEFT adapter to train further. It decides the targets, ranks and alphas.
    pub adapter: Option<PathBuf>,
    /// Trains the adapter further even on other weights than it was trained on.
    pub allow_other_base: bool,
    /// The branch, tag or commit of a Hugging Face id. The default is the one used in training, or `main`.
    pub revision: Option<String>,
    /// The training data: files of JSONL, JSON, CSV, TSV, Parquet, spreadsheets or plain text, folders of them, or the ids of data sets on the hub.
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
    /// The arithmetic of evaluation. The default is f32 at any precision of training, so that the figures match PEFT's.
    pub eval_precision: Option<Precision>,
    /// Whether and how the answers to the evaluation rows are scored.
    pub answers: AccuracyOptions,
    /// A JSONL, JSON, CSV or TSV file to write those rows to, with the result's answers and whether they are right.
    pub predictions: Option<PathBuf>,
    /// Trains even if the model cannot learn to stop, as when `seq_len` cuts the end off most rows.
    pub allow_no_stop: bool,
    /// Where the run trains. The default is the CPU.
    pub device: Device,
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

    /// Reads the options from a TOML file, such as the `train.toml` that a run leaves in its output. Relative paths
    /// start from the file's folder.
    ///
    /// # Errors
    /// [`Error::Usage`] if the file cannot be read, or has an unknown key or a bad value. It names the file and the key.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let mut options = Self { config: Some(path.into()), ..Self::default() };
        ConfigFile::read(path)?.fill(&mut options, &[])?;
        Ok(options)
    }

    pub(crate) fn model_options(&self) -> ModelOptions {
        ModelOptions {
            model: self.model.clone(),
            adapter: self.adapter.clone(),
            allow_other_base: self.allow_other_base,
            revision: self.revision.clone(),
        }
    }

    /// How the answers to the evaluation rows are judged, unless that is declined.
    pub(crate) fn judging(&self) -> Result<Option<Judging>, Error> {
        self.answers.judging(self.predictions.is_some())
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
        self.saving.validate()?;
        self.job.loss.validate()?;
        self.judging()?;
        check_threads(self.job.resources.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for TrainOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("model", &mut self.model),
            Field::new("config", &mut self.config).not_saved(),
            Field::new("adapter", &mut self.adapter),
            Field::new("allow_other_base", &mut self.allow_other_base),
            Field::new("revision", &mut self.revision),
            Field::new("data", &mut self.data),
            Field::new("out", &mut self.out).not_saved(),
            Field::new("overwrite", &mut self.overwrite).not_saved(),
            Field::new("dry_run", &mut self.dry_run).not_saved(),
            Field::new("eval_data", &mut self.eval_data),
            Field::new("eval_rows", &mut self.eval_rows),
            Field::new("eval_split", Parsed::new(&mut self.eval_split, parse_share_or_rows))
                .conflicts_with(&["eval_data", "eval_rows"]),
            Field::new("eval_precision", &mut self.eval_precision),
            Field::new("predictions", &mut self.predictions).not_saved().conflicts_with(&["no_accuracy"]),
            Field::new("allow_no_stop", &mut self.allow_no_stop),
            Field::new("device", &mut self.device).not_saved(),
        ];
        fields.extend(self.answers.named_fields());
        fields.extend(self.saving.named_fields());
        fields.extend(self.reading.named_fields());
        fields.extend(self.settings.named_fields());
        fields.extend(self.job.named_fields());
        fields
    }
}
