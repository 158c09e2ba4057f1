//! A text's numbered lines.

use std::io::{self, BufRead};

use tightfit_planner::Message;

use super::Request;
use super::decoding::text_of;
use crate::Place;

/// A line with its number. It ends in `\n` if it had any line ending, and is an error if it is not text or too long.
#[derive(Clone, Debug)]
pub(crate) struct Line {
    pub number: usize,
    pub text: Result<String, Message>,
    pub is_oversized: bool,
    /// Whether it opens or closes a table's quoted cell. This is known even of a line that is not held.
    pub has_odd_quotes: bool,
}

impl Line {
    /// The memory that it holds.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.text.as_ref().map_or_else(|problem| problem.to_string().len(), String::len)
    }
}

pub(in crate::data) struct Lines<'a, R> {
    reader: R,
    request: &'a Request,
    /// Lines that have ended.
    count: usize,
}

impl<'a, R: BufRead> Lines<'a, R> {
    pub fn new(reader: R, request: &'a Request) -> Self {
        Self { reader, request, count: 0 }
    }

    /// Gives `take` the next bytes of the present line. Returns whether the line goes on.
    fn advance(&mut self, mut take: impl FnMut(&[u8])) -> io::Result<bool> {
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
        self.count += 1;
        Ok(false)
    }

    fn text(&self, bytes: Vec<u8>) -> Result<String, Message> {
        let mut text = text_of(bytes, self.request.encoding)?;
        // Files that were joined have their marks inside.
        if text.starts_with('\u{FEFF}') {
            text.remove(0);
        }
        Ok(text)
    }

    pub fn next(&mut self) -> io::Result<Option<Line>> {
        let allowance = &self.request.allowance;
        let most_bytes = allowance.most_row_bytes();
        let number = self.count + 1;
        let mut bytes = Vec::new();
        let mut len = 0;
        let mut quotes = 0;
        loop {
            let goes_on = self.advance(|more| {
                len += more.len();
                quotes += more.iter().filter(|byte| **byte == b'"').count();
                if len <= most_bytes {
                    bytes.extend(more);
                }
            })?;
            if !goes_on || !allowance.wants_rest_of_row(len) {
                break;
            }
        }
        if len == 0 {
            return Ok(None);
        }
        let is_oversized = len > most_bytes;
        let text =
            if is_oversized { Err(allowance.oversized_row(Place::Line(number), len)?) } else { self.text(bytes) };
        Ok(Some(Line { number, text, is_oversized, has_odd_quotes: quotes % 2 == 1 }))
    }

    /// The next line of plain text, or the next part of a long one.
    pub fn next_part(&mut self) -> io::Result<Option<(Place, Result<String, Message>)>> {
        const PART_BYTES: usize = 32 << 10;
        let place = Place::Line(self.count + 1);
        let mut bytes = Vec::new();
        while self.advance(|more| bytes.extend(more))? && bytes.len() < PART_BYTES {}
        Ok((!bytes.is_empty()).then(|| (place, self.text(bytes))))
    }
}
