//! From a file to a data set, with an account of what was found.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::mapping::{Example, Mapping};
use super::row::Row;
use super::{Dataset, Fields, Kind, files, plain};
use crate::text::Marked;
use crate::{Error, Place, Tokenizer};

/// Text that is read and then tokenized in parallel. Tokenizing takes about a hundred times as much memory.
const GROUP_BYTES: usize = 64 << 10;
/// Bytes of a text that are enough for each token that is kept of it. The rest is not tokenized.
const BYTES_PER_TOKEN: usize = 128;

/// How to read a data file. Start from [`Reading::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The most tokens in a row.
    pub seq_len: usize,
    /// Cuts no row, so that `seq_len` is only the length of a window of plain text.
    pub keeps_rows_whole: bool,
    /// The text's encoding, such as `gbk`. Unset, it is UTF-8 or what a byte-order mark says.
    pub encoding: Option<String>,
    /// The most memory that reading may take.
    pub spare_bytes: Option<usize>,
    /// Reads only this many rows.
    pub max_rows: Option<usize>,
    /// Which fields to use.
    pub fields: Fields,
    /// Counts bad rows and goes on, instead of failing at the first.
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
            encoding: None,
            spare_bytes: None,
            max_rows: None,
            fields: Fields::default(),
            skip_bad_rows: false,
            folder: std::env::temp_dir(),
        }
    }
}

/// What reading a file found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataReport {
    /// How the file's fields were understood, in words.
    pub mapping: String,
    /// Whether it is not Unicode, and was taken for Windows-1252.
    pub is_windows_1252: bool,
    /// Rows that were shortened to the length limit, and still have a target.
    pub truncated_rows: usize,
    /// Rows left out because no target fell within the limit.
    pub dropped_rows: usize,
    /// Bad rows that were skipped.
    pub skipped_rows: usize,
    /// What is wrong with the first of those.
    pub first_skipped: Option<(Place, String)>,
    /// Rows whose own text spells a special token, which the model takes for that token.
    pub special_token_rows: usize,
    /// The first of those, and its token.
    pub first_special_token: Option<(Place, String)>,
    /// How many rows had each length before they were shortened. Far too long a row counts with a part of its length.
    pub lengths: BTreeMap<usize, usize>,
}

pub(super) struct Builder<'a> {
    path: &'a Path,
    tokenizer: &'a Tokenizer,
    pub reading: &'a Reading,
    pub dataset: Dataset,
    pub report: DataReport,
    mapping: Option<Mapping>,
    /// The file's rows so far, good or bad.
    seen: usize,
    /// Rows that wait to be tokenized together, each with its number, and their text's bytes.
    waiting: (Vec<Waiting>, usize),
}

type Waiting = (usize, Place, Result<Example, String>);

/// A row's tokens, how many it had before they were shortened, and any special token in its text.
type Encoded = (Vec<Marked>, usize, Option<String>);

impl Dataset {
    /// Reads JSONL, JSON, CSV, TSV or Parquet. A `.txt` or `.md` file is cut into consecutive windows.
    pub fn read(path: &Path, tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        Self::read_all(&[path.into()], tokenizer, reading)
    }

    /// Reads several files as one. Their rows are numbered through.
    pub fn read_all(paths: &[PathBuf], tokenizer: &Tokenizer, reading: &Reading) -> Result<(Self, DataReport), Error> {
        let path = paths[0].as_path();
        if reading.seq_len < 2 {
            return Err(Error::Setting { option: "seq-len", value: reading.seq_len.to_string(), needed: "at least 2" });
        }
        reading.fields.template()?;
        let (dataset, report) = (Self::in_folder(&reading.folder), DataReport::default());
        let mut builder =
            Builder { path, tokenizer, reading, dataset, report, mapping: None, seen: 0, waiting: Default::default() };
        if files::is_plain_text(path) { plain::read(path, tokenizer, &mut builder) } else { builder.read_rows() }?;
        let Builder { mut dataset, report, .. } = builder;
        match (dataset.rows(), report.dropped_rows, report.first_skipped.clone()) {
            (1.., ..) => dataset.shrink(),
            (_, 0, Some((place, problem))) => {
                return Err(Error::Row {
                    path: path.into(),
                    place,
                    problem: format!("{problem}. No other row is good either"),
                });
            }
            (_, 0, None) => return Err(Error::content(path, "it has no rows")),
            (_, rows, _) => {
                return Err(Error::content(
                    path,
                    format!("in all {rows} rows the answer starts beyond {} tokens. Raise --seq-len", reading.seq_len),
                ));
            }
        }
        Ok((dataset, report))
    }
}

