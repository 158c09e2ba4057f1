//! JSON in three layouts: an object on each line, an array of objects, or indented objects one after another.

use std::io::{self, BufRead, Cursor, Read};
use std::ops::ControlFlow;

use serde::de::IgnoredAny;
use tightfit_planner::Message;

use super::decoding::text_of;
use super::lines::Lines;
use super::{ReadContext, Sink, invalid_content};
use crate::Place;
use crate::data::row::Row;

/// How much of a file's start is looked at to tell its layout.
const START_BYTES: u64 = 4096;

enum Layout {
    /// JSONL.
    Lines,
    Array,
    /// Objects that each take several lines, with no array around them.
    Sequence,
}

impl Layout {
    fn of(start: &[u8]) -> Self {
        let lines = start.split(|byte| matches!(byte, b'\n' | b'\r'));
        let mut lines = lines.map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
        let first = lines.next().unwrap_or_default();
        let second = lines.next().unwrap_or_default();
        if first.starts_with(b"[") {
            Self::Array
        } else if first == b"{" || second.starts_with(b"\"") {
            Self::Sequence
        } else {
            Self::Lines
        }
    }
}

pub fn read(mut text: impl BufRead, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut start = Vec::new();
    text.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let layout = Layout::of(&start);
    let text = Cursor::new(start).chain(text);
    match layout {
        Layout::Lines => read_lines(text, context, sink),
        Layout::Array => ValueReader { text, context, line: 1 }.read_array(sink),
        Layout::Sequence => ValueReader { text, context, line: 1 }.read_sequence(sink),
    }
}

fn read_lines(text: impl BufRead, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut lines = Lines::new(text, context);
    while let Some(line) = lines.next_line()? {
        let row = match line.text {
            Ok(text) if text.trim().is_empty() => continue,
            Ok(text) => parse_line(&text).map_err(Message::from),
            Err(problem) => Err(problem),
        };
        if sink(Place::Line(line.number), row).is_break() {
            break;
        }
    }
    Ok(())
}

fn parse_line(text: &str) -> Result<Row, String> {
    match Row::parse(text.trim()) {
        Ok(row) => row,
        Err(error) => Err(format!(
            "it is not valid JSON: {} at column {}. Each line must be one whole JSON object",
            without_position(&error),
            error.column()
        )),
    }
}

/// What the parser found wrong. Its own position is left out, as that is within the row and not within the file.
fn without_position(error: &serde_json::Error) -> String {
    let message = error.to_string();
    match message.rsplit_once(" at line ") {
        Some((reason, _)) => reason.into(),
        None => message,
    }
}

fn syntax_error(reason: &str, line: usize) -> io::Error {
    invalid_content(format!("it is not valid JSON: {reason} at line {line}"))
}

/// Follows brackets and strings to find where a value ends, so that one too large to hold can be passed over.
#[derive(Default)]
struct ValueScanner {
    depth: usize,
    is_in_string: bool,
    /// Whether the last byte was a backslash that escapes the next.
    is_escaped: bool,
}

impl ValueScanner {
    /// Takes the value's next `bytes`. If the value ends in them, returns how many of them belong to it.
    fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        for (at, &byte) in bytes.iter().enumerate() {
            if self.is_in_string {
                self.is_in_string = byte != b'"' || self.is_escaped;
                self.is_escaped = byte == b'\\' && !self.is_escaped;
                let was_whole_value = !self.is_in_string && self.depth == 0;
                // A string cannot go on in the next line, so the value ends there and the parser reports it.
                if was_whole_value || byte == b'\n' {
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

/// The text of one value.
struct ValueText {
    /// As much of it as may be held.
    bytes: Vec<u8>,
    /// Its whole length.
    len: usize,
}

/// Reads values that may take any number of lines. After a fault in the syntax there is no telling where the next
/// value starts, so such a fault ends the file.
struct ValueReader<'a, R> {
    text: R,
    context: &'a ReadContext,
    /// The number of the current line.
    line: usize,
}

impl<R: BufRead> ValueReader<'_, R> {
    fn read_sequence(mut self, sink: &mut Sink<'_>) -> io::Result<()> {
        while self.peek()?.is_some() {
            if self.read_row(sink)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn read_array(mut self, sink: &mut Sink<'_>) -> io::Result<()> {
        self.consume_if(b'[')?;
        let mut is_first = true;
        while !self.consume_if(b']')? {
            if !is_first && !self.consume_if(b',')? {
                let reason = if self.peek()?.is_none() { "the file is cut off" } else { "expected `,` or `]`" };
                return Err(syntax_error(reason, self.line));
            }
            is_first = false;
            if self.read_row(sink)?.is_break() {
                return Ok(());
            }
        }
        if self.peek()?.is_some() {
            return Err(syntax_error("more follows the array", self.line));
        }
        Ok(())
    }

    /// Gives the next value to `sink`.
    fn read_row(&mut self, sink: &mut Sink<'_>) -> io::Result<ControlFlow<()>> {
        self.peek()?;
        let first_line = self.line;
        let value = self.next_value()?;
        let row = self.parse(value, first_line)?;
        Ok(sink(Place::Line(first_line), row))
    }

    /// The outer error is for broken syntax, and the inner one for a fault of this row alone.
    fn parse(&self, value: ValueText, first_line: usize) -> io::Result<Result<Row, Message>> {
        let broken = |error: serde_json::Error| {
            syntax_error(&without_position(&error), first_line + error.line().saturating_sub(1))
        };
        if value.len == 0 {
            return Err(syntax_error("expected an object", first_line));
        }
        if value.len > value.bytes.len() {
            // A missing bracket makes all the later rows look like one huge row, so the syntax is checked first.
            return match serde_json::from_slice::<IgnoredAny>(&value.bytes) {
                Err(error) if error.is_syntax() => Err(broken(error)),
                _ => Ok(Err(self.context.memory.skip_oversized_row(Place::Line(first_line), value.len)?)),
            };
        }
        match text_of(value.bytes, self.context.encoding.named()) {
            Ok(text) => Ok(Row::parse(&text).map_err(broken)?.map_err(Message::from)),
            Err(problem) => Ok(Err(problem)),
        }
    }

    fn next_value(&mut self) -> io::Result<ValueText> {
        let memory = &self.context.memory;
        let mut scanner = ValueScanner::default();
        let mut value = ValueText { bytes: Vec::new(), len: 0 };
        loop {
            let buffer = self.text.fill_buf()?;
            let end = scanner.find_end(buffer);
            let part_len = end.unwrap_or(buffer.len());
            let part = &buffer[..part_len];
            value.len += part_len;
            if value.len <= memory.most_row_bytes() {
                value.bytes.extend(part);
            }
            self.line += part.iter().filter(|&&byte| byte == b'\n').count();
            self.text.consume(part_len);
            if end.is_some() || part_len == 0 || !memory.needs_end_of_row(value.len) {
                return Ok(value);
            }
        }
    }

    /// Passes over white space, and returns the byte after it without consuming that.
    fn peek(&mut self) -> io::Result<Option<u8>> {
        loop {
            let byte = self.text.fill_buf()?.first().copied();
            if !byte.is_some_and(|byte| byte.is_ascii_whitespace()) {
                return Ok(byte);
            }
            if byte == Some(b'\n') {
                self.line += 1;
            }
            self.text.consume(1);
        }
    }

    /// Consumes `punctuation` if it comes next after any white space, and returns whether it did.
    fn consume_if(&mut self, punctuation: u8) -> io::Result<bool> {
        let is_next = self.peek()? == Some(punctuation);
        if is_next {
            self.text.consume(1);
        }
        Ok(is_next)
    }
}
