//! Makes a data set of the rows that files give, and keeps the account of them.

use std::path::Path;

use rayon::prelude::*;
use tightfit_planner::{Message, Setting, message};

use super::allowance::Shortage;
use super::files::{self, Request, failure};
use super::labels::LabelSpellings;
use super::mapping::{Example, Mapping};
use super::reading::{BadRow, for_each_row_of};
use super::row::Row;
use super::tokens::{self, Size};
use super::{DataReport, Dataset, Entry, Kind, Reading, plain};
use crate::text::Marked;
use crate::{Error, Place, Tokenizer};

/// Text that is read and then tokenized in parallel.
const GROUP_BYTES: usize = 64 << 10;
/// A row with more text is measured in pieces before it is tokenized, however much memory there is.
const LARGE_BYTES: usize = 1 << 20;

/// A row that waits to be tokenized along with others.
struct Waiting {
    number: usize,
    place: Place,
    example: Result<Example, Message>,
}

pub(super) struct Builder<'a> {
    /// The file that is being read.
    path: &'a Path,
    tokenizer: &'a Tokenizer,
    reading: &'a Reading,
    request: &'a Request,
    dataset: Dataset,
    report: DataReport,
    /// The present file's.
    mapping: Option<Mapping>,
    /// What the rows of the files so far are.
    kind: Option<Kind>,
    /// Each way in which a file was read, in words.
    shapes: Vec<String>,
    labels: LabelSpellings,
    /// The rows so far, good or bad.
    seen: usize,
    waiting: Vec<Waiting>,
    waiting_bytes: usize,
    first_overlong: Option<BadRow>,
}

impl<'a> Builder<'a> {
    pub fn new(path: &'a Path, tokenizer: &'a Tokenizer, reading: &'a Reading, request: &'a Request) -> Self {
        Self {
            path,
            tokenizer,
            reading,
            request,
            dataset: Dataset::in_folder(&reading.folder),
            report: DataReport::default(),
            mapping: None,
            kind: None,
            shapes: Vec::new(),
            labels: LabelSpellings::default(),
            seen: 0,
            waiting: Vec::new(),
            waiting_bytes: 0,
            first_overlong: None,
        }
    }

    pub fn rows_wanted(&self) -> usize {
        self.reading.max_rows.unwrap_or(usize::MAX) - self.dataset.rows()
    }

