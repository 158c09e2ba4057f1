//! CSV and TSV. [`record`] splits lines into cells, [`reader`] finds the header and where each row ends, and this
//! module matches the cells to the header's names.

mod reader;
mod record;

use std::io::{self, BufRead};

use tightfit_planner::Message;

use super::{ReadContext, Sink};
use crate::Place;
use crate::data::cell::Cell;
use crate::data::row::{Row, key_of};
use crate::data::shapes::names::is_essential;
use reader::RecordReader;
use record::Record;

/// The header decides the delimiter. If it has a single name, the delimiter is `default_delimiter`.
pub fn read(text: impl BufRead, default_delimiter: char, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    let Some(mut reader) = RecordReader::open(text, default_delimiter, context)? else { return Ok(()) };
    let mut usual_width = None;
    while let Some(line) = reader.next_line()? {
        let place = Place::Line(line.number);
        let row = match reader.read_record(line)? {
            Ok(record) if reader.is_filler(&record) => continue,
            Ok(record) => {
                let usual_width = match usual_width {
                    Some(width) => width,
                    None => *usual_width.insert(find_usual_width(&mut reader, &record)?),
                };
                to_row(record, reader.header(), usual_width).map_err(Message::from)
            }
            Err(problem) => Err(problem),
        };
        if sink(place, row).is_break() {
            break;
        }
    }
    Ok(())
}

/// How many cells rows usually have. That may be more than the header has, if the first two rows agree on it.
fn find_usual_width(reader: &mut RecordReader<'_, impl BufRead>, first: &Record) -> io::Result<usize> {
    let width = first.cells.len();
    if width <= reader.header().cells.len() {
        return Ok(width);
    }
    match reader.peek_record()? {
        Some(second) if !second.is_empty() => Ok(width.min(second.cells.len())),
        _ => Ok(width),
    }
}

/// Names the cells. It refuses a row that has too many, as one of them was probably split at a delimiter.
fn to_row(record: Record, header: &Record, usual_width: usize) -> Result<Row, String> {
    let names = &header.cells;
    // An index column has no name, so only text beyond the last name is a fault.
    let named_width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
    let has_text_beyond = record.cells.iter().skip(named_width).any(|cell| !cell.is_empty());
    let has_extra_cells = record.cells.len() > names.len();
    if has_text_beyond || (has_extra_cells && !has_trailing_delimiter(&record, header, usual_width)) {
        return Err(format!(
            "it has {} cells, and the header {named_width}. Put quotes around a cell that holds the delimiter",
            record.cells.len()
        ));
    }
    Row::from_columns(names, record.cells.into_iter().map(Cell::from_text))
}

/// Whether a row's extra, empty cells come only from a trailing delimiter. They could also come from a cell that was
/// split, if the row's last column is empty.
fn has_trailing_delimiter(record: &Record, header: &Record, usual_width: usize) -> bool {
    let seems_split_sentence = record.has_space_after_delimiter && !header.has_space_after_delimiter;
    let last_is_never_empty = header.cells.last().is_some_and(|name| is_essential(&key_of(name)));
    !seems_split_sentence && (last_is_never_empty || record.cells.len() == usual_width)
}
