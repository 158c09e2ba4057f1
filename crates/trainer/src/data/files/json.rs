//! JSON: an object on each line, or objects over any number of lines, in an array or one after another.

use std::cell::Cell;
use std::io::{self, BufRead, Cursor, Read};
use std::ops::ControlFlow;

use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};

use super::Sink;
use super::lines::{Lines, MOST_ROW_BYTES, TOO_LONG};
use crate::Place;
use crate::data::row::{Parsed, Row};

/// How much of a file's start is looked at to tell its layout.
const START_BYTES: u64 = 4096;

pub(super) fn read(mut text: impl BufRead, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut start = Vec::new();
    text.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let mut lines =
        start.split(|byte| matches!(byte, b'\n' | b'\r')).map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let first = lines.next().unwrap_or_default();
    let (is_array, is_spread) =
        (first.starts_with(b"["), first == b"{" || lines.next().is_some_and(|second| second.starts_with(b"\"")));
    let text = Cursor::new(start).chain(text);
    if is_array || is_spread { read_values(text, is_array, sink) } else { read_lines(text, sink) }
}

fn read_lines(text: impl BufRead, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut lines = Lines::new(text);
    while let Some(line) = lines.next()? {
        let row = match line.text.as_deref().map(str::trim) {
            Ok("") => continue,
            Ok(text) => Row::parse(text),
            Err(problem) => Err(problem.to_string()),
        };
        if sink(Place::Line(line.number), row).is_break() {
            break;
        }
    }
    Ok(())
}

/// Where the parser has got to. It reads a byte at a time.
#[derive(Default)]
struct Position {
    lines: Cell<usize>,
    /// The line on which the present row began, and its bytes so far.
    row: Cell<Option<(usize, usize)>>,
}

impl Position {
    fn end_row(&self) -> Place {
        Place::Line(1 + self.row.take().map_or(self.lines.get(), |(line, _)| line))
    }
}

struct Tracked<'a, R>(R, &'a Position);

impl<R: Read> Read for Tracked<'_, R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let (count, Position { lines, row }) = (self.0.read(out)?, self.1);
        for &byte in &out[..count] {
            let started =
                row.get().or((!byte.is_ascii_whitespace() && !matches!(byte, b',' | b'[')).then_some((lines.get(), 0)));
            row.set(started.map(|(line, bytes)| (line, bytes + 1)));
            lines.set(lines.get() + usize::from(byte == b'\n'));
        }
        match row.get() {
            Some((line, bytes)) if bytes > MOST_ROW_BYTES => {
                Err(io::Error::new(io::ErrorKind::InvalidData, format!("line {}: {TOO_LONG}", line + 1)))
            }
            _ => Ok(count),
        }
    }
}

struct Elements<'a, 's> {
    position: &'a Position,
    sink: &'a mut Sink<'s>,
    has_enough: &'a mut bool,
}

impl<'de> Visitor<'de> for Elements<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while let Some(Parsed(row)) = elements.next_element()? {
            *self.has_enough = (self.sink)(self.position.end_row(), row).is_break();
            if *self.has_enough {
                return Err(A::Error::custom("the rest is not wanted"));
            }
        }
        Ok(())
    }
}

/// There is no telling where the next row starts after a fault in the syntax, so that ends the file.
fn read_values(text: impl BufRead, is_array: bool, sink: &mut Sink<'_>) -> io::Result<()> {
    let (position, mut has_enough) = (&Position::default(), false);
    let mut parser = serde_json::Deserializer::from_reader(Tracked(text, position));
    let result = if is_array {
        parser.deserialize_seq(Elements { position, sink, has_enough: &mut has_enough }).and_then(|()| parser.end())
    } else {
        let ended = parser.into_iter().try_for_each(|row| match row {
            Ok(Parsed(row)) => sink(position.end_row(), row).map_break(Ok),
            Err(error) => ControlFlow::Break(Err(error)),
        });
        ended.break_value().unwrap_or(Ok(()))
    };
    match result {
        Err(error) if error.is_io() => Err(error.into()),
        Err(error) if !has_enough => {
            Err(io::Error::new(io::ErrorKind::InvalidData, format!("it is not valid JSON: {error}")))
        }
        _ => Ok(()),
    }
}
