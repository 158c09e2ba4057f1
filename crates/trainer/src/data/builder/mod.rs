//! Builds a data set and its report from files.
//!
//! This module keeps the account of what was added, cut and skipped. [`rows`] feeds it from a file of rows, and
//! [`plain_text`] from a text file.

mod labels;
mod plain_text;
mod rows;

use std::path::Path;

use indexmap::IndexSet;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Objective, Setting};

use super::files::{ReadContext, is_plain_text, read_error};
use super::tokenizing::TokenizedRow;
use super::{BadRow, DataReport, Dataset, Ranking, Reading, RowKind};
use crate::text::MarkedToken;
use crate::units::counted;
use crate::{Error, Place, Tokenizer};
use labels::LabelSpellings;

pub struct DatasetBuilder<'a> {
    /// The file that is being read.
    path: &'a Path,
    tokenizer: &'a Tokenizer,
    reading: &'a Reading,
    context: &'a ReadContext,
    dataset: Dataset,
    report: DataReport,
    /// What the rows of the files so far are.
    kind: Option<RowKind>,
    /// Each way in which a file was read, in words.
    descriptions: IndexSet<String>,
    warnings: IndexSet<Message>,
    labels: LabelSpellings,
    /// How many rows have been read, good or bad. It is also the number of the latest.
    rows_read: usize,
    first_overlong_row: Option<BadRow>,
    /// The pairs that were left out, as their sides are the same.
    equal_pairs: usize,
    /// The answers that supervised training left out, as they are marked as bad.
    undesirable_rows: usize,
}

impl<'a> DatasetBuilder<'a> {
    /// `first_path` is named in the error if no file gets read.
    pub fn new(first_path: &'a Path, tokenizer: &'a Tokenizer, reading: &'a Reading, context: &'a ReadContext) -> Self {
        Self {
            path: first_path,
            tokenizer,
            reading,
            context,
            dataset: Dataset::in_folder(&reading.folder),
            report: DataReport::default(),
            kind: None,
            descriptions: IndexSet::new(),
            warnings: IndexSet::new(),
            labels: LabelSpellings::default(),
            rows_read: 0,
            first_overlong_row: None,
            equal_pairs: 0,
            undesirable_rows: 0,
        }
    }

    /// How many more rows the data set may take.
    pub fn rows_wanted(&self) -> usize {
        self.reading.max_rows.unwrap_or(usize::MAX).saturating_sub(self.dataset.rows())
    }

    pub fn read_file(&mut self, path: &'a Path) -> Result<(), Error> {
        self.path = path;
        if is_plain_text(path) { plain_text::read(self) } else { rows::read(self) }
    }

    /// Fails if there is no row, or if rows that had to stay whole are longer than the model's context.
    pub fn finish(mut self) -> Result<(Dataset, DataReport), Error> {
        self.refuse_overlong_rows()?;
        if self.dataset.rows() == 0 && self.report.measured_lengths.is_empty() {
            return Err(self.why_empty());
        }
        self.dataset.kind = self.kind.unwrap_or(RowKind::Text);
        self.dataset.shrink_to_fit();

        self.report.mapping = Vec::from_iter(self.descriptions).join("; and in other files ");
        self.report.warnings = self.context.encoding.take_warnings();
        self.report.warnings.extend(self.warnings);
        self.report.warnings.extend(self.labels.into_warning().map(Message::from));
        if self.equal_pairs > 0 {
            let pairs = counted(self.equal_pairs, "pair");
            self.report
                .warnings
                .push(message!("leaving out {pairs} whose sides are the same, as written or once they are cut"));
        }
        if self.undesirable_rows > 0 {
            self.report
                .warnings
                .push(message!("leaving out {} marked as bad", counted(self.undesirable_rows, "answer")));
        }
        let is_marked = self.dataset.is_ranked() && !self.dataset.has_pairs();
        if is_marked
            && (1..self.dataset.rows()).all(|row| self.dataset.is_desirable(row) == self.dataset.is_desirable(0))
        {
            self.report.warnings.push("every answer has the same mark, so none can be ranked above another".into());
        }
        Ok((self.dataset, self.report))
    }

    /// Overlong rows are refused only at the end, so that the error can say how many there are.
    fn refuse_overlong_rows(&mut self) -> Result<(), Error> {
        if self.reading.allows_overlong_rows {
            return Ok(());
        }
        let Some(limit) = self.reading.whole_row_limit() else { return Ok(()) };
        let Some(first) = self.first_overlong_row.take() else { return Ok(()) };
        let overlong = self.report.overlong_rows;
        let all = self.rows_read;
        let rows = if all == 1 { "row" } else { "rows" };
        let seq_len = Setting::with_value("seq_len", limit);
        Err(first.into_error(message!("{} fits, and would cut {overlong} of {all} {rows}", seq_len)))
    }

