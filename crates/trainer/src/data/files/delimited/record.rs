//! Splits lines into cells. Quotes are strict, because a lenient reader lets one stray quote swallow the rows after it.

use crate::data::row::MOST_FIELDS;

const TEXT_AFTER_QUOTE: &str = "a quoted cell goes on after its closing quote, or has none. Double the quotes in it";

/// The cells of one row, as far as its lines have been added.
pub struct Record {
    pub delimiter: char,
    pub cells: Vec<String>,
    /// The text so far of a quoted cell that goes on in the next line.
    open_cell: Option<String>,
    /// How many of the cells are in quotes.
    pub quoted_cells: usize,
    /// Whether a quoted cell has `""` for a quote.
    pub has_doubled_quotes: bool,
    /// Whether a space follows a delimiter, as one follows a comma in a sentence.
    pub has_space_after_delimiter: bool,
}

impl Record {
    pub fn new(delimiter: char) -> Self {
        Self {
            delimiter,
            cells: Vec::new(),
            open_cell: None,
            quoted_cells: 0,
            has_doubled_quotes: false,
            has_space_after_delimiter: false,
        }
    }

    /// The record of `line`, if that is a whole and valid row.
    pub fn of_line(line: &str, delimiter: char) -> Option<Self> {
        let mut record = Self::new(delimiter);
        match record.add_line(line) {
            Ok(true) => Some(record),
            _ => None,
        }
    }

    /// The record of a line in which quotes are only text.
    pub fn unquoted(line: &str, delimiter: char) -> Self {
        let cells = line.split(delimiter).take(MOST_FIELDS).map(|cell| cell.trim().into()).collect();
        Self { cells, ..Self::new(delimiter) }
    }

    pub fn is_empty(&self) -> bool {
        self.cells.iter().all(String::is_empty)
    }

    /// Adds the row's next line. Returns whether the row is complete, as it is unless a quoted cell is still open.
    pub fn add_line(&mut self, line: &str) -> Result<bool, String> {
        let mut rest = line;
        while self.cells.len() < MOST_FIELDS {
            // First comes the cell's quoted part, if it has one.
            let mut quoted = self.open_cell.take();
            if quoted.is_none()
                && let Some(inside) = rest.trim_start_matches(' ').strip_prefix('"')
            {
                self.quoted_cells += 1;
                quoted = Some(String::new());
                rest = inside;
            }
            if let Some(cell) = &mut quoted {
                let Some(after_quote) = self.read_quoted(cell, rest) else {
                    self.open_cell = quoted;
                    return Ok(false);
                };
                rest = after_quote;
            }

            // Then comes all up to the delimiter, which after a quoted part must be blank.
            let (bare, next_cells) = match rest.split_once(self.delimiter) {
                Some((bare, after)) => (bare, Some(after)),
                None => (rest, None),
            };
            let has_bare_text = !bare.trim().is_empty();
            if quoted.is_some() && has_bare_text {
                return Err(TEXT_AFTER_QUOTE.into());
            }
            if !self.cells.is_empty() && has_bare_text && bare.starts_with(' ') {
                self.has_space_after_delimiter = true;
            }
            self.cells.push(quoted.unwrap_or_else(|| bare.trim().into()));

            let Some(next_cells) = next_cells else { return Ok(true) };
            rest = next_cells;
        }
        Err(format!("it has more than {MOST_FIELDS} cells"))
    }

    /// Appends to `cell` the text of `rest` up to the closing quote. Returns what follows that quote, if there is one.
    fn read_quoted<'a>(&mut self, cell: &mut String, mut rest: &'a str) -> Option<&'a str> {
        while let Some((text, after)) = rest.split_once('"') {
            cell.push_str(text);
            let Some(after_pair) = after.strip_prefix('"') else { return Some(after) };
            cell.push('"');
            self.has_doubled_quotes = true;
            rest = after_pair;
        }
        cell.push_str(rest);
        None
    }
}
