//! Splits a text into numbered lines, without ever holding one that is too long.

use std::io::{self, BufRead};

use tightfit_planner::Message;

use super::ReadContext;
use super::decoding::text_of;
use crate::Place;

/// A long line of plain text is read in parts of about this size.
const PART_BYTES: usize = 32 << 10;

#[derive(Clone, Debug)]
pub struct Line {
    /// Counted from 1.
    pub number: usize,
    /// It ends in `\n` if the line had any line ending. It is an error if the line is too long or is not text.
    pub text: Result<String, Message>,
    /// Whether the line is too long to hold.
    pub is_oversized: bool,
    /// Whether it has an odd number of quotes, and so opens or closes a table's quoted cell. This is known even of an
    /// oversized line.
    pub has_odd_quotes: bool,
}

impl Line {
    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        let text_bytes = match &self.text {
            Ok(text) => text.len(),
            Err(problem) => problem.to_string().len(),
        };
        size_of::<Self>() + text_bytes
    }
}

/// A line of plain text, or a part of a long one.
pub struct LinePart {
    pub place: Place,
    pub text: Result<String, Message>,
}

/// Lines end in `\n`, `\r\n` or `\r`.
pub struct Lines<'a, R> {
    reader: R,
    context: &'a ReadContext,
    lines_ended: usize,
}

impl<'a, R: BufRead> Lines<'a, R> {
    pub fn new(reader: R, context: &'a ReadContext) -> Self {
        Self { reader, context, lines_ended: 0 }
    }

    /// The next line. One that is too long ends the reading, unless such rows are skipped.
    pub fn next_line(&mut self) -> io::Result<Option<Line>> {
        let memory = &self.context.memory;
        let most_bytes = memory.most_row_bytes();
        let number = self.lines_ended + 1;
        let mut bytes = Vec::new();
        let mut len = 0;
        let mut quotes = 0;
        loop {
            let line_goes_on = self.read_some(|more| {
                len += more.len();
                quotes += more.iter().filter(|&&byte| byte == b'"').count();
                if len <= most_bytes {
                    bytes.extend(more);
                }
            })?;
            if !line_goes_on || !memory.needs_end_of_row(len) {
                break;
            }
        }
        if len == 0 {
            return Ok(None);
        }
        let is_oversized = len > most_bytes;
        let text =
            if is_oversized { Err(memory.skip_oversized_row(Place::Line(number), len)?) } else { self.text(bytes) };
        Ok(Some(Line { number, text, is_oversized, has_odd_quotes: quotes % 2 == 1 }))
    }

    /// The next line of plain text, or the next part of a long one. Such lines may have any length.
    pub fn next_part(&mut self) -> io::Result<Option<LinePart>> {
        let place = Place::Line(self.lines_ended + 1);
        let mut bytes = Vec::new();
        loop {
            let line_goes_on = self.read_some(|more| bytes.extend(more))?;
            if !line_goes_on || bytes.len() >= PART_BYTES {
                break;
            }
        }
        if bytes.is_empty() {
            return Ok(None);
        }
        Ok(Some(LinePart { place, text: self.text(bytes) }))
    }

    /// Gives `take` as much of the current line as the reader has buffered. Returns whether the line goes on.
    fn read_some(&mut self, mut take: impl FnMut(&[u8])) -> io::Result<bool> {
        let buffer = self.reader.fill_buf()?;
        let Some(end) = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r')) else {
            let len = buffer.len();
            take(buffer);
            self.reader.consume(len);
            return Ok(len > 0);
        };
        let is_carriage_return = buffer[end] == b'\r';
        take(&buffer[..end]);
        take(b"\n");
        self.reader.consume(end + 1);
        if is_carriage_return && self.reader.fill_buf()?.first() == Some(&b'\n') {
            self.reader.consume(1);
        }
        self.lines_ended += 1;
        Ok(false)
    }

    fn text(&self, bytes: Vec<u8>) -> Result<String, Message> {
        let mut text = text_of(bytes, self.context.encoding.named())?;
        // A file that was joined from several has their byte-order marks inside it.
        if text.starts_with('\u{FEFF}') {
            text.remove(0);
        }
        Ok(text)
    }
}
