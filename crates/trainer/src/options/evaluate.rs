//! The options of evaluation.

use std::path::PathBuf;

use super::checks::{check_model, check_not_zero, check_threads};
use super::named::{Field, NamedOptions, check_combination};
use super::{ModelOptions, ReadingOptions, RunOptions};
use crate::Error;

/// Which model to evaluate, and on which data.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EvalOptions {
    /// The model.
    pub model: ModelOptions,
    /// The files or folders to evaluate on. The default is the rows that the run held out with `eval_split`.
    pub data: Vec<PathBuf>,
    /// Takes only those held-out rows from `data`, which is then the training data in another place.
    pub held_out: bool,
    /// A JSONL, JSON, CSV or TSV file to write the held-out rows to.
    pub save_rows: Option<PathBuf>,
    /// Replaces the file `save_rows` if it exists.
    pub overwrite: bool,
    /// Evaluates only this many rows, from the start of the data.
    pub eval_rows: Option<usize>,
    /// The most tokens in a row. By default rows stay whole.
    pub seq_len: Option<usize>,
    /// Does not generate answers to measure exact match.
    pub no_accuracy: bool,
    /// How the model is held in memory.
    pub run: RunOptions,
    /// How rows become conversations.
    pub reading: ReadingOptions,
}

impl EvalOptions {
    /// Evaluates `model` on the rows that its run held out, unless `data` is then set.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: ModelOptions::new(model), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model.model)?;
        check_not_zero("eval_rows", self.eval_rows)?;
        check_threads(self.run.resources.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for EvalOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("data", &mut self.data),
            Field::new("held_out", &mut self.held_out),
            Field::new("save_rows", &mut self.save_rows),
            Field::new("overwrite", &mut self.overwrite).needs("save_rows"),
            Field::new("eval_rows", &mut self.eval_rows),
            Field::new("seq_len", &mut self.seq_len),
            Field::new("no_accuracy", &mut self.no_accuracy),
        ];
        fields.extend(self.model.named_fields());
        fields.extend(self.run.named_fields());
        fields.extend(self.reading.named_fields());
        fields
    }
}
