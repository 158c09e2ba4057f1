//! The options of quantizing.

use std::path::PathBuf;

use tightfit_planner::Job;

use super::checks::{check_model, check_not_zero, check_threads, missing};
use super::named::{Field, NamedOptions, Parsed, check_combination, parse_size};
use super::resources::thread_count;
use super::{BaseOptions, ReadingOptions};
use crate::Error;

/// Which model to write a quantized copy of, and how.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// A Hugging Face id or a model's folder.
    pub model: String,
    /// The folder for the quantized model.
    pub out: PathBuf,
    /// Writes into `out` even if it is not empty.
    pub overwrite: bool,
    /// The most memory for the whole process, in bytes. The default is what the machine has free.
    pub budget: Option<usize>,
    /// A data file. Codes and scales are chosen to keep the model's outputs close on it.
    pub calibrate: Option<PathBuf>,
    /// About how many tokens of that file are used, in rows spread over it. The default is 16,384.
    pub calibration_tokens: usize,
    /// The most tokens in one of those rows. The default is 512.
    pub seq_len: usize,
    /// The branch, tag or commit of a Hugging Face id. The default is `main`.
    pub revision: Option<String>,
    /// How the weights are stored. The default is NF4.
    pub base: BaseOptions,
    /// The number of worker threads. The default is one for each core.
    pub threads: Option<usize>,
    /// How the rows of `calibrate` become conversations.
    pub reading: ReadingOptions,
}

impl Default for QuantizeOptions {
    fn default() -> Self {
        Self {
            model: String::new(),
            out: PathBuf::new(),
            overwrite: false,
            budget: None,
            calibrate: None,
            calibration_tokens: 16_384,
            seq_len: Job::default().seq_len,
            revision: None,
            base: BaseOptions::default(),
            threads: None,
            reading: ReadingOptions::default(),
        }
    }
}

impl QuantizeOptions {
    /// Writes `model` to the folder `out` in NF4, as bitsandbytes stores it.
    pub fn new(model: impl Into<String>, out: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), out: out.into(), ..Self::default() }
    }

    pub(crate) fn thread_count(&self) -> usize {
        thread_count(self.threads)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model)?;
        if self.out.as_os_str().is_empty() {
            return Err(missing("out"));
        }
        check_not_zero("calibration_tokens", Some(self.calibration_tokens))?;
        check_threads(self.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for QuantizeOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("model", &mut self.model),
            Field::new("out", &mut self.out),
            Field::new("overwrite", &mut self.overwrite),
            Field::new("budget", Parsed::new(&mut self.budget, parse_size)),
            Field::new("calibrate", &mut self.calibrate),
            Field::new("calibration_tokens", &mut self.calibration_tokens).needs("calibrate"),
            Field::new("seq_len", &mut self.seq_len).needs("calibrate"),
            Field::new("revision", &mut self.revision),
            Field::new("threads", &mut self.threads),
        ];
        fields.extend(self.base.named_fields());
        fields.extend(self.reading.named_fields());
        fields
    }
}
