//! The files that rows come in.

mod decoding;
mod delimited;
mod header;
mod json;
pub(super) mod lines;
mod parquet;
mod sheets;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;
use std::path::Path;

use encoding_rs::Encoding;
use flate2::read::MultiGzDecoder;
use tightfit_planner::{Message, Setting, message};
use tightfit_store::Error as FileError;

use super::allowance::Allowance;
use super::row::Row;
use super::{Fields, Reading};
use crate::{Error, Place};
use decoding::Decoded;

/// Is given each row, or what is wrong with it, until it breaks.
pub(super) type Sink<'a> = dyn FnMut(Place, Result<Row, Message>) -> ControlFlow<()> + 'a;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Columns {
    All,
    /// A columnar file may give null for those that no example depends on.
    Needed,
}

/// What a file's reader is asked for.
pub(super) struct Request {
    pub fields: Fields,
    pub columns: Columns,
    pub encoding: &'static Encoding,
    pub allowance: Allowance,
}

impl Request {
    pub fn new(reading: &Reading, columns: Columns) -> Result<Self, Error> {
        reading.fields.template()?;
        // Rows that are wanted whole are to be answered or written out, and none of those is skipped.
        let row_remedy = match columns {
            Columns::All => "Shorten the row".into(),
            Columns::Needed => {
                message!("Split the row, or go on without such rows with {}", Setting::named("skip_bad_rows"))
            }
        };
        Ok(Self {
            fields: reading.fields.clone(),
            columns,
            encoding: decoding::encoding_named(reading.encoding.as_deref())?,
            allowance: Allowance::new(reading.spare_bytes, reading.skip_bad_rows, row_remedy),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    PlainText,
    Json,
    /// With the delimiter that a header of one name is taken to have.
    Delimited(char),
    Parquet,
    Xlsx,
    Ods,
    /// With what to do instead.
    Unsupported(&'static str),
    Unknown,
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn is_gzipped(path: &Path) -> bool {
    extension(path) == "gz"
}

impl Format {
    pub fn of(path: &Path) -> Self {
        const COMPRESSED: Format =
            Format::Unsupported("it is compressed, and only gzipped text is read. Unpack it first");
        let extension = if is_gzipped(path) { extension(&path.with_extension("")) } else { extension(path) };
        match extension.as_str() {
            "txt" | "md" | "text" => Self::PlainText,
            "json" | "jsonl" | "ndjson" => Self::Json,
            "csv" => Self::Delimited(','),
            "tsv" | "tab" => Self::Delimited('\t'),
            "zip" | "zst" | "bz2" | "xz" | "7z" | "tar" | "tgz" => COMPRESSED,
            "parquet" | "pq" | "xlsx" | "xlsm" | "ods" if is_gzipped(path) => COMPRESSED,
            "parquet" | "pq" => Self::Parquet,
            "xlsx" | "xlsm" => Self::Xlsx,
            "ods" => Self::Ods,
            "xls" | "xlsb" | "numbers" => Self::Unsupported("this kind of spreadsheet is not read. Save it as .xlsx"),
            "arrow" | "feather" => Self::Unsupported("Arrow files are not read. Save it as Parquet or JSONL"),
            _ => Self::Unknown,
        }
    }
}

pub(super) fn is_plain_text(path: &Path) -> bool {
    Format::of(path) == Format::PlainText
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct InvalidContent(Message);

/// A fault in a file's content.
pub(super) fn invalid(problem: impl Into<Message>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, InvalidContent(problem.into()))
}

/// What a reader reports is about the file's content, unless it comes from the system or is about memory.
pub(super) fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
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

/// A file's text as UTF-8, unpacked as it is read.
pub(super) fn open_text(path: &Path, request: &Request) -> io::Result<impl BufRead + use<>> {
    let file = File::open(path)?;
    let bytes: Box<dyn Read> = if is_gzipped(path) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(Decoded::new(BufReader::new(bytes), request.encoding))
}

/// Reads a file of rows.
pub(super) fn read(path: &Path, request: &Request, sink: &mut Sink<'_>) -> Result<(), Error> {
    let result = read_format(path, request, sink);
    request.allowance.release_file();
    result.map_err(failure(path))
}

fn read_format(path: &Path, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    match Format::of(path) {
        Format::PlainText => Err(invalid("plain text has no rows. Use JSONL or CSV here")),
        Format::Unsupported(problem) => Err(invalid(problem)),
        Format::Json => json::read(open_text(path, request)?, request, sink),
        Format::Delimited(delimiter) => delimited::read(open_text(path, request)?, delimiter, request, sink),
        Format::Parquet => parquet::read(File::open(path)?, request, sink),
        Format::Xlsx => sheets::read_xlsx(File::open(path)?, request, sink),
        Format::Ods => sheets::read_ods(File::open(path)?, request, sink),
        Format::Unknown => {
            let mut text = open_text(path, request)?;
            match text.fill_buf()?.trim_ascii_start().first() {
                None | Some(b'{' | b'[') => json::read(text, request, sink),
                Some(_) => delimited::read(text, ',', request, sink),
            }
        }
    }
}