/// Gives `take` each row of a file for as long as it returns `true`. Returns whether the file was Windows-1252.
pub(super) fn for_each_row(
    paths: &[PathBuf],
    reading: &Reading,
    mut take: impl FnMut(Place, Result<Row, String>) -> Result<bool, Error>,
) -> Result<bool, Error> {
    let (path, fields) = (&paths[0], &reading.fields);
    // A line that names a prompt is the header, even if its answer is missing or in doubt.
    let is_header = |names: &Row| {
        [false, true].into_iter().any(|needs_answer| Mapping::detect(names, fields, needs_answer).is_ok())
    };
    let mut result = Ok(true);
    let is_legacy = files::read(path, &is_header, &mut |place, row| {
        result = take(place, row);
        if matches!(result, Ok(true)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    result.and(is_legacy)
}

impl Builder<'_> {
    pub fn rows_wanted(&self) -> usize {
        self.reading.max_rows.unwrap_or(usize::MAX) - self.dataset.rows()
    }

    fn read_rows(&mut self) -> Result<(), Error> {
        let (path, reading) = (self.path, self.reading);
        let is_legacy = for_each_row(&[path.into()], reading, |place, row| self.take(place, row));
        // A bad row comes before any fault in the file after it.
        self.encode_waiting()?;
        (self.report.is_windows_1252, self.report.mapping) =
            (is_legacy?, self.mapping.as_ref().map(Mapping::to_string).unwrap_or_default());
        Ok(())
    }

    /// Returns whether more rows are wanted.
    fn take(&mut self, place: Place, row: Result<Row, String>) -> Result<bool, Error> {
        let example = match (&mut self.mapping, row) {
            (_, Err(problem)) => Err(problem),
            (Some(mapping), Ok(row)) => mapping.example(&row),
            (none, Ok(row)) => match Mapping::detect(&row, &self.reading.fields, true) {
                Ok(mapping) => {
                    self.dataset.kind = mapping.kind();
                    none.insert(mapping).example(&row)
                }
                // Skipping is no advice for a shape that every row has.
                Err(problem) if !self.reading.skip_bad_rows => {
                    return Err(Error::Row { path: self.path.into(), place, problem });
                }
                Err(problem) => Err(problem),
            },
        };
        self.seen += 1;
        self.waiting.1 += size_of::<Example>()
            + example.as_ref().map_or_else(String::len, |example| texts(example).map(str::len).sum());
        self.waiting.0.push((self.seen, place, example));
        if self.waiting.1 >= GROUP_BYTES || self.waiting.0.len() >= self.rows_wanted() {
            self.encode_waiting()?;
        }
        Ok(self.rows_wanted() > 0)
    }

    fn encode_waiting(&mut self) -> Result<(), Error> {
        let (group, tokenizer) = (std::mem::take(&mut self.waiting).0, self.tokenizer);
        let (kind, seq_len) = (self.dataset.kind, self.reading.seq_len);
        let encode = |(number, place, example): (_, _, Result<_, _>)| {
            (number, place, example.and_then(|example| encode(tokenizer, example, kind, seq_len)))
        };
        for (number, place, encoded) in group.into_par_iter().map(encode).collect::<Vec<_>>() {
            let (tokens, len, special) = match encoded {
                Ok(encoded) => encoded,
                Err(problem) => {
                    self.skip(place, problem)?;
                    continue;
                }
            };
            *self.report.lengths.entry(len).or_default() += 1;
            self.note_special_token(place, special);
            match self.dataset.push_numbered(number, tokens)? {
                true => self.report.truncated_rows += usize::from(len > seq_len),
                false => self.report.dropped_rows += 1,
            }
        }
        Ok(())
    }

    pub fn note_special_token(&mut self, place: Place, token: Option<String>) {
        let Some(token) = token else { return };
        self.report.special_token_rows += 1;
        self.report.first_special_token.get_or_insert((place, token));
    }

    pub fn skip(&mut self, place: Place, problem: String) -> Result<(), Error> {
        if !self.reading.skip_bad_rows {
            return Err(Error::Row {
                path: self.path.into(),
                place,
                problem: format!("{problem}. --skip-bad-rows goes on without such rows"),
            });
        }
        self.report.skipped_rows += 1;
        self.report.first_skipped.get_or_insert((place, problem));
        Ok(())
    }
}

fn texts(example: &Example) -> impl Iterator<Item = &str> {
    let (messages, document) = match example {
        Example::Chat(conversation) => (&conversation.messages[..], None),
        Example::Document(text) => (&[][..], Some(text.as_str())),
    };
    messages.iter().map(|message| message.content.as_str()).chain(document)
}

fn encode(tokenizer: &Tokenizer, mut example: Example, kind: Kind, seq_len: usize) -> Result<Encoded, String> {
    let special = texts(&example).find_map(|text| tokenizer.special_token_in(text));
    let shorten = |text: &mut String| {
        text.truncate(text.ceil_char_boundary(seq_len.saturating_mul(BYTES_PER_TOKEN).max(GROUP_BYTES)))
    };
    let mut tokens = match &mut example {
        Example::Document(text) => {
            shorten(text);
            tokenizer.encode_document(text)?
        }
        Example::Chat(conversation) => {
            conversation.messages.iter_mut().for_each(|message| shorten(&mut message.content));
            tokenizer.encode_chat(conversation)?
        }
    };
    let len = tokens.len();
    if let (Example::Chat(conversation), Kind::Labels, true) = (&example, kind, len > seq_len) {
        // The end of the text goes, so that the label stays. If no text would be left, the row goes.
        let text = tokenizer.last_question(conversation)?;
        tokens.drain(if len - seq_len < text.len() { text.end - (len - seq_len)..text.end } else { 0..len });
    }
    tokens.truncate(seq_len);
    Ok((tokens, len, special))
}
