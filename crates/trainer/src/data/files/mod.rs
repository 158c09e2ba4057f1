//! The file formats that rows come in.
//!
//! Each format has a module with a `read` function, which gives every row to a [`Sink`]. A reader fails with an
//! [`io::Error`] if the rest of the file cannot be read, and [`read_error`] adds the path to it. A fault in one row
//! goes to the sink instead, which decides whether to go on.

mod decoding;
mod delimited;
mod encoding;
mod format;
mod header;
mod json;
mod lines;
mod parquet;
mod sheets;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::Path;

use flate2::read::MultiGzDecoder;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Objective, Setting};
use tightfit_store::Error as FileError;

use super::memory_limit::MemoryLimit;
use super::row::Row;
use super::{Fields, Reading};
use crate::{Error, Place};
use decoding::Utf8Reader;
use encoding::EncodingSetting;
use format::is_gzipped;
pub use format::{Format, is_plain_text};
pub use lines::Lines;

/// Takes each row, or what is wrong with it. It breaks to end the reading.
type Sink<'a> = dyn FnMut(Place, Result<Row, Message>) -> ControlFlow<()> + 'a;

/// Which of a row's fields the caller needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Columns {
    /// All of them, as the rows are to be written out again.
    All,
    /// Those that an example may depend on. A columnar file gives null for the others, and does not unpack them.
    Needed,
}

/// What the readers of all of a command's files share.
pub struct ReadContext {
    pub fields: Fields,
    pub columns: Columns,
    pub encoding: EncodingSetting,
    pub memory: MemoryLimit,
}

impl ReadContext {
    /// Fails if `reading` has an invalid prompt template or an unknown encoding.
    pub fn new(reading: &Reading, columns: Columns) -> Result<Self, Error> {
        reading.fields.template()?;
        // Rows that are needed whole are to be answered or written out, and none of those is skipped.
        let row_remedy = match columns {
            Columns::All => "Shorten the row".into(),
            Columns::Needed => {
                message!("Split the row, or go on without such rows with {}", Setting::named("skip_bad_rows"))
            }
        };
        let has_marks = reading.fields.has_marks || reading.objective == Some(Objective::Kto);
        Ok(Self {
            fields: Fields { has_marks, ..reading.fields.clone() },
            columns,
            encoding: EncodingSetting::new(reading)?,
            memory: MemoryLimit::new(reading.spare_bytes, reading.skip_bad_rows, row_remedy),
        })
    }
}

/// Gives `take` each row of a file, or what is wrong with that row, until `take` breaks or fails. Returns whether it
/// broke.
pub fn for_each_row(
    path: &Path,
    context: &ReadContext,
    mut take: impl FnMut(Place, Result<Row, Message>) -> Result<ControlFlow<()>, Error>,
) -> Result<ControlFlow<()>, Error> {
    let mut last_reply = Ok(ControlFlow::Continue(()));
    let outcome = read_rows(path, context, &mut |place, row| {
        last_reply = take(place, row);
        match &last_reply {
            Ok(flow) => *flow,
            Err(_) => ControlFlow::Break(()),
        }
    });
    context.memory.release_reader();
    outcome.map_err(|cause| read_error(path, cause))?;
    last_reply
}

fn read_rows(path: &Path, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    match Format::of(path) {
        Format::PlainText => Err(invalid_content("plain text has no rows. Use JSONL or CSV here")),
        Format::Unsupported { problem } => Err(invalid_content(problem)),
        Format::Json => json::read(open_text(path, context)?, context, sink),
        Format::Delimited { delimiter } => delimited::read(open_text(path, context)?, delimiter, context, sink),
        Format::Parquet => parquet::read(File::open(path)?, context, sink),
        Format::Xlsx => sheets::read_xlsx(File::open(path)?, context, sink),
        Format::Ods => sheets::read_ods(File::open(path)?, context, sink),
        Format::Unknown => {
            let mut text = open_text(path, context)?;
            match text.fill_buf()?.trim_ascii_start().first() {
                None | Some(b'{' | b'[') => json::read(text, context, sink),
                Some(_) => delimited::read(text, ',', context, sink),
            }
        }
    }
}

/// Opens a text file, which is unpacked and turned into UTF-8 as it is read.
pub fn open_text(path: &Path, context: &ReadContext) -> io::Result<impl BufRead + use<>> {
    let mut file = File::open(path)?;
    let encoding = context.encoding.for_file(path, &mut file)?;
    Ok(Utf8Reader::new(unpacked(path, file), encoding))
}

/// The bytes of `file`, unpacked if its `path` says that it is gzipped.
fn unpacked<'a>(path: &Path, file: impl Read + 'a) -> BufReader<Box<dyn Read + 'a>> {
    let bytes: Box<dyn Read + 'a> = if is_gzipped(path) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    BufReader::new(bytes)
}

/// Carries a message through an [`io::Error`], so that the settings that it names stay apart from its text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct InvalidContent(Message);

/// A reader's error for a fault in the file's content.
pub fn invalid_content(problem: impl Into<Message>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, InvalidContent(problem.into()))
}

/// A reader's error as this crate's. It tells faults in the content from those of the system and from lack of memory.
pub fn read_error(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::InvalidData => match cause.downcast() {
            Ok(InvalidContent(problem)) => Error::in_file(path, problem),
            Err(cause) => Error::content(path, cause),
        },
        io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof if is_gzipped(path) => {
            Error::content(path, format!("it is cut off, damaged or not gzipped: {cause}. Download or copy it again"))
        }
        _ => FileError::reading(path)(cause).into(),
    }
}
