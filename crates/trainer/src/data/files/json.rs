//! JSON: an object on each line, or objects over any number of lines, in an array or one after another.

use std::io::{self, BufRead, Cursor, Read};

use serde::de::IgnoredAny;
use tightfit_planner::Message;

use super::decoding::text_of;
use super::lines::Lines;
use super::{Request, Sink, invalid};
use crate::Place;
use crate::data::row::Row;

/// How much of a file's start is looked at to tell its layout.
const START_BYTES: u64 = 4096;

pub(super) fn read(mut text: impl BufRead, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut start = Vec::new();
    text.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let mut lines =
        start.split(|byte| matches!(byte, b'\n' | b'\r')).map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let first = lines.next().unwrap_or_default();
    let is_array = first.starts_with(b"[");
    let is_spread = first == b"{" || lines.next().is_some_and(|second| second.starts_with(b"\""));
    let text = Cursor::new(start).chain(text);
    if is_array {
        Values { text, request, line: 1 }.read_array(sink)
    } else if is_spread {
        Values { text, request, line: 1 }.read_sequence(sink)
    } else {
        read_lines(text, request, sink)
    }
}

/// What the parser found wrong, without its position.
fn reason(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason).into()
}

fn parse_line(text: &str) -> Result<Row, String> {
    Row::parse(text.trim()).map_err(|error| {
        format!(
            "it is not valid JSON: {} at column {}. Each line must be one whole JSON object",
            reason(&error),
            error.column()
        )
    })?
}

fn read_lines(text: impl BufRead, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut lines = Lines::new(text, request);
    while let Some(line) = lines.next()? {
        if line.text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
            continue;
        }
        if sink(Place::Line(line.number), line.text.and_then(|text| Ok(parse_line(&text)?))).is_break() {
            break;
        }
    }
    Ok(())
}

/// Follows brackets and strings to find where a value ends, so that one too large to hold can be passed over.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Nesting {
    /// How many of `bytes` are the value's, if it ends in them.
    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        for (at, &byte) in bytes.iter().enumerate() {
            if self.is_in_string {
                self.is_in_string = byte != b'"' || self.is_escaped;
                self.is_escaped = byte == b'\\' && !self.is_escaped;
                // No string goes on in the next line. The parser will say so.
                if byte == b'\n' || !self.is_in_string && self.depth == 0 {
                    return Some(at + 1);
                }
                continue;
            }
            match byte {
                b'"' => self.is_in_string = true,
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' | b',' | b'\n' if self.depth == 0 => return Some(at),
                b'}' | b']' if self.depth == 1 => return Some(at + 1),
                b'}' | b']' => self.depth -= 1,
                _ => {}
            }
        }
        None
    }
}

/// Values over any number of lines. There is no telling where the next starts after a fault in the syntax, so that
/// ends the file.
struct Values<'a, R> {
    text: R,
    request: &'a Request,
    line: usize,
}

fn syntax_error(reason: &str, line: usize) -> io::Error {
    invalid(format!("it is not valid JSON: {reason} at line {line}"))
}

impl<R: BufRead> Values<'_, R> {
    /// Passes over white space, and returns the byte after it.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            let byte = self.text.fill_buf()?.first().copied();
            if !byte.is_some_and(|byte| byte.is_ascii_whitespace()) {
                return Ok(byte);
            }
            self.line += usize::from(byte == Some(b'\n'));
            self.text.consume(1);
        }
    }

    /// Passes over `mark` if it comes next.
    fn take_mark(&mut self, mark: u8) -> io::Result<bool> {
        let is_next = self.peek()? == Some(mark);
        self.text.consume(usize::from(is_next));
        Ok(is_next)
    }

    /// As much of the next value as may be held, and its length.
    fn value(&mut self) -> io::Result<(Vec<u8>, usize)> {
        let allowance = &self.request.allowance;
        let mut nesting = Nesting::default();
        let mut bytes = Vec::new();
        let mut len = 0;
        loop {
            let buffer = self.text.fill_buf()?;
            let end = nesting.end_in(buffer);
            let part = &buffer[..end.unwrap_or(buffer.len())];
            let count = part.len();
            len += count;
            if len <= allowance.most_row_bytes() {
                bytes.extend(part);
            }
            self.line += part.iter().filter(|byte| **byte == b'\n').count();
            self.text.consume(count);
            if end.is_some() || count == 0 || !allowance.wants_rest_of_row(len) {
                return Ok((bytes, len));
            }
        }
    }

    fn row(&mut self) -> io::Result<(Place, Result<Row, Message>)> {
        self.peek()?;
        let line = self.line;
        let place = Place::Line(line);
        let broken = |error: serde_json::Error| syntax_error(&reason(&error), line + error.line().saturating_sub(1));
        let (bytes, len) = self.value()?;
        if len == 0 {
            return Err(syntax_error("expected an object", line));
        }
        if len > bytes.len() {
            // A missing bracket makes all the later rows look like one.
            return match serde_json::from_slice::<IgnoredAny>(&bytes) {
                Err(error) if error.is_syntax() => Err(broken(error)),
                _ => Ok((place, Err(self.request.allowance.oversized_row(place, len)?))),
            };
        }
        match text_of(bytes, self.request.encoding) {
            Ok(text) => Ok((place, Row::parse(&text).map_err(broken)?.map_err(Message::from))),
            Err(problem) => Ok((place, Err(problem))),
        }
    }

    fn read_sequence(mut self, sink: &mut Sink<'_>) -> io::Result<()> {
        while self.peek()?.is_some() {
            let (place, row) = self.row()?;
            if sink(place, row).is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read_array(mut self, sink: &mut Sink<'_>) -> io::Result<()> {
        self.take_mark(b'[')?;
        let mut is_first = true;
        while !self.take_mark(b']')? {
            if !is_first && !self.take_mark(b',')? {
                let reason = if self.peek()?.is_none() { "the file is cut off" } else { "expected `,` or `]`" };
                return Err(syntax_error(reason, self.line));
            }
            is_first = false;
            let (place, row) = self.row()?;
            if sink(place, row).is_break() {
                return Ok(());
            }
        }
        if self.peek()?.is_some() { Err(syntax_error("more follows the array", self.line)) } else { Ok(()) }
    }
}
