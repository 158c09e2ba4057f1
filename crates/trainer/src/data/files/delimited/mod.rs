//! CSV and TSV.

mod record;

use std::collections::VecDeque;
use std::io::{self, BufRead};

use tightfit_planner::{Message, message};

use super::header::{HeaderSearch, MOST_LINES_ABOVE};
use super::lines::{Line, Lines};
use super::{Request, Sink, invalid};
use crate::Place;
use crate::data::cell::Cell;
use crate::data::names::is_essential;
use crate::data::row::{Row, key_of};
use record::Record;

const DELIMITERS: [char; 4] = ['\t', ';', ',', '|'];
const NEVER_CLOSED: &str = "a quote is never closed. Close it, or double it and put its cell in quotes";
/// What a chat or a README puts around a table.
const CODE_FENCE: &str = "```";

/// Lines, with a way to give back those that were only looked at.
struct Source<'a, R> {
    lines: Lines<'a, R>,
    returned: VecDeque<Line>,
}

impl<R: BufRead> Source<'_, R> {
    fn next(&mut self) -> io::Result<Option<Line>> {
        self.returned.pop_front().map_or_else(|| self.lines.next(), |line| Ok(Some(line)))
    }

    fn give_back(&mut self, lines: Vec<Line>) {
        for line in lines.into_iter().rev() {
            self.returned.push_front(line);
        }
    }
}

struct Table<'a, R> {
    source: Source<'a, R>,
    request: &'a Request,
    header: Record,
    is_fenced: bool,
    /// Whether the file has shown that its quotes are not just text.
    uses_quotes: bool,
    /// The cells in the first row, if the second does not have fewer.
    usual_width: Option<usize>,
}

impl<'a, R: BufRead> Table<'a, R> {
    /// Finds the header and its delimiter. Failing that, the first line with text is taken for it, so that its names
    /// can be reported.
    fn open(text: R, likeliest: char, request: &'a Request) -> io::Result<Option<Self>> {
        let mut source = Source { lines: Lines::new(text, request), returned: VecDeque::new() };
        let mut search = HeaderSearch::new(&request.fields);
        let mut header = None;
        let mut below = Vec::new();
        let mut is_fenced = false;
        for _ in 0..=MOST_LINES_ABOVE {
            let Some(line) = source.next()? else { break };
            let text = match &line.text {
                Ok(text) => text,
                Err(problem) if header.is_none() => {
                    return Err(invalid(message!("line {}: {}", line.number.to_string(), problem.clone())));
                }
                Err(_) => "",
            };
            if header.is_none() && text.starts_with(CODE_FENCE) {
                is_fenced = true;
                continue;
            }
            let splits = DELIMITERS.into_iter().filter_map(|delimiter| Record::of_line(text, delimiter));
            let best = splits
                .max_by_key(|record| (record.cells.len(), record.delimiter == likeliest, record.delimiter == ','));
            match best {
                Some(record) if search.is_header(&record.cells) => {
                    header = Some(record);
                    below.clear();
                    break;
                }
                Some(record) if header.is_none() && !record.is_empty() => header = Some(record),
                _ if header.is_some() => below.push(line),
                _ => {}
            }
            if below.iter().map(Line::bytes).sum::<usize>() > request.allowance.most_row_bytes() / 2 {
                break;
            }
        }
        source.give_back(below);
        let Some(header) = header else { return Ok(None) };
        let uses_quotes = header.quoted_cells > 0;
        Ok(Some(Self { source, request, header, is_fenced, uses_quotes, usual_width: None }))
    }

    /// Whether `line` has the header's cells if its quotes are only text.
    fn is_full_row(&self, line: &str) -> bool {
        let mut cells = line.split(self.header.delimiter);
        let width = self.header.cells.len();
        width > 1 && cells.nth(width - 1).is_some() && cells.all(|cell| cell.trim().is_empty())
    }

    fn are_rows(&self, lines: &[Line]) -> bool {
        lines.iter().all(|line| line.text.as_ref().is_ok_and(|text| text.trim().is_empty() || self.is_full_row(text)))
    }

    /// Passes over the rest of a row that is too large to hold, from inside a quoted cell. Returns its bytes.
    fn pass_over_row(&mut self, place: Place, mut bytes: usize) -> io::Result<usize> {
        while self.request.allowance.wants_rest_of_row(bytes) {
            let line = self.source.next()?.ok_or_else(|| invalid(format!("{place}: {NEVER_CLOSED}")))?;
            bytes += line.bytes();
            if line.has_odd_quotes {
                break;
            }
        }
        Ok(bytes)
    }

