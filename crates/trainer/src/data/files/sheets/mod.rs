//! Spreadsheets. The rows are those of the one visible sheet that has a known header.

mod cells;
mod footprint;
mod workbook;

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::ops::ControlFlow;

use calamine::{Ods, SheetType, SheetVisible, Xlsx};
use tightfit_planner::Message;

use super::header::{HeaderSearch, MOST_LINES_ABOVE};
use super::{ReadContext, Sink, invalid_content};
use crate::Place;
use crate::data::cell::Cell;
use crate::data::row::{Row, quoted};
use workbook::Workbook;

struct Header {
    sheet: String,
    /// The number of its row.
    number: usize,
    names: Vec<String>,
    /// Whether its names are a known shape. If not, it is only the sheet's first row.
    is_known: bool,
}

pub fn read_xlsx(file: File, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    footprint::reserve_for_xlsx(&file, &context.memory)?;
    read::<Xlsx<_>>(file, context, sink)
}

pub fn read_ods(file: File, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    footprint::reserve_for_ods(&file, &context.memory)?;
    read::<Ods<_>>(file, context, sink)
}

fn read<W: Workbook>(mut file: File, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    file.rewind()?;
    let mut workbook = W::new(BufReader::new(file)).map_err(damaged)?;
    let Some(header) = choose_sheet(&mut workbook, context)? else { return Ok(()) };
    let memory = &context.memory;
    workbook.for_each_row(&header.sheet, memory, &mut |row| {
        let repeats_header = row.cells.iter().map(Cell::as_written).eq(&header.names);
        if row.number <= header.number || repeats_header {
            return Ok(ControlFlow::Continue(()));
        }
        let place = Place::Row(row.number);
        if row.bytes > memory.most_row_bytes() {
            return Ok(sink(place, Err(memory.skip_oversized_row(place, row.bytes)?)));
        }
        // Unlike in CSV, no cell can have been split, so a cell that has no name is only a note beside the table.
        Ok(sink(place, Row::from_columns(&header.names, row.cells).map_err(Message::from)))
    })
}

/// The header of the one sheet that has a known one, or else the first row of the first sheet that has any.
fn choose_sheet(workbook: &mut impl Workbook, context: &ReadContext) -> io::Result<Option<Header>> {
    let mut chosen: Option<Header> = None;
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
            continue;
        }
        let Some(header) = find_header(workbook, &sheet.name, context)? else { continue };
        if let Some(earlier) = &chosen
            && earlier.is_known
            && header.is_known
        {
            let sheets = quoted([earlier.sheet.as_str(), header.sheet.as_str()]);
            return Err(invalid_content(format!(
                "more than one sheet has rows ({sheets}). Hide those that are not wanted, or save each as a file"
            )));
        }
        if chosen.is_none() || header.is_known {
            chosen = Some(header);
        }
    }
    Ok(chosen)
}

/// A sheet's header. If it has no known one, its first row is taken, so that those names can be reported.
fn find_header(workbook: &mut impl Workbook, sheet: &str, context: &ReadContext) -> io::Result<Option<Header>> {
    let mut search = HeaderSearch::new(&context.fields);
    let mut header: Option<Header> = None;
    let mut last_number = 0;
    workbook.for_each_row(sheet, &context.memory, &mut |row| {
        if row.number > last_number + 1 {
            search.record_empty_line();
        }
        last_number = row.number;
        let names = row.texts();
        let is_known = search.is_header(&names);
        if is_known || header.is_none() {
            header = Some(Header { sheet: sheet.into(), number: row.number, names, is_known });
        }
        Ok(if is_known || row.number > MOST_LINES_ABOVE { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    Ok(header)
}

fn damaged(error: impl std::fmt::Display) -> io::Error {
    invalid_content(format!("it cannot be read as a spreadsheet: {:.200}", error.to_string()))
}
