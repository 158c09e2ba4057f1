//! How to read data files, and the functions that read them.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use tightfit_planner::Objective;

use super::builder::DatasetBuilder;
use super::files::{Columns, ReadContext, for_each_row};
use super::{DataReport, Dataset, Fields};
use crate::{Error, Tokenizer};

/// How to read a data file. Start from [`Reading::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The most tokens in a row.
    pub seq_len: usize,
    /// Cuts no row, so that `seq_len` is only the length of a window of plain text.
    pub keeps_rows_whole: bool,
    /// The most tokens that the model takes. If rows are kept whole, a longer row is a bad row.
    pub context: Option<usize>,
    /// Counts the rows that are longer than `context` instead of refusing them, for data that is only looked at.
    pub allows_overlong_rows: bool,
    /// The encoding of the text files that are not UTF-8, such as `gbk`. It does not apply to a file that has a
    /// byte-order mark, or that is valid UTF-8 from start to end.
    pub encoding: Option<String>,
    /// The most memory that reading may take, apart from 4 MiB of tokens. Data that needs more is refused, and
    /// [`Error::missing_bytes`] says how much more.
    pub spare_bytes: Option<usize>,
    /// Reads only this many rows.
    pub max_rows: Option<usize>,
    /// Which fields to use.
    pub fields: Fields,
    /// What the rows are for. By default pairs stay pairs, and marked answers keep their marks.
    pub objective: Option<Objective>,
    /// Counts bad rows, and those that are too large, and goes on instead of failing at the first.
    pub skip_bad_rows: bool,
    /// The folder for temporary files, such as the tokens of a large data set.
    pub folder: PathBuf,
    /// Keeps a hash of each row's prompt, for [`Dataset::stable_split`].
    pub(crate) hashes_prompts: bool,
}

impl Reading {
    /// Reads all rows in the shape that is detected, and cuts them to `seq_len` tokens.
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
            objective: None,
            skip_bad_rows: false,
            folder: std::env::temp_dir(),
            hashes_prompts: false,
        }
    }

    /// The length that rows are cut to, if they are cut.
    pub(crate) fn cut_length(&self) -> Option<usize> {
        if self.keeps_rows_whole { None } else { Some(self.seq_len) }
    }

    /// The length that rows must be within, if they are kept whole.
    pub(super) fn whole_row_limit(&self) -> Option<usize> {
        if self.keeps_rows_whole { self.context } else { None }
    }
}

impl Dataset {
    /// Reads JSONL, JSON, CSV, TSV, Parquet, `.xlsx` or `.ods`. A `.txt` or `.md` file is cut into consecutive windows.
    /// A text file may be gzipped.
    ///
    /// # Errors
    /// If the file cannot be read, has a bad row or no row at all, or needs more memory than is spare.
    pub fn read(path: &Path, tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        Self::read_all(&[path.into()], tokenizer, reading)
    }

    /// Reads several files as one. Their rows are numbered consecutively, and each file may have a shape of its own.
    ///
    /// # Errors
    /// As for [`read`](Self::read), and if some files have conversations and others plain text.
    pub fn read_all(paths: &[PathBuf], tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        if reading.seq_len < 2 {
            return Err(Error::Setting { option: "seq_len", value: reading.seq_len.to_string(), needed: "at least 2" });
        }
        let context = ReadContext::new(reading, Columns::Needed)?;
        let mut builder = DatasetBuilder::new(first_path(paths)?, tokenizer, reading, &context);
        for path in paths {
            if builder.rows_wanted() > 0 {
                builder.read_file(path)?;
            }
        }
        builder.finish()
    }
}

/// The first of `paths`. There is none if the user named a folder that has no training split.
pub(super) fn first_path(paths: &[PathBuf]) -> Result<&Path, Error> {
    paths.first().map(PathBuf::as_path).ok_or_else(|| Error::Setting {
        option: "data",
        value: "without a training split".into(),
        needed: "a file, or a folder with one. A folder's test and validation splits are never trained on",
    })
}

/// Gives `take` the rows of `paths` that have these numbers, each as a JSON object with all its fields.
///
/// `numbers` must be sorted. Rows are counted from 1 through all the files, and bad rows count too.
pub(crate) fn for_each_numbered_row(
    paths: &[PathBuf],
    reading: &Reading,
    numbers: &[u32],
    take: &mut dyn FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let context = ReadContext::new(reading, Columns::All)?;
    let mut remaining = numbers.iter().peekable();
    let mut number = 0;
    for path in paths {
        let flow = for_each_row(path, &context, |_, row| {
            number += 1;
            // The two sides of a pair may have become rows of their own.
            let is_chosen = std::iter::from_fn(|| remaining.next_if_eq(&&number)).count() > 0;
            if is_chosen && let Ok(row) = row {
                take(&row.to_json())?;
            }
            Ok(if remaining.peek().is_some() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        if flow.is_break() {
            break;
        }
    }
    Ok(())
}
