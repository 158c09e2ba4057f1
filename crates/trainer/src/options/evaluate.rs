//! The options of evaluation.

use std::path::PathBuf;

use super::checks::{check_model, check_not_zero, check_threads};
use super::named::{Field, NamedOptions, check_combination};
use super::{AccuracyOptions, ModelOptions, ObjectiveOptions, ReadingOptions, RunOptions};
use crate::Error;

/// Which model to evaluate, and on which data.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EvalOptions {
    /// The model.
    pub model: ModelOptions,
    /// More models for [`Runner::compare`](crate::Runner::compare) to set beside it. `base` stands for the runs' base.
    pub others: Vec<PathBuf>,
    /// The files, folders or hub ids to evaluate on. The default is the rows that the run held out with `eval_split`.
    pub data: Vec<PathBuf>,
    /// Takes only those held-out rows from `data`, which is then the training data in another place.
    pub held_out: bool,
    /// A JSONL, JSON, CSV or TSV file to write the held-out rows to.
    pub save_rows: Option<PathBuf>,
    /// A JSONL, JSON, CSV or TSV file to write every row to, with the model's answer and whether that is right.
    pub out: Option<PathBuf>,
    /// Replaces the files `save_rows` and `out` if they exist.
    pub overwrite: bool,
    /// Evaluates only this many rows, from the start of the data.
    pub eval_rows: Option<usize>,
    /// The most tokens in a row. By default rows stay whole.
    pub seq_len: Option<usize>,
    /// Whether and how answers are scored.
    pub answers: AccuracyOptions,
    /// What the loss is. What is unset is as it was in training, if that suits the rows.
    pub loss: ObjectiveOptions,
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
        self.loss.validate()?;
        check_threads(self.run.resources.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for EvalOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("others", &mut self.others),
            Field::new("data", &mut self.data),
            Field::new("held_out", &mut self.held_out),
            Field::new("save_rows", &mut self.save_rows),
            Field::new("out", &mut self.out).conflicts_with(&["no_accuracy"]),
            Field::new("overwrite", &mut self.overwrite),
            Field::new("eval_rows", &mut self.eval_rows),
            Field::new("seq_len", &mut self.seq_len),
        ];
        fields.extend(self.answers.named_fields());
        fields.extend(self.loss.named_fields());
        fields.extend(self.model.named_fields());
        fields.extend(self.run.named_fields());
        fields.extend(self.reading.named_fields());
        fields
    }
}
