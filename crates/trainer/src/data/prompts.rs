//! A data file's rows as prompts, which need no answers.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tightfit_planner::Message;

use super::Reading;
use super::files::{Columns, ReadContext, for_each_row, read_error};
use super::memory_limit::Shortage;
use super::reading::first_path;
use super::row::Row;
use super::shapes::{Mapping, Purpose};
use super::tokenizing::{TextSize, conversation_bytes, measure_conversation};
use crate::{Error, Place, Tokenizer};

/// What the allocator adds to a prompt's two buffers.
const ALLOCATION_BYTES: usize = 32;

/// One row to answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prompt {
    /// The row with all its fields, as a JSON object.
    pub row: String,
    /// The tokens that the model is given.
    pub tokens: Vec<u32>,
}

impl Prompt {
    /// Reads files of rows. If a row ends with an answer, that answer is left out. Unless the model `is_chat`, it is
    /// given only the last turn, as plain text.
    ///
    /// # Errors
    /// If a file cannot be read or has a bad row, if there is no row, or if the rows need more memory than is spare.
    pub fn read_all(
        paths: &[PathBuf],
        tokenizer: &Tokenizer,
        is_chat: bool,
        reading: &Reading,
    ) -> Result<Vec<Self>, Error> {
        // Every row gets an answer, so none may be skipped.
        let reading = Reading { skip_bad_rows: false, ..reading.clone() };
        let context = ReadContext::new(&reading, Columns::All)?;
        let mut prompts = Vec::new();
        for path in paths {
            let _ = for_each_row(path, &context, |place, row| {
                let row = row.map_err(|problem| Error::row(path, place, problem))?;
                prompts.push(Self::of_row(row, path, place, tokenizer, is_chat, &context)?);
                Ok(ControlFlow::Continue(()))
            })?;
        }
        if prompts.is_empty() {
            return Err(Error::content(first_path(paths)?, "it has no rows"));
        }
        Ok(prompts)
    }

    fn of_row(
        row: Row,
        path: &Path,
        place: Place,
        tokenizer: &Tokenizer,
        is_chat: bool,
        context: &ReadContext,
    ) -> Result<Self, Error> {
        let memory = &context.memory;
        let bad_row = |problem: Message| Error::row(path, place, problem);
        let no_room = |shortage: Shortage| read_error(path, shortage.at(place).into());

        let mut mapping = Mapping::detect(&row, &context.fields, Purpose::Answering).map_err(bad_row)?;
        memory.require_for_row(mapping.parsing_bytes(&row), "parsing it").map_err(no_room)?;
        let conversation = mapping.prompt(&row).map_err(bad_row)?;

        let mut json = row.to_json();
        drop(row);
        json.shrink_to_fit();
        memory.keep(size_of::<Self>() + ALLOCATION_BYTES + json.len()).map_err(no_room)?;

        let upper_bound = TextSize::at_most(conversation_bytes(&conversation));
        if upper_bound.tokenizing_bytes() > memory.bytes_left() {
            let size = measure_conversation(tokenizer, &conversation, usize::MAX).map_err(bad_row)?;
            memory.require_for_row(size.tokenizing_bytes(), "tokenizing it").map_err(no_room)?;
        }
        let mut tokens = tokenizer.encode_turns(&conversation, is_chat).map_err(|problem| bad_row(problem.into()))?;
        tokens.shrink_to_fit();
        memory.keep(size_of_val(tokens.as_slice())).map_err(no_room)?;
        Ok(Self { row: json, tokens })
    }
}
