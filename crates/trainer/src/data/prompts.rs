//! A data file's rows as prompts. They need no answers.

use std::path::Path;

use super::lines::Lines;
use super::mapping::Row;
use crate::{Error, Tokenizer};

/// One row to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// Its line in the file.
    pub line: usize,
    /// The row as it was written: a JSON object.
    pub row: String,
    /// What the model is given.
    pub tokens: Vec<u32>,
}

impl Prompt {
    /// Reads a JSONL file. A last answer is left out. Unless the model `is_chat`, it is given the last user's turn as
    /// plain text. `system` is for rows that have no system prompt.
    pub fn read_all(
        path: &Path,
        tokenizer: &Tokenizer,
        is_chat: bool,
        system: Option<&str>,
    ) -> Result<Vec<Self>, Error> {
        super::require_jsonl(path)?;
        let (mut lines, mut prompts) = (Lines::open(path)?, Vec::new());
        while let Some(row) = lines.next()? {
            if row.trim().is_empty() {
                continue;
            }
            let tokens = Row::parse(&row).and_then(|row| tokenizer.encode_turns(row.prompt()?, is_chat, system));
            prompts.push(Self {
                line: lines.number(),
                tokens: tokens.map_err(|problem| lines.error(lines.number(), problem))?,
                row,
            });
        }
        if prompts.is_empty() { Err(Error::content(path, "it has no rows")) } else { Ok(prompts) }
    }
}
