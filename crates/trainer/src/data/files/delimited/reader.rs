//! Finds a table's header, and the lines that make each of its rows. A quoted cell may take several lines.

use std::collections::VecDeque;
use std::io::{self, BufRead};

use tightfit_planner::Message;
use tightfit_planner::internal::message;

use super::record::Record;
use crate::Place;
use crate::data::files::header::{HeaderSearch, MOST_LINES_ABOVE};
use crate::data::files::lines::{Line, Lines};
use crate::data::files::{ReadContext, invalid_content};

const DELIMITERS: [char; 4] = ['\t', ';', ',', '|'];
const NEVER_CLOSED: &str = "a quote is never closed. Close it, or double it and put its cell in quotes";
/// What a chat or a README puts around a table.
const CODE_FENCE: &str = "```";

pub struct RecordReader<'a, R> {
    lines: Lines<'a, R>,
    /// Lines that were only looked at, and are to be read again.
    unread: VecDeque<Line>,
    context: &'a ReadContext,
    header: Record,
    /// Whether the table stands between code fences.
    is_fenced: bool,
    /// Whether the file has shown that its quotes mark cells, and are not just text.
    uses_quotes: bool,
}

/// Splits `line` at the delimiter that gives the most cells. A tie goes to `preferred`, and then to the comma.
fn best_split(line: &str, preferred: char) -> Option<Record> {
    let records = DELIMITERS.into_iter().filter_map(|delimiter| Record::of_line(line, delimiter));
    records.max_by_key(|record| (record.cells.len(), record.delimiter == preferred, record.delimiter == ','))
}

impl<'a, R: BufRead> RecordReader<'a, R> {
    /// Finds the header and its delimiter. If no line is a known header, the first one with text is taken for it, so
    /// that its names can be reported. It is `None` if there is no such line.
    pub fn open(text: R, default_delimiter: char, context: &'a ReadContext) -> io::Result<Option<Self>> {
        let mut lines = Lines::new(text, context);
        let mut search = HeaderSearch::new(&context.fields);
        let mut header = None;
        // The lines after the header so far, which are rows unless a better header follows.
        let mut unread = VecDeque::new();
        let mut is_fenced = false;
        for _ in 0..=MOST_LINES_ABOVE {
            let Some(line) = lines.next_line()? else { break };
            let text = match &line.text {
                Ok(text) => text,
                Err(problem) if header.is_none() => {
                    return Err(invalid_content(message!("line {}: {}", line.number.to_string(), problem.clone())));
                }
                Err(_) => "",
            };
            if header.is_none() && text.starts_with(CODE_FENCE) {
                is_fenced = true;
                continue;
            }
            match best_split(text, default_delimiter) {
                Some(record) if search.is_header(&record.cells) => {
                    header = Some(record);
                    unread.clear();
                    break;
                }
                Some(record) if header.is_none() && !record.is_empty() => header = Some(record),
                _ if header.is_some() => unread.push_back(line),
                _ => {}
            }
            let held_bytes: usize = unread.iter().map(Line::bytes).sum();
            if held_bytes > context.memory.most_row_bytes() / 2 {
                break;
            }
        }
        let Some(header) = header else { return Ok(None) };
        let uses_quotes = header.quoted_cells > 0;
        Ok(Some(Self { lines, unread, context, header, is_fenced, uses_quotes }))
    }

    pub fn header(&self) -> &Record {
        &self.header
    }

    pub fn next_line(&mut self) -> io::Result<Option<Line>> {
        match self.unread.pop_front() {
            Some(line) => Ok(Some(line)),
            None => self.lines.next_line(),
        }
    }

    /// The next line's record, if it is a whole one. The line stays unread.
    pub fn peek_record(&mut self) -> io::Result<Option<Record>> {
        let Some(line) = self.next_line()? else { return Ok(None) };
        let record = line.text.as_ref().ok().and_then(|text| Record::of_line(text, self.header.delimiter));
        self.unread.push_front(line);
        Ok(record)
    }

    /// Whether a record is no row: an empty line, the header again as in files that were joined, or a closing fence.
    pub fn is_filler(&self, record: &Record) -> bool {
        let is_fence = self.is_fenced && record.cells == [CODE_FENCE];
        record.is_empty() || record.cells == self.header.cells || is_fence
    }

