//! A data file's rows as prompts. They need no answers.

use std::path::PathBuf;

use serde_json::Value;

use super::Reading;
use super::mapping::Mapping;
use super::reading::for_each_row;
use crate::{Error, Tokenizer};

/// One row to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// The row, as a JSON object.
    pub row: String,
    /// What the model is given.
    pub tokens: Vec<u32>,
}

impl Prompt {
    /// Reads a file of rows. A last answer is left out. Unless the model `is_chat`, it is given the last turn as
    /// plain text.
    pub fn read_all(
        paths: &[PathBuf],
        tokenizer: &Tokenizer,
        is_chat: bool,
        reading: &Reading,
    ) -> Result<Vec<Self>, Error> {
        let (path, fields) = (paths[0].as_path(), &reading.fields);
        fields.template()?;
        let mut prompts = Vec::new();
        for_each_row(paths, reading, |place, row| {
            let prompt = row.and_then(|row| {
                let tokens = tokenizer.encode_turns(&Mapping::detect(&row, fields, false)?.prompt(&row)?, is_chat)?;
                Ok(Self { row: Value::Object(row.to_object()).to_string(), tokens })
            });
            prompts.push(prompt.map_err(|problem| Error::Row { path: path.into(), place, problem })?);
            Ok(true)
        })?;
        if prompts.is_empty() { Err(Error::content(path, "it has no rows")) } else { Ok(prompts) }
    }
}
