//! From lines to cells. Quotes are strict, because a lenient reader lets one stray quote swallow the rows after it.

use crate::data::row::MOST_FIELDS;

/// A row's cells, as far as its lines have been taken.
pub(super) struct Record {
    pub delimiter: char,
    pub cells: Vec<String>,
    /// A quoted cell that goes on in the next line.
    open: Option<String>,
    pub quoted_cells: usize,
    pub has_doubled_quotes: bool,
    /// Whether a space follows a delimiter, as it does a comma in a sentence.
    pub is_spaced: bool,
}

impl Record {
    pub fn new(delimiter: char) -> Self {
        Self { delimiter, cells: Vec::new(), open: None, quoted_cells: 0, has_doubled_quotes: false, is_spaced: false }
    }

    /// The record that `line` is, if it is a whole one.
    pub fn of_line(line: &str, delimiter: char) -> Option<Self> {
        let mut record = Self::new(delimiter);
        (record.take(line) == Ok(true)).then_some(record)
    }

    /// A line in which quotes are only text.
    pub fn unquoted(line: &str, delimiter: char) -> Self {
        let cells = line.split(delimiter).take(MOST_FIELDS).map(|cell| cell.trim().into()).collect();
        Self { cells, ..Self::new(delimiter) }
    }

    pub fn is_empty(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }

    /// Adds to a quoted cell. Returns what follows its closing quote, if `rest` has that.
    fn take_quoted<'a>(&mut self, cell: &mut String, mut rest: &'a str) -> Option<&'a str> {
        while let Some((text, after)) = rest.split_once('"') {
            cell.push_str(text);
            let Some(after) = after.strip_prefix('"') else { return Some(after) };
            cell.push('"');
            self.has_doubled_quotes = true;
            rest = after;
        }
        cell.push_str(rest);
        None
    }

    /// Takes a line, and returns whether it ended the row.
    pub fn take(&mut self, mut rest: &str) -> Result<bool, String> {
        while self.cells.len() < MOST_FIELDS {
            let mut quoted = self.open.take();
            if quoted.is_none()
                && let Some(inside) = rest.trim_start_matches(' ').strip_prefix('"')
            {
                self.quoted_cells += 1;
                quoted = Some(String::new());
                rest = inside;
            }
            if let Some(cell) = &mut quoted {
                let Some(after) = self.take_quoted(cell, rest) else {
                    self.open = quoted;
                    return Ok(false);
                };
                rest = after;
            }
            let (bare, after) =
                rest.split_once(self.delimiter).map_or((rest, None), |(bare, after)| (bare, Some(after)));
            if quoted.is_some() && !bare.trim().is_empty() {
                return Err(
                    "a quoted cell goes on after its closing quote, or has none. Double the quotes in it".into()
                );
            }
            self.is_spaced |= !self.cells.is_empty() && bare.starts_with(' ') && !bare.trim().is_empty();
            self.cells.push(quoted.unwrap_or_else(|| bare.trim().into()));
            let Some(after) = after else { return Ok(true) };
            rest = after;
        }
        Err(format!("it has more than {MOST_FIELDS} cells"))
    }
}