    /// Reads the row that starts with the line `first`. The inner error is a fault of that row alone. If its quotes are
    /// wrong, only the first line is used up, so that the lines after it still give their rows.
    pub fn read_record(&mut self, first: Line) -> io::Result<Result<Record, Message>> {
        let memory = &self.context.memory;
        let place = Place::Line(first.number);
        let delimiter = self.header.delimiter;
        // Many programs write TSV with no quoting at all.
        let may_be_unquoted = delimiter == '\t' && !self.uses_quotes;
        let first_text = match first.text {
            Ok(text) => text,
            Err(problem) => {
                if first.is_oversized && first.has_odd_quotes && !may_be_unquoted {
                    self.skip_rest_of_row(place, 0)?;
                }
                return Ok(Err(problem));
            }
        };

        // Add lines for as long as a quoted cell is open.
        let mut record = Record::new(delimiter);
        let mut is_complete = record.add_line(&first_text).map_err(Message::from);
        let mut later_lines = Vec::new();
        let mut bytes = first_text.len();
        while is_complete == Ok(false) {
            if bytes > memory.most_row_bytes() {
                // If the later lines are rows by themselves, the quote was a stray one and there is no large row.
                if !later_lines.is_empty() && self.are_full_rows(&later_lines) {
                    break;
                }
                let bytes = self.skip_rest_of_row(place, bytes)?;
                return Ok(Err(memory.skip_oversized_row(place, bytes)?));
            }
            let Some(line) = self.next_line()? else { break };
            if line.is_oversized
                && let Err(problem) = &line.text
            {
                if !line.has_odd_quotes {
                    self.skip_rest_of_row(place, 0)?;
                }
                return Ok(Err(problem.clone()));
            }
            bytes += line.bytes();
            is_complete = match &line.text {
                Ok(text) => record.add_line(text).map_err(Message::from),
                Err(problem) => Err(problem.clone()),
            };
            later_lines.push(line);
        }

        let first_line_alone = match is_complete {
            Ok(true) if may_be_unquoted && self.quotes_may_be_text(&record, &first_text, &later_lines) => {
                if self.are_full_rows(&later_lines) && !record.has_doubled_quotes {
                    Ok(Record::unquoted(&first_text, delimiter))
                } else {
                    let last_line = first.number + later_lines.len();
                    Err(message!(
                        "its quote may be text, or open a cell that ends in line {last_line}. Save the file as CSV, or \
                         with every cell in quotes"
                    ))
                }
            }
            Ok(true) => {
                if !later_lines.is_empty() {
                    self.uses_quotes = true;
                }
                return Ok(Ok(record));
            }
            // In TSV, quotes that make no sense are taken for text.
            _ if delimiter == '\t' => Ok(Record::unquoted(&first_text, delimiter)),
            Ok(false) => Err(NEVER_CLOSED.into()),
            Err(problem) => Err(problem),
        };
        for line in later_lines.into_iter().rev() {
            self.unread.push_front(line);
        }
        Ok(first_line_alone)
    }

    /// Passes over the rest of a row that is too large to hold, from inside a quoted cell. `bytes` is its size so far,
    /// and its whole size is returned.
    fn skip_rest_of_row(&mut self, place: Place, mut bytes: usize) -> io::Result<usize> {
        while self.context.memory.needs_end_of_row(bytes) {
            let line = self.next_line()?.ok_or_else(|| invalid_content(format!("{place}: {NEVER_CLOSED}")))?;
            bytes += line.bytes();
            if line.has_odd_quotes {
                break;
            }
        }
        Ok(bytes)
    }

    /// In unquoted TSV, a cell that starts with `"` and a later one that ends in `5"` look like one quoted cell. They
    /// differ from one in that their lines are full rows by themselves.
    fn quotes_may_be_text(&self, record: &Record, first_line: &str, later_lines: &[Line]) -> bool {
        if record.quoted_cells != 1 || !self.is_full_row(first_line) {
            return false;
        }
        let Some(last_line) = later_lines.last() else { return record.cells.len() < self.header.cells.len() };
        let last_text = last_line.text.as_deref().unwrap_or_default();
        // A line that starts with a tab is likelier to be indented code within a cell.
        self.is_full_row(last_text) && !last_text.starts_with('\t')
    }

    /// Whether `line` has as many cells as the header, if its quotes are only text.
    fn is_full_row(&self, line: &str) -> bool {
        let width = self.header.cells.len();
        if width <= 1 {
            return false;
        }
        let mut cells = line.split(self.header.delimiter);
        let has_last_column = cells.nth(width - 1).is_some();
        has_last_column && cells.all(|extra| extra.trim().is_empty())
    }

    /// Whether each line is a full row or is empty.
    fn are_full_rows(&self, lines: &[Line]) -> bool {
        lines.iter().all(|line| line.text.as_ref().is_ok_and(|text| text.trim().is_empty() || self.is_full_row(text)))
    }
}
