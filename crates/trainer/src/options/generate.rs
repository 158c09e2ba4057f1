//! The options of generation.

use std::path::PathBuf;

use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::checks::{check_model, check_not_zero, check_threads, missing};
use super::named::{Field, NamedOptions, check_combination};
use super::{ModelOptions, ReadingOptions, RunOptions, SamplingOptions};
use crate::Error;

/// Which model answers, what it is asked, and how its tokens are chosen.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// The model.
    pub model: ModelOptions,
    /// What to say to the model. Unset it to answer `data` instead.
    pub prompt: Option<String>,
    /// Files or folders whose every row is answered. They need `out`.
    pub data: Vec<PathBuf>,
    /// The JSONL, JSON, CSV or TSV file for those rows, each with its `prediction`.
    pub out: Option<PathBuf>,
    /// How many of those rows are answered at once. The default is up to 24, as the memory allows. No answer depends
    /// on it.
    pub batch_size: Option<usize>,
    /// Replaces `out` if it exists.
    pub overwrite: bool,
    /// Continues the prompt as plain text. That is the default for a model that has no chat template and was not
    /// trained to chat.
    pub raw: bool,
    /// Makes the prompt a turn of a conversation. That is the default for any other model.
    pub chat: bool,
    /// How an answer's tokens are chosen.
    pub sampling: SamplingOptions,
    /// How the model is held in memory.
    pub run: RunOptions,
    /// How the prompt or the rows become conversations.
    pub reading: ReadingOptions,
}

impl GenerateOptions {
    /// Has `model` answer `prompt`.
    pub fn new(model: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self { model: ModelOptions::new(model), prompt: Some(prompt.into()), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model.model)?;
        check_not_zero("batch_size", self.batch_size)?;
        if self.prompt.is_none() && self.data.is_empty() {
            return Err(missing("prompt"));
        }
        if self.reading.skip_bad_rows {
            let skip = Setting::named("skip_bad_rows");
            return Err(Error::Usage(message!("{} does not apply, as generate answers every row", skip)));
        }
        self.sampling.validate()?;
        check_threads(self.run.resources.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for GenerateOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("prompt", &mut self.prompt).conflicts_with(&["data", "out"]),
            Field::new("data", &mut self.data).needs("out"),
            Field::new("out", &mut self.out),
            Field::new("batch_size", &mut self.batch_size).needs("data"),
            Field::new("overwrite", &mut self.overwrite),
            Field::new("raw", &mut self.raw).conflicts_with(&["chat", "system"]),
            Field::new("chat", &mut self.chat),
        ];
        fields.extend(self.sampling.named_fields());
        fields.extend(self.model.named_fields());
        fields.extend(self.run.named_fields());
        fields.extend(self.reading.named_fields());
        fields
    }
}