    pub fn read(&mut self, path: &'a Path) -> Result<(), Error> {
        self.path = path;
        if files::is_plain_text(path) {
            self.note_kind(Kind::Text)?;
            add_once(&mut self.shapes, "plain text, every token trained".into());
            return plain::read(path, self.tokenizer, self.request, self.reading.seq_len, self);
        }
        let read = for_each_row_of(path, self.request, |place, row| self.take(place, row));
        // A bad row comes before any fault in the file after it.
        self.encode_waiting()?;
        read?;
        if let Some(mapping) = self.mapping.take() {
            add_once(&mut self.shapes, mapping.to_string());
            for warning in mapping.unheeded.warnings() {
                add_once(&mut self.report.warnings, warning.into());
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Dataset, DataReport), Error> {
        if let (Some(first), Some(context)) = (self.first_overlong.take(), self.context())
            && !self.reading.allows_overlong_rows
        {
            let cut = self.report.overlong_rows;
            let all = self.seen;
            let rows = if all == 1 { "row" } else { "rows" };
            return Err(first.into_error(message!(
                "{} fits, and would cut {cut} of {all} {rows}",
                Setting::with_value("seq_len", context)
            )));
        }
        if self.dataset.rows() == 0 && self.report.measured_lengths.is_empty() {
            return Err(self.why_empty());
        }
        self.dataset.kind = self.kind.unwrap_or(Kind::Text);
        self.dataset.shrink();
        self.report.mapping = self.shapes.join("; and in other files ");
        self.report.warnings.extend(self.labels.warning().map(Message::from));
        Ok((self.dataset, self.report))
    }

    fn why_empty(self) -> Error {
        let seq_len = self.reading.seq_len;
        let rows = match (self.report.dropped_rows, self.report.first_skipped) {
            (0, Some(first)) => return first.into_error("No other row is good either"),
            (0, None) => return Error::content(self.path, "it has no rows"),
            (1, _) => "its one row".into(),
            (rows, _) => format!("all {rows} rows"),
        };
        Error::in_file(
            self.path,
            message!("in {rows} the answer starts beyond {seq_len} tokens. Raise {}", Setting::named("seq_len")),
        )
    }

    /// The length that rows are cut to.
    fn cut(&self) -> Option<usize> {
        (!self.reading.keeps_rows_whole).then_some(self.reading.seq_len)
    }

    /// The length that whole rows must be within.
    fn context(&self) -> Option<usize> {
        if self.reading.keeps_rows_whole { self.reading.context } else { None }
    }

    fn note_kind(&mut self, kind: Kind) -> Result<(), Error> {
        let earlier = *self.kind.get_or_insert(kind);
        if (earlier == Kind::Text) != (kind == Kind::Text) {
            let [own, others] =
                [kind, earlier].map(|kind| if kind == Kind::Text { "plain text" } else { "prompts and answers" });
            let problem = format!("it has {own}, but the files before it have {others}. Use one kind at a time");
            return Err(Error::content(self.path, problem));
        }
        if earlier != kind {
            self.kind = Some(Kind::Chat);
        }
        Ok(())
    }

    /// Why a row that there is no memory for is skipped. An error, if such rows are not.
    fn without_room(&self, place: Place, shortage: Shortage) -> Result<Message, Error> {
        self.request.allowance.row_without_room(place, shortage).map_err(failure(self.path))
    }

    /// The outer error ends the reading, and the inner one is the row's own.
    fn example(&mut self, place: Place, row: &Row) -> Result<Result<Example, Message>, Error> {
        let mut mapping = match self.mapping.take() {
            Some(mapping) => mapping,
            None => match Mapping::detect(row, &self.reading.fields, true) {
                Ok(mapping) => self.note_kind(mapping.kind()).map(|()| mapping)?,
                Err(problem) if self.reading.skip_bad_rows => return Ok(Err(problem)),
                // Skipping is no advice for a shape that every row has.
                Err(problem) => return Err(Error::row(self.path, place, problem)),
            },
        };
        let allowance = &self.request.allowance;
        let example = match allowance.require(mapping.parsing_bytes(row), "parsing it", &allowance.row_remedy) {
            Ok(()) => Ok(mapping.example(row)),
            Err(shortage) => self.without_room(place, shortage).map(Err),
        };
        if let Ok(Ok(Example::Chat(conversation))) = &example
            && mapping.kind() == Kind::Labels
            && let Some(label) = conversation.messages.last()
        {
            self.labels.note(&label.content, place);
        }
        self.mapping = Some(mapping);
        example
    }

    /// Returns whether more rows are wanted.
    fn take(&mut self, place: Place, row: Result<Row, Message>) -> Result<bool, Error> {
        self.seen += 1;
        let mut example = match row {
            Ok(row) => self.example(place, &row)?,
            Err(problem) => Err(problem),
        };
        if let (Ok(example), Some(seq_len)) = (&mut example, self.cut()) {
            tokens::shorten_texts(example, seq_len);
        }
        let bytes = example.as_ref().map_or_else(|problem| problem.to_string().len(), tokens::text_bytes);
        let left = self.request.allowance.left();
        let is_large = |bytes| bytes > LARGE_BYTES || Size::at_most(bytes).tokenizing_bytes() > left;
        if is_large(self.waiting_bytes + bytes) {
            self.encode_waiting()?;
        }
        let example = match example {
            Ok(example) if is_large(bytes) => self.large_example(place, example)?,
            other => Some(other),
        };
        if let Some(example) = example {
            let ends_reading = example.is_err() && !self.reading.skip_bad_rows;
            self.waiting.push(Waiting { number: self.seen, place, example });
            self.waiting_bytes += size_of::<Waiting>() + bytes;
            let is_full = self.waiting_bytes >= GROUP_BYTES || self.waiting.len() >= self.rows_wanted();
            if is_full || ends_reading || is_large(bytes) {
                self.encode_waiting()?;
            }
        }
        Ok(self.rows_wanted() > 0)
    }

    /// Measures an example before the memory for tokenizing it is taken. Returns what is to be tokenized, if anything.
    fn large_example(&mut self, place: Place, mut example: Example) -> Result<Option<Result<Example, Message>>, Error> {
        let context = self.context().unwrap_or(usize::MAX);
        // A row that will be refused need not be measured to its end.
        let is_hopeless = tokens::text_bytes(&example) > LARGE_BYTES && !self.reading.allows_overlong_rows;
        let enough = if is_hopeless { context.saturating_mul(2) } else { usize::MAX };
        let shortened = self.cut().map_or(Ok(()), |seq_len| tokens::shorten(self.tokenizer, &mut example, seq_len));
        let size = match shortened.and_then(|()| tokens::measure(self.tokenizer, &example, enough)) {
            Ok(size) => size,
            Err(problem) => return Ok(Some(Err(problem))),
        };
        let remedy = message!(
            "Cut such rows with a smaller {}, or leave them out with {}",
            Setting::named("seq_len"),
            Setting::named("skip_bad_rows")
        );
        let room = self.request.allowance.require(size.tokenizing_bytes(), "tokenizing it", &remedy);
        if size.tokens > context && (room.is_err() || size.bytes > LARGE_BYTES) {
            let bound = if size.tokens > enough { "more than" } else { "about" };
            if self.note_overlong(place, &format!("{bound} {}", size.tokens), context)? {
                *self.report.lengths.entry(size.tokens).or_default() += 1;
                self.report.measured_lengths.push(size.tokens);
            }
            return Ok(None);
        }
        Ok(Some(match room {
            Ok(()) => Ok(example),
            Err(shortage) => Err(self.without_room(place, shortage)?),
        }))
    }

    /// Returns whether the row still counts, as it does unless it is skipped.
    fn note_overlong(&mut self, place: Place, tokens: &str, context: usize) -> Result<bool, Error> {
        let problem = message!("it has {tokens} tokens, but the model's context is {context}");
        if self.reading.skip_bad_rows {
            return self.skip(place, problem).map(|()| false);
        }
        self.report.overlong_rows += 1;
        self.first_overlong.get_or_insert(BadRow { path: self.path.into(), place, problem });
        Ok(true)
    }

    fn encode_waiting(&mut self) -> Result<(), Error> {
        let (tokenizer, cut) = (self.tokenizer, self.cut());
        let has_labels = self.mapping.as_ref().is_some_and(|mapping| mapping.kind() == Kind::Labels);
        let encode = |Waiting { number, place, example }| {
            (number, place, example.and_then(|example| tokens::encode(tokenizer, &example, cut, has_labels)))
        };
        let group: Vec<_> = std::mem::take(&mut self.waiting).into_par_iter().map(encode).collect();
        self.waiting_bytes = 0;
        for (number, place, encoded) in group {
            match encoded {
                Ok((tokens, len)) => self.add_row(number, place, tokens, len)?,
                Err(problem) => self.skip(place, problem)?,
            }
        }
        Ok(())
    }

    /// `len` is the row's length before it was cut.
    fn add_row(&mut self, number: usize, place: Place, tokens: Vec<Marked>, len: usize) -> Result<(), Error> {
        if let Some(context) = self.context().filter(|&context| len > context)
            && !self.note_overlong(place, &len.to_string(), context)?
        {
            return Ok(());
        }
        let is_cut = tokens.len() < len;
        match self.push(number, tokens)? {
            true => self.report.truncated_rows += usize::from(is_cut),
            false if is_cut => self.report.dropped_rows += 1,
            false => return self.skip(place, "it has no token to learn from".into()),
        }
        *self.report.lengths.entry(len).or_default() += 1;
        Ok(())
    }

    /// Adds a window of plain text.
    pub fn add_window(&mut self, tokens: Vec<Marked>) -> Result<(), Error> {
        self.seen += 1;
        *self.report.lengths.entry(tokens.len()).or_default() += 1;
        self.push(self.seen, tokens).map(drop)
    }

    fn push(&mut self, number: usize, tokens: Vec<Marked>) -> Result<bool, Error> {
        self.request.allowance.keep(size_of::<Entry>()).map_err(|shortage| failure(self.path)(shortage.into()))?;
        self.dataset.push_numbered(number, tokens)
    }

    pub fn skip(&mut self, place: Place, problem: Message) -> Result<(), Error> {
        let row = BadRow { path: self.path.into(), place, problem };
        if !self.reading.skip_bad_rows {
            return Err(row.into_error(message!("{} goes on without such rows", Setting::named("skip_bad_rows"))));
        }
        self.report.skipped_rows += 1;
        self.report.first_skipped.get_or_insert(row);
        Ok(())
    }
}

fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}
