//! CSV and TSV. Quotes are strict, because a lenient reader lets one stray quote swallow the rows after it.

use std::collections::VecDeque;
use std::io::{self, BufRead};

use super::lines::{Line, Lines, MOST_ROW_BYTES};
use super::{HeaderTest, Sink};
use crate::Place;
use crate::data::row::{MOST_FIELDS, Row};

const DELIMITERS: [char; 4] = ['\t', ';', ',', '|'];
/// Lines that may come before the header, such as a title.
const MOST_LINES_ABOVE: usize = 50;

/// A row's cells, as far as its lines have been taken.
struct Cells {
    delimiter: char,
    done: Vec<String>,
    /// A quoted cell that goes on in the next line.
    open: Option<String>,
}

impl Cells {
    fn new(delimiter: char) -> Self {
        Self { delimiter, done: Vec::new(), open: None }
    }

    /// Takes a line, and returns whether it ended the row.
    fn take(&mut self, mut rest: &str) -> Result<bool, String> {
        while self.done.len() < MOST_FIELDS {
            let quoted = self.open.take().or_else(|| {
                rest = rest.trim_start_matches(' ').strip_prefix('"')?;
                Some(String::new())
            });
            let cell = quoted.map(|mut cell| {
                while let Some((text, after)) = rest.split_once('"') {
                    cell += text;
                    rest = after;
                    let Some(after) = after.strip_prefix('"') else { return Ok(cell) };
                    cell.push('"');
                    rest = after;
                }
                Err(cell + rest)
            });
            let (bare, after) =
                rest.split_once(self.delimiter).map_or((rest, None), |(bare, after)| (bare, Some(after)));
            self.done.push(match cell {
                Some(Err(open)) => {
                    self.open = Some(open);
                    return Ok(false);
                }
                Some(Ok(_)) if !bare.trim().is_empty() => {
                    return Err(
                        "a quoted cell goes on after its closing quote, or has none. Double the quotes inside it"
                            .into(),
                    );
                }
                Some(Ok(cell)) => cell,
                None => bare.trim().into(),
            });
            let Some(after) = after else { return Ok(true) };
            rest = after;
        }
        Err(format!("it has more than {MOST_FIELDS} cells"))
    }
}

/// Lines, with a way to give back those that a bad row took.
struct Table<R> {
    lines: Lines<R>,
    returned: VecDeque<Line>,
}

impl<R: BufRead> Table<R> {
    fn line(&mut self) -> io::Result<Option<Line>> {
        self.returned.pop_front().map_or_else(|| self.lines.next(), |line| Ok(Some(line)))
    }

    /// The row that starts with `first`. If it is bad, only that line is used up.
    fn row(&mut self, first: &str, delimiter: char) -> io::Result<Result<Vec<String>, String>> {
        let (mut cells, mut taken, mut bytes) = (Cells::new(delimiter), Vec::new(), first.len());
        let mut ended = cells.take(first);
        while ended == Ok(false) {
            let line = if bytes > MOST_ROW_BYTES { None } else { self.line()? };
            ended = match line.as_ref().map(|line| &line.text) {
                Some(Ok(text)) => {
                    bytes += text.len() + size_of::<Line>();
                    cells.take(text)
                }
                Some(Err(problem)) => Err(problem.to_string()),
                None => Err("a quote is never closed. Close it, or double it and put its cell in quotes".into()),
            };
            taken.extend(line);
        }
        let Err(problem) = ended else { return Ok(Ok(cells.done)) };
        taken.into_iter().rev().for_each(|line| self.returned.push_front(line));
        // Many programs write TSV with no quoting at all.
        let as_written = first.split('\t').take(MOST_FIELDS).map(|cell| cell.trim().into());
        Ok(if delimiter == '\t' { Ok(as_written.collect()) } else { Err(problem) })
    }

    /// The first line that is a header, with its delimiter. Failing that, the first that has text, so that its names
    /// can be reported.
    fn header(&mut self, is_header: &HeaderTest<'_>) -> io::Result<Option<(Vec<String>, char)>> {
        let (mut first, mut since_first) = (None, VecDeque::new());
        for _ in 0..=MOST_LINES_ABOVE {
            let Some(line) = self.line()? else { break };
            let text = line.text.as_deref().unwrap_or_default();
            let split = |delimiter| {
                let mut cells = Cells::new(delimiter);
                (cells.take(text) == Ok(true)).then_some((cells.done, delimiter))
            };
            let best = DELIMITERS
                .into_iter()
                .filter_map(split)
                .max_by_key(|(names, delimiter)| (names.len(), *delimiter == ','));
            match best.filter(|(names, _)| names.iter().any(|name| !name.is_empty())) {
                Some((names, delimiter)) if named(&names, names.clone()).is_ok_and(|row| is_header(&row)) => {
                    return Ok(Some((names, delimiter)));
                }
                found if first.is_none() => first = found,
                _ => since_first.push_back(line),
            }
        }
        self.returned = since_first;
        Ok(first)
    }
}

fn named(names: &[String], cells: Vec<String>) -> Result<Row, String> {
    let (count, mut cells, mut fields) = (cells.len(), cells.into_iter(), Vec::new());
    for name in names {
        fields.push((name.clone(), cells.next().filter(|cell| !cell.is_empty()).into()));
    }
    // An index column has no name, but text beyond the last name means that a cell was split.
    let last_name = names.iter().rposition(|name| !name.is_empty()).unwrap_or(0);
    if cells.any(|cell| !cell.is_empty())
        || fields[last_name + 1..].iter().any(|(_, cell)| *cell != serde_json::Value::Null)
    {
        return Err(format!(
            "it has {count} cells, and the header {}. Put quotes around a cell that holds the delimiter",
            last_name + 1
        ));
    }
    fields.retain(|(name, _)| !name.is_empty());
    Row::from_fields(fields)
}

pub(super) fn read(text: impl BufRead, is_header: &HeaderTest<'_>, sink: &mut Sink<'_>) -> io::Result<()> {
    let mut table = Table { lines: Lines::new(text), returned: VecDeque::new() };
    let Some((names, delimiter)) = table.header(is_header)? else { return Ok(()) };
    while let Some(Line { number, text }) = table.line()? {
        let cells = text.map_or_else(|problem| Ok(Err(problem.into())), |text| table.row(&text, delimiter))?;
        // Files that were joined repeat the header.
        if cells.as_ref().is_ok_and(|cells| *cells == names || cells.iter().all(String::is_empty)) {
            continue;
        }
        if sink(Place::Line(number), cells.and_then(|cells| named(&names, cells))).is_break() {
            break;
        }
    }
    Ok(())
}
