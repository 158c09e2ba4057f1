//! The options of inspecting data.

use std::path::PathBuf;

use super::checks::{check_model, check_threads, missing};
use super::named::{Field, NamedOptions, check_combination};
use super::resources::thread_count;
use super::{ModelOptions, ObjectiveOptions, ReadingOptions};
use crate::Error;

/// Which data to look at, through which model's tokenizer.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DataOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run. No weights are downloaded.
    pub model: String,
    /// Files of JSONL, JSON, CSV, TSV, Parquet, spreadsheets or plain text, folders of them, or the ids of data sets on the hub.
    pub data: Vec<PathBuf>,
    /// The most tokens in a row. By default rows stay whole.
    pub seq_len: Option<usize>,
    /// How many rows to show. The default is 3.
    pub rows: usize,
    /// The branch, tag or commit of a Hugging Face id. The default is the one used in training, or `main`.
    pub revision: Option<String>,
    /// The number of worker threads. The default is one for each core.
    pub threads: Option<usize>,
    /// What the rows are for.
    pub loss: ObjectiveOptions,
    /// How rows become conversations.
    pub reading: ReadingOptions,
}

impl Default for DataOptions {
    fn default() -> Self {
        Self {
            model: String::new(),
            data: Vec::new(),
            seq_len: None,
            rows: 3,
            revision: None,
            threads: None,
            loss: ObjectiveOptions::default(),
            reading: ReadingOptions::default(),
        }
    }
}

impl DataOptions {
    /// Looks at the file or folder `data` as `model` would be trained on it.
    pub fn new(model: impl Into<String>, data: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), data: vec![data.into()], ..Self::default() }
    }

    pub(crate) fn model_options(&self) -> ModelOptions {
        ModelOptions { revision: self.revision.clone(), ..ModelOptions::new(&self.model) }
    }

    pub(crate) fn thread_count(&self) -> usize {
        thread_count(self.threads)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model)?;
        if self.data.is_empty() {
            return Err(missing("data"));
        }
        self.loss.validate()?;
        check_threads(self.threads)?;
        check_combination(self)
    }
}

impl NamedOptions for DataOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("model", &mut self.model),
            Field::new("data", &mut self.data),
            Field::new("seq_len", &mut self.seq_len),
            Field::new("rows", &mut self.rows),
            Field::new("revision", &mut self.revision),
            Field::new("threads", &mut self.threads),
        ];
        fields.extend(self.loss.named_fields());
        fields.extend(self.reading.named_fields());
        fields
    }
}