    fn why_empty(self) -> Error {
        let rows = match (self.report.dropped_rows, self.report.first_skipped) {
            (0, Some(first)) => return first.into_error("No other row is good either"),
            (0, None) if self.equal_pairs > 0 => {
                return Error::content(
                    self.path,
                    "the two sides of every pair are the same, as written or once they are cut",
                );
            }
            (0, None) if self.undesirable_rows > 0 => {
                return Error::content(self.path, "every answer is marked as bad");
            }
            (0, None) => return Error::content(self.path, "it has no rows"),
            (1, _) => "its one row".into(),
            (rows, _) => format!("all {rows} rows"),
        };
        let seq_len = self.reading.seq_len;
        let problem =
            message!("in {rows} the answer starts beyond {seq_len} tokens. Raise {}", Setting::named("seq_len"));
        Error::in_file(self.path, problem)
    }

    /// Records what the current file's rows are. Plain text cannot be mixed with conversations.
    fn record_kind(&mut self, kind: RowKind) -> Result<(), Error> {
        let earlier = *self.kind.get_or_insert(kind);
        if earlier == kind {
            return Ok(());
        }
        if earlier == RowKind::Text || kind == RowKind::Text {
            let in_words = |kind| if kind == RowKind::Text { "plain text" } else { "prompts and answers" };
            let own = in_words(kind);
            let others = in_words(earlier);
            let problem = format!("it has {own}, but the files before it have {others}. Use one kind at a time");
            return Err(Error::content(self.path, problem));
        }
        // Labels that are mixed with other answers are no longer labels.
        self.kind = Some(RowKind::Chat);
        Ok(())
    }

    /// Adds a row to the data set, or records why it is left out.
    fn add_row(&mut self, number: usize, place: Place, row: TokenizedRow, prompt_hash: u64) -> Result<(), Error> {
        let TokenizedRow { tokens, full_len, ranking } = row;
        if let Some(limit) = self.reading.whole_row_limit()
            && full_len > limit
        {
            let still_counts = self.record_overlong_row(place, &full_len.to_string(), limit)?;
            if !still_counts {
                return Ok(());
            }
        }

        let was_cut = self.reading.cut_length().is_some_and(|length| full_len > length);
        let has_target = match ranking {
            Ranking::Above(rejected) if rejected == tokens && tokens.iter().any(|&(_, is_target)| is_target) => {
                self.equal_pairs += 1;
                return Ok(());
            }
            // Each side of a pair is an answer of its own.
            Ranking::Above(rejected) if self.reading.objective == Some(Objective::Kto) => {
                let has_chosen = self.push(number, tokens, Ranking::Marked(true), prompt_hash)?;
                let has_rejected = self.push(number, rejected, Ranking::Marked(false), prompt_hash)?;
                has_chosen || has_rejected
            }
            ranking => self.push(number, tokens, ranking, prompt_hash)?,
        };
        match (has_target, was_cut) {
            (true, false) => {}
            (true, true) => self.report.truncated_rows += 1,
            (false, true) => self.report.dropped_rows += 1,
            (false, false) => return self.skip_bad_row(place, "it has no token to learn from".into()),
        }
        self.report.count_length(full_len);
        Ok(())
    }

    /// Returns whether the row has a target, without which the data set leaves it out.
    fn push(
        &mut self,
        number: usize,
        tokens: Vec<MarkedToken>,
        ranking: Ranking,
        prompt_hash: u64,
    ) -> Result<bool, Error> {
        let rank_bytes = if matches!(ranking, Ranking::None) { 0 } else { Dataset::RANK_BYTES };
        let hash_bytes = if self.reading.hashes_prompts { size_of_val(&prompt_hash) } else { 0 };
        let room = self.context.memory.keep(Dataset::INDEX_BYTES_PER_ROW + rank_bytes + hash_bytes);
        room.map_err(|shortage| read_error(self.path, shortage.into()))?;
        let has_target = self.dataset.push_ranked(number, tokens, ranking)?;
        if has_target && self.reading.hashes_prompts {
            self.dataset.prompt_hashes.push(prompt_hash);
        }
        Ok(has_target)
    }

    /// Records a row that is longer than the model's context of `limit` tokens. `tokens` is its length in words.
    /// Returns whether the row still counts, as it does unless it is skipped.
    fn record_overlong_row(&mut self, place: Place, tokens: &str, limit: usize) -> Result<bool, Error> {
        let problem = message!("it has {tokens} tokens, but the model's context is {limit}");
        if self.reading.skip_bad_rows {
            self.skip_bad_row(place, problem)?;
            return Ok(false);
        }
        self.report.overlong_rows += 1;
        self.first_overlong_row.get_or_insert(BadRow { path: self.path.into(), place, problem });
        Ok(true)
    }

    /// Counts a bad row if such rows are skipped, and otherwise returns it as the error.
    fn skip_bad_row(&mut self, place: Place, problem: Message) -> Result<(), Error> {
        let row = BadRow { path: self.path.into(), place, problem };
        if !self.reading.skip_bad_rows {
            return Err(row.into_error(message!("{} goes on without such rows", Setting::named("skip_bad_rows"))));
        }
        self.report.skipped_rows += 1;
        self.report.first_skipped.get_or_insert(row);
        Ok(())
    }
}
