//! Spreadsheets. The rows are those of the one sheet that has a known header.

mod cells;
mod footprint;

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::ops::ControlFlow;

use calamine::{Data, Ods, Reader, SheetType, SheetVisible, Xlsx};
use tightfit_planner::Message;

use super::header::{HeaderSearch, MOST_LINES_ABOVE};
use super::{Request, Sink, invalid};
use crate::Place;
use crate::data::allowance::Allowance;
use crate::data::cell::Cell;
use crate::data::row::{MOST_FIELDS, Row, quoted};

/// A sheet's row that is not empty.
#[derive(Default)]
struct SheetRow {
    /// As the spreadsheet shows it.
    number: usize,
    /// They are not all there if the row is too large to hold.
    cells: Vec<Cell>,
    bytes: usize,
}

impl SheetRow {
    fn set(&mut self, column: usize, cell: Cell, allowance: &Allowance) {
        self.bytes += cell.as_written().len();
        if cell != Cell::Null && column < MOST_FIELDS && self.bytes <= allowance.most_row_bytes() {
            self.cells.resize(self.cells.len().max(column + 1), Cell::Null);
            self.cells[column] = cell;
        }
    }

    fn texts(&self) -> Vec<String> {
        self.cells.iter().map(|cell| cell.as_written().into()).collect()
    }
}

type Visit<'a> = dyn FnMut(SheetRow) -> io::Result<ControlFlow<()>> + 'a;

trait Workbook {
    fn for_each_row(&mut self, sheet: &str, allowance: &Allowance, visit: &mut Visit<'_>) -> io::Result<()>;
}

fn damaged(error: impl std::fmt::Display) -> io::Error {
    invalid(format!("it cannot be read as a spreadsheet: {:.200}", error.to_string()))
}

impl Workbook for Xlsx<BufReader<File>> {
    fn for_each_row(&mut self, sheet: &str, allowance: &Allowance, visit: &mut Visit<'_>) -> io::Result<()> {
        let mut reader = self.worksheet_cells_reader(sheet).map_err(damaged)?;
        let mut row = SheetRow::default();
        loop {
            let next = reader.next_cell_with_style_id().map_err(damaged)?;
            let number = next.as_ref().map_or(0, |(cell, _)| cell.get_position().0 as usize + 1);
            if number != row.number {
                let ended = std::mem::replace(&mut row, SheetRow { number, ..SheetRow::default() });
                if ended.bytes > 0 && visit(ended)?.is_break() {
                    return Ok(());
                }
            }
            let Some((cell, style)) = next else { return Ok(()) };
            let format = reader.styles().get(style).and_then(|style| style.number_format.as_ref());
            let value = cells::cell(&Data::from(cell.get_value().clone()), format.map(|format| &*format.format_code));
            row.set(cell.get_position().1 as usize, value, allowance);
        }
    }
}

impl Workbook for Ods<BufReader<File>> {
    fn for_each_row(&mut self, sheet: &str, allowance: &Allowance, visit: &mut Visit<'_>) -> io::Result<()> {
        let range = self.worksheet_range(sheet).map_err(damaged)?;
        let (top, left) = range.start().unwrap_or_default();
        for (number, values) in (top as usize + 1..).zip(range.rows()) {
            let mut row = SheetRow { number, ..SheetRow::default() };
            for (column, value) in (left as usize..).zip(values) {
                row.set(column, cells::cell(value, None), allowance);
            }
            if row.bytes > 0 && visit(row)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}

struct Header {
    sheet: String,
    number: usize,
    names: Vec<String>,
    is_known: bool,
}

/// A sheet's header. Failing that, its first row, so that its names can be reported.
fn find_header(workbook: &mut impl Workbook, sheet: &str, request: &Request) -> io::Result<Option<Header>> {
    let mut search = HeaderSearch::new(&request.fields);
    let mut header: Option<Header> = None;
    let mut last_number = 0;
    workbook.for_each_row(sheet, &request.allowance, &mut |row| {
        if row.number > last_number + 1 {
            search.is_header(&[]);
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

fn choose_sheet<W>(workbook: &mut W, request: &Request) -> io::Result<Option<Header>>
where
    W: Workbook + Reader<BufReader<File>>,
{
    let mut chosen: Option<Header> = None;
    for sheet in workbook.sheets_metadata().to_vec() {
        if sheet.typ != SheetType::WorkSheet || sheet.visible != SheetVisible::Visible {
            continue;
        }
        match (&chosen, find_header(workbook, &sheet.name, request)?) {
            (Some(first), Some(second)) if first.is_known && second.is_known => {
                let sheets = quoted([&*first.sheet, &*second.sheet]);
                return Err(invalid(format!(
                    "more than one sheet has rows ({sheets}). Hide those that are not wanted, or save each as a file"
                )));
            }
            (Some(_), Some(header)) if header.is_known => chosen = Some(header),
            (None, header) => chosen = header,
            _ => {}
        }
    }
    Ok(chosen)
}

fn read<W>(mut file: File, request: &Request, sink: &mut Sink<'_>) -> io::Result<()>
where
    W: Workbook + Reader<BufReader<File>, Error: std::fmt::Display>,
{
    file.rewind()?;
    let mut workbook = W::new(BufReader::new(file)).map_err(damaged)?;
    let Some(header) = choose_sheet(&mut workbook, request)? else { return Ok(()) };
    let allowance = &request.allowance;
    workbook.for_each_row(&header.sheet, allowance, &mut |row| {
        let place = Place::Row(row.number);
        if row.number <= header.number || row.cells.iter().map(Cell::as_written).eq(&header.names) {
            return Ok(ControlFlow::Continue(()));
        }
        if row.bytes > allowance.most_row_bytes() {
            return Ok(sink(place, Err(allowance.oversized_row(place, row.bytes)?)));
        }
        // No cell can have been split, so what has no name is only a note beside the table.
        let cells = row.cells.into_iter().chain(std::iter::repeat(Cell::Null));
        let fields = header.names.iter().cloned().zip(cells).filter(|(name, _)| !name.is_empty());
        Ok(sink(place, Row::from_fields(fields).map_err(Message::from)))
    })
}

pub(super) fn read_xlsx(file: File, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    footprint::hold_xlsx(&file, &request.allowance)?;
    read::<Xlsx<_>>(file, request, sink)
}

pub(super) fn read_ods(file: File, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    footprint::hold_ods(&file, &request.allowance)?;
    read::<Ods<_>>(file, request, sink)
}