    /// The row that starts with `first`. If its quotes are wrong, only that line is used up.
    fn record(&mut self, first: Line) -> io::Result<Result<Record, Message>> {
        let place = Place::Line(first.number);
        let delimiter = self.header.delimiter;
        let may_be_unquoted = delimiter == '\t' && !self.uses_quotes;
        let text = match first.text {
            Ok(text) => text,
            Err(problem) => {
                if first.is_oversized && first.has_odd_quotes && !may_be_unquoted {
                    self.pass_over_row(place, 0)?;
                }
                return Ok(Err(problem));
            }
        };

        let mut record = Record::new(delimiter);
        let mut ended = record.take(&text).map_err(Message::from);
        let mut taken = Vec::new();
        let mut bytes = text.len();
        while ended == Ok(false) {
            if bytes > self.request.allowance.most_row_bytes() {
                if !taken.is_empty() && self.are_rows(&taken) {
                    break;
                }
                let bytes = self.pass_over_row(place, bytes)?;
                return Ok(Err(self.request.allowance.oversized_row(place, bytes)?));
            }
            let Some(line) = self.source.next()? else { break };
            if line.is_oversized {
                if !line.has_odd_quotes {
                    self.pass_over_row(place, 0)?;
                }
                return Ok(line.text.map(|_| record));
            }
            bytes += line.bytes();
            ended = line.text.as_ref().map_err(Message::clone).and_then(|text| Ok(record.take(text)?));
            taken.push(line);
        }

        let result = match ended {
            Ok(true) if may_be_unquoted && self.quotes_may_be_text(&record, &text, &taken) => {
                if self.are_rows(&taken) && !record.has_doubled_quotes {
                    Ok(Record::unquoted(&text, delimiter))
                } else {
                    Err(format!(
                        "its quote may be text, or open a cell that ends in line {}. Save the file as CSV, or with \
                         every cell in quotes",
                        first.number + taken.len()
                    )
                    .into())
                }
            }
            Ok(true) => {
                self.uses_quotes |= !taken.is_empty();
                return Ok(Ok(record));
            }
            // Many programs write TSV with no quoting at all.
            _ if delimiter == '\t' => Ok(Record::unquoted(&text, delimiter)),
            Ok(false) => Err(NEVER_CLOSED.into()),
            Err(problem) => Err(problem),
        };
        self.source.give_back(taken);
        Ok(result)
    }

    /// In unquoted TSV, a cell that starts with `"` and a later one that ends in `5"` look like one quoted cell. They
    /// differ from one in that their lines are whole rows by themselves.
    fn quotes_may_be_text(&self, record: &Record, first: &str, others: &[Line]) -> bool {
        if record.quoted_cells != 1 || !self.is_full_row(first) {
            return false;
        }
        match others.last().map(|line| line.text.as_deref().unwrap_or_default()) {
            // A line that starts with a tab is likelier to be code.
            Some(last) => self.is_full_row(last) && !last.starts_with('\t'),
            None => record.cells.len() < self.header.cells.len(),
        }
    }

    /// Notes how many cells rows usually have, which may be more than the header has.
    fn note_usual_width(&mut self, first: &Record) -> io::Result<()> {
        let mut width = first.cells.len();
        if width > self.header.cells.len()
            && let Some(line) = self.source.next()?
        {
            let second = line.text.as_ref().ok().and_then(|text| Record::of_line(text, first.delimiter));
            if let Some(second) = second.filter(|second| !second.is_empty()) {
                width = width.min(second.cells.len());
            }
            self.source.give_back(vec![line]);
        }
        self.usual_width = Some(width);
        Ok(())
    }

    /// Whether the empty cells that a row has beyond the header's are only a trailing delimiter. If its last column
    /// was empty, they come from a cell that was split instead.
    fn has_harmless_tail(&self, record: &Record) -> bool {
        let is_last_needed = self.header.cells.last().is_some_and(|name| is_essential(&key_of(name)));
        let splits_a_sentence = record.is_spaced && !self.header.is_spaced;
        !splits_a_sentence && (is_last_needed || self.usual_width == Some(record.cells.len()))
    }

    fn named(&self, record: Record) -> Result<Row, String> {
        let names = &self.header.cells;
        // An index column has no name, but text beyond the last name means that a cell was split.
        let named_width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let has_text_beyond = record.cells.iter().skip(named_width).any(|cell| !cell.is_empty());
        if has_text_beyond || record.cells.len() > names.len() && !self.has_harmless_tail(&record) {
            return Err(format!(
                "it has {} cells, and the header {named_width}. Put quotes around a cell that holds the delimiter",
                record.cells.len()
            ));
        }
        let cells = record.cells.into_iter().map(Cell::from_text).chain(std::iter::repeat(Cell::Null));
        Row::from_fields(names.iter().cloned().zip(cells).filter(|(name, _)| !name.is_empty()))
    }

    /// Whether it is empty, the header again as in files that were joined, or the end of a code fence.
    fn is_no_row(&self, record: &Record) -> bool {
        record.is_empty() || record.cells == self.header.cells || self.is_fenced && record.cells == [CODE_FENCE]
    }
}

/// A header of one name is taken to have the `likeliest` delimiter.
pub(super) fn read(text: impl BufRead, likeliest: char, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    let Some(mut table) = Table::open(text, likeliest, request)? else { return Ok(()) };
    while let Some(line) = table.source.next()? {
        let place = Place::Line(line.number);
        let record = table.record(line)?;
        match &record {
            Ok(record) if table.is_no_row(record) => continue,
            Ok(record) if table.usual_width.is_none() => table.note_usual_width(record)?,
            _ => {}
        }
        if sink(place, record.and_then(|record| Ok(table.named(record)?))).is_break() {
            break;
        }
    }
    Ok(())
}
