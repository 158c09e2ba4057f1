//! A data file's rows as prompts. They need no answers.

use std::path::{Path, PathBuf};

use tightfit_planner::Message;

use super::Reading;
use super::allowance::Shortage;
use super::files::{Columns, Request, failure};
use super::mapping::Mapping;
use super::reading::{first_of, for_each_row_of};
use super::row::Row;
use super::tokens::{Size, conversation_bytes, measure_conversation};
use crate::{Error, Place, Tokenizer};

/// What the allocator adds to a prompt's two buffers.
const ALLOCATION_BYTES: usize = 32;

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
    /// Reads files of rows. A last answer is left out. Unless the model `is_chat`, it is given the last turn as plain
    /// text.
    ///
    /// # Errors
    /// If a file cannot be read or has a bad row, if there is no row, or if the rows need more memory than is spare.
    pub fn read_all(
        paths: &[PathBuf],
        tokenizer: &Tokenizer,
        is_chat: bool,
        reading: &Reading,
    ) -> Result<Vec<Self>, Error> {
        let request = Request::new(&Reading { skip_bad_rows: false, ..reading.clone() }, Columns::All)?;
        let mut prompts = Vec::new();
        for path in paths {
            for_each_row_of(path, &request, |place, row| {
                prompts.push(Self::of_row(row, (path, place), tokenizer, is_chat, &request)?);
                Ok(true)
            })?;
        }
        if prompts.is_empty() { Err(Error::content(first_of(paths)?, "it has no rows")) } else { Ok(prompts) }
    }

    fn of_row(
        row: Result<Row, Message>,
        (path, place): (&Path, Place),
        tokenizer: &Tokenizer,
        is_chat: bool,
        request: &Request,
    ) -> Result<Self, Error> {
        let allowance = &request.allowance;
        let bad_row = |problem: Message| Error::row(path, place, problem);
        let no_room = |shortage: Shortage| failure(path)(shortage.at(place).into());

        let row = row.map_err(bad_row)?;
        let mut mapping = Mapping::detect(&row, &request.fields, false).map_err(bad_row)?;
        allowance.require(mapping.parsing_bytes(&row), "parsing it", &allowance.row_remedy).map_err(no_room)?;
        let conversation = mapping.prompt(&row).map_err(bad_row)?;
        let mut json = row.to_json();
        drop(row);
        json.shrink_to_fit();
        allowance.keep(size_of::<Self>() + ALLOCATION_BYTES + json.len()).map_err(no_room)?;

        if Size::at_most(conversation_bytes(&conversation)).tokenizing_bytes() > allowance.left() {
            let size = measure_conversation(tokenizer, &conversation, usize::MAX).map_err(bad_row)?;
            allowance.require(size.tokenizing_bytes(), "tokenizing it", &allowance.row_remedy).map_err(no_room)?;
        }
        let mut tokens = tokenizer.encode_turns(&conversation, is_chat).map_err(|problem| bad_row(problem.into()))?;
        tokens.shrink_to_fit();
        allowance.keep(size_of_val(&tokens[..])).map_err(no_room)?;
        Ok(Self { row: json, tokens })
    }
}
