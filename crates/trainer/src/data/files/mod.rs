//! The files that rows come in.

mod delimited;
mod json;
pub(super) mod lines;
mod parquet;

use std::fs::File;
use std::io::{self, BufRead};
use std::ops::ControlFlow;
use std::path::Path;

use tightfit_store::Error as FileError;

use super::row::Row;
use crate::{Error, Place};

/// Is given each row, or what is wrong with it, until it breaks.
pub(super) type Sink<'a> = dyn FnMut(Place, Result<Row, String>) -> ControlFlow<()> + 'a;

/// Whether these names, in a table, are a header.
pub(super) type HeaderTest<'a> = dyn Fn(&Row) -> bool + 'a;

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

pub(super) fn is_plain_text(path: &Path) -> bool {
    matches!(extension(path).as_str(), "txt" | "md" | "text")
}

/// What a text file's reader reports is about its content, unless it comes from the system.
pub(super) fn failure(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::InvalidData => Error::content(path, cause),
        _ => FileError::reading(path)(cause).into(),
    }
}

/// Reads a file of rows. Returns whether it was taken for Windows-1252.
pub(super) fn read(path: &Path, is_header: &HeaderTest<'_>, sink: &mut Sink<'_>) -> Result<bool, Error> {
    let (file, extension) = (File::open(path).map_err(FileError::reading(path))?, extension(path));
    match extension.as_str() {
        "parquet" | "pq" => {
            return parquet::read(file, sink).map(|()| false).map_err(|problem| Error::content(path, problem));
        }
        "xlsx" | "xls" | "ods" => return Err(Error::content(path, "spreadsheets are not read. Save it as CSV")),
        "gz" | "zip" | "zst" | "bz2" | "xz" => return Err(Error::content(path, "it is compressed. Unpack it first")),
        _ if is_plain_text(path) => return Err(Error::content(path, "plain text has no rows. Use JSONL or CSV here")),
        _ => {}
    }
    let (text, is_legacy) = lines::decoded(file).map_err(failure(path))?;
    read_text(text, &extension, is_header, sink).map(|()| is_legacy).map_err(failure(path))
}

/// Unless the extension says, the first character tells JSON from a table.
pub(super) fn read_text(
    mut text: impl BufRead,
    extension: &str,
    is_header: &HeaderTest<'_>,
    sink: &mut Sink<'_>,
) -> io::Result<()> {
    let first = text.fill_buf()?.trim_ascii_start().first().copied();
    match (extension, first) {
        ("csv" | "tsv" | "tab", _) => delimited::read(text, is_header, sink),
        ("json" | "jsonl" | "ndjson", _) | (_, None | Some(b'{' | b'[')) => json::read(text, sink),
        _ => delimited::read(text, is_header, sink),
    }
}
