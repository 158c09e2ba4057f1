//! Training and evaluation data, as tokens.

mod jsonl;
mod lines;
mod mapping;
mod plain;
mod prompts;

use std::path::Path;

use tightfit_planner::Extent;
use tightfit_transformer::{Batch, NO_TARGET};

use crate::text::Marked;
use crate::{Error, Tokenizer};
pub use prompts::Prompt;

/// Token ids are far below this bit.
const TARGET_BIT: u32 = 1 << 31;

/// Rows of tokens, each marked as a target or not. Every row has a target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Dataset {
    tokens: Vec<u32>,
    row_ends: Vec<usize>,
    pub(crate) kind: Kind,
}

/// What the rows were made from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    #[default]
    Text,
    Chat,
    Labels,
}

/// What reading a file found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataReport {
    /// How the file's fields were understood, in words.
    pub mapping: String,
    /// Rows that were cut at the length limit, and still have a target.
    pub truncated_rows: usize,
    /// Rows left out because no target fell within the limit.
    pub dropped_rows: usize,
}

impl Dataset {
    /// Reads up to `max_rows` rows of at most `seq_len` tokens. A `.txt` or `.md` file is cut into consecutive windows;
    /// any other is JSONL.
    pub fn read(
        path: &Path,
        tokenizer: &Tokenizer,
        seq_len: usize,
        max_rows: Option<usize>,
    ) -> Result<(Self, DataReport), Error> {
        if seq_len < 2 {
            return Err(Error::Setting { option: "seq-len", value: seq_len.to_string(), needed: "at least 2" });
        }
        let mut builder = Builder {
            dataset: Self::default(),
            report: DataReport::default(),
            seq_len,
            max_rows: max_rows.unwrap_or(usize::MAX),
        };
        match extension(path).as_str() {
            "txt" | "md" => plain::read(path, tokenizer, &mut builder)?,
            _ => require_jsonl(path).and_then(|()| jsonl::read(path, tokenizer, &mut builder))?,
        }
        let Builder { mut dataset, report, .. } = builder;
        if dataset.rows() == 0 {
            let problem = match report.dropped_rows {
                0 => "it has no rows".into(),
                rows => format!("in all {rows} rows the answer starts beyond {seq_len} tokens. Raise --seq-len"),
            };
            return Err(Error::content(path, problem));
        }
        dataset.tokens.shrink_to_fit();
        dataset.row_ends.shrink_to_fit();
        Ok((dataset, report))
    }

    /// Adds a row of token ids, each with whether it is a target. The first never is, as nothing predicts it.
    /// A row with no target is left out, and `false` returned.
    pub fn push_row(&mut self, row: impl IntoIterator<Item = (u32, bool)>) -> bool {
        let start = self.tokens.len();
        let mark = |(at, (id, is_target)): (usize, Marked)| {
            id.min(TARGET_BIT - 1) | if is_target && at > 0 { TARGET_BIT } else { 0 }
        };
        self.tokens.extend(row.into_iter().enumerate().map(mark));
        let has_target = count_targets(&self.tokens[start..]) > 0;
        if has_target {
            self.row_ends.push(self.tokens.len())
        } else {
            self.tokens.truncate(start)
        }
        has_target
    }

    /// Whether the rows are conversations, and not plain text.
    pub fn is_chat(&self) -> bool {
        self.kind != Kind::Text
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.row_ends.len()
    }

    /// The number of tokens.
    pub fn tokens(&self) -> usize {
        self.tokens.len()
    }

    /// The number of targets.
    pub fn target_tokens(&self) -> usize {
        count_targets(&self.tokens)
    }

    /// A row's token ids, each with whether it is a target.
    ///
    /// # Panics
    /// If there is no such row.
    pub fn row(&self, index: usize) -> impl ExactSizeIterator<Item = (u32, bool)> + DoubleEndedIterator + Clone {
        let start = index.checked_sub(1).map_or(0, |before| self.row_ends[before]);
        self.tokens[start..self.row_ends[index]].iter().map(|token| (token & !TARGET_BIT, token & TARGET_BIT != 0))
    }

    /// Whole rows, spread evenly over the data, that come to about `tokens`. At least one.
    pub fn sample(&self, tokens: usize) -> Self {
        let count = (self.rows() as f64 * tokens as f64 / self.tokens() as f64).round() as usize;
        let (count, mut sample) = (count.max(1).min(self.rows()), Self::default());
        for pick in 0..count {
            sample.push_row(self.row(pick * self.rows() / count));
        }
        sample
    }

    /// Heap bytes.
    pub fn bytes(&self) -> usize {
        size_of::<u32>() * self.tokens.capacity() + size_of::<usize>() * self.row_ends.capacity()
    }

    /// The tokens of a row that go through the model: those before its last target.
    pub(crate) fn inputs(&self, index: usize) -> usize {
        self.row(index).rposition(|(_, is_target)| is_target).unwrap_or(0)
    }

    /// The size of the rows, in inputs.
    pub(crate) fn extent(&self) -> Extent {
        let (mut longest, mut total, mut prefix) = (0, 0, if self.rows() > 1 { usize::MAX } else { 0 });
        for row in 0..self.rows() {
            // The token before a target has a loss, and so is the row's own.
            let same = self.row(row).zip(self.row(0)).take_while(|(own, first)| own.0 == first.0).count();
            prefix = prefix.min(same).min(self.row(row).take_while(|(_, is_target)| !is_target).count() - 1);
            (longest, total) = (longest.max(self.inputs(row)), total + self.inputs(row));
        }
        Extent::new(longest, total, prefix)
    }

    /// Adds a row, but for its first `cached` tokens.
    pub(crate) fn add_to(&self, batch: &mut Batch, index: usize, cached: usize) {
        let labels = self.row(index).skip(1).map(|(id, is_target)| if is_target { id } else { NO_TARGET });
        batch.push_row_after(
            cached,
            self.row(index).map(|(id, _)| id).zip(labels).take(self.inputs(index)).skip(cached),
        );
    }
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn require_jsonl(path: &Path) -> Result<(), Error> {
    match extension(path).as_str() {
        other @ ("csv" | "tsv" | "parquet" | "xlsx" | "txt" | "md") => Err(Error::content(
            path,
            format!("{other} files are not read here. Convert it to JSONL: one JSON object a line"),
        )),
        _ => Ok(()),
    }
}

fn count_targets(tokens: &[u32]) -> usize {
    tokens.iter().filter(|&token| token & TARGET_BIT != 0).count()
}

struct Builder {
    dataset: Dataset,
    report: DataReport,
    seq_len: usize,
    max_rows: usize,
}

impl Builder {
    fn rows_wanted(&self) -> usize {
        self.max_rows - self.dataset.rows()
    }

    fn add(&mut self, row: &[Marked]) {
        match self.dataset.push_row(row.iter().copied().take(self.seq_len)) {
            true => self.report.truncated_rows += usize::from(row.len() > self.seq_len),
            false => self.report.dropped_rows += 1,
        }
    }
}
