//! From files to a data set, with an account of what was found.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tightfit_planner::{Message, message};

use super::builder::Builder;
use super::files::{self, Columns, Request};
use super::row::Row;
use super::{Dataset, Fields};
use crate::{Error, Place, Tokenizer};

/// How to read a data file. Start from [`Reading::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The most tokens in a row.
    pub seq_len: usize,
    /// Cuts no row, so that `seq_len` is only the length of a window of plain text.
    pub keeps_rows_whole: bool,
    /// The most tokens that the model takes. If rows are kept whole, a longer one is a bad row.
    pub context: Option<usize>,
    /// Only counts the rows beyond the `context`, for data that is looked at and not run.
    pub allows_overlong_rows: bool,
    /// The text's encoding, such as `gbk`. Unset, it is UTF-8. A byte-order mark overrides it.
    pub encoding: Option<String>,
    /// The most memory that reading may take, apart from 4 MiB of tokens. What needs more is refused, with
    /// [`Error::missing_bytes`].
    pub spare_bytes: Option<usize>,
    /// Reads only this many rows.
    pub max_rows: Option<usize>,
    /// Which fields to use.
    pub fields: Fields,
    /// Counts bad rows, and those that are too large, and goes on instead of failing at the first.
    pub skip_bad_rows: bool,
    /// Where the tokens of a large file are kept, in a file with no name.
    pub folder: PathBuf,
}

impl Reading {
    /// All rows, in the shape that is detected.
    pub fn new(seq_len: usize) -> Self {
        Self {
            seq_len,
            keeps_rows_whole: false,
            context: None,
            allows_overlong_rows: false,
            encoding: None,
            spare_bytes: None,
            max_rows: None,
            fields: Fields::default(),
            skip_bad_rows: false,
            folder: std::env::temp_dir(),
        }
    }
}

/// A row that something is wrong with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadRow {
    /// Its file.
    pub path: PathBuf,
    /// Where it is in that.
    pub place: Place,
    /// What is wrong.
    pub problem: Message,
}

impl BadRow {
    /// An error that ends with `advice`.
    pub(super) fn into_error(self, advice: impl Into<Message>) -> Error {
        Error::Row { path: self.path, place: self.place, problem: message!("{}. {}", self.problem, advice) }
    }
}

/// What reading found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataReport {
    /// How the fields were understood, in words.
    pub mapping: String,
    /// What the user may not have meant, in words.
    pub warnings: Vec<Message>,
    /// Rows that were shortened to the length limit, and still have a target.
    pub truncated_rows: usize,
    /// Rows left out because no target fell within the limit.
    pub dropped_rows: usize,
    /// Bad rows that were skipped.
    pub skipped_rows: usize,
    /// The first of those.
    pub first_skipped: Option<BadRow>,
    /// Rows beyond the model's context, with [`Reading::allows_overlong_rows`].
    pub overlong_rows: usize,
    /// The lengths of those among them that were too large to tokenize at once. They are not in the data set.
    pub measured_lengths: Vec<usize>,
    /// How many rows had each length before they were shortened. If rows are cut, one of more than 64 KiB may count
    /// with a part of its length.
    pub lengths: BTreeMap<usize, usize>,
}

impl Dataset {
    /// Reads JSONL, JSON, CSV, TSV, Parquet, `.xlsx` or `.ods`. A `.txt` or `.md` file is cut into consecutive windows.
    /// Text may be gzipped.
    ///
    /// # Errors
    /// If the file cannot be read, has a bad row or no row at all, or needs more memory than is spare.
    pub fn read(path: &Path, tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        Self::read_all(&[path.into()], tokenizer, reading)
    }

    /// Reads several files as one. Their rows are numbered through, and each file may have a shape of its own.
    ///
    /// # Errors
    /// As for [`read`](Self::read), and if some files have conversations and others plain text.
    pub fn read_all(paths: &[PathBuf], tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        if reading.seq_len < 2 {
            return Err(Error::Setting { option: "seq_len", value: reading.seq_len.to_string(), needed: "at least 2" });
        }
        let request = Request::new(reading, Columns::Needed)?;
        let mut builder = Builder::new(first_of(paths)?, tokenizer, reading, &request);
        for path in paths {
            if builder.rows_wanted() > 0 {
                builder.read(path)?;
            }
        }
        builder.finish()
    }
}

pub(super) fn first_of(paths: &[PathBuf]) -> Result<&Path, Error> {
    paths.first().map(PathBuf::as_path).ok_or_else(|| Error::Setting {
        option: "data",
        value: "without a training split".into(),
        needed: "a file, or a folder with one. A folder's test and validation splits are never trained on",
    })
}

/// Gives `take` each row of the files, with all its fields, for as long as it returns `true`. Good or bad, each has
/// the next number.
pub(super) fn for_each_row(
    paths: &[PathBuf],
    reading: &Reading,
    mut take: impl FnMut(Place, Result<Row, Message>) -> Result<bool, Error>,
) -> Result<(), Error> {
    let request = Request::new(reading, Columns::All)?;
    for path in paths {
        if !for_each_row_of(path, &request, &mut take)? {
            break;
        }
    }
    Ok(())
}

/// The same for one file. Returns whether more rows are wanted.
pub(super) fn for_each_row_of(
    path: &Path,
    request: &Request,
    mut take: impl FnMut(Place, Result<Row, Message>) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let mut wants_more = Ok(true);
    files::read(path, request, &mut |place, row| {
        wants_more = take(place, row);
        if matches!(wants_more, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    wants_more
}
