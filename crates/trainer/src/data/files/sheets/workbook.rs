//! One way to walk the rows of a sheet, for both `.xlsx` and `.ods`.

use std::fs::File;
use std::io::{self, BufReader};
use std::ops::ControlFlow;

use calamine::{Data, Ods, Reader, Xlsx};

use super::{cells, damaged};
use crate::data::cell::Cell;
use crate::data::memory_limit::MemoryLimit;
use crate::data::row::MOST_FIELDS;

/// A sheet's row that is not empty.
pub struct SheetRow {
    /// The number that the spreadsheet shows, counted from 1.
    pub number: usize,
    /// If the row is too large to hold, the last cells are missing.
    pub cells: Vec<Cell>,
    /// The size of all its cells, whether they are held or not.
    pub bytes: usize,
}

impl SheetRow {
    fn new(number: usize) -> Self {
        Self { number, cells: Vec::new(), bytes: 0 }
    }

    fn set(&mut self, column: usize, cell: Cell, memory: &MemoryLimit) {
        self.bytes += cell.as_written().len();
        if cell != Cell::Null && column < MOST_FIELDS && self.bytes <= memory.most_row_bytes() {
            self.cells.resize(self.cells.len().max(column + 1), Cell::Null);
            self.cells[column] = cell;
        }
    }

    pub fn texts(&self) -> Vec<String> {
        self.cells.iter().map(|cell| cell.as_written().into()).collect()
    }
}

/// Takes each row of a sheet. It breaks to stop early.
type RowVisitor<'a> = dyn FnMut(SheetRow) -> io::Result<ControlFlow<()>> + 'a;

pub trait Workbook: Reader<BufReader<File>, Error: std::fmt::Display> {
    /// Gives `visit` the rows of `sheet` that are not empty, from the top.
    fn for_each_row(&mut self, sheet: &str, memory: &MemoryLimit, visit: &mut RowVisitor<'_>) -> io::Result<()>;
}

/// The library gives a cell at a time, so a row ends when a cell of another row comes.
impl Workbook for Xlsx<BufReader<File>> {
    fn for_each_row(&mut self, sheet: &str, memory: &MemoryLimit, visit: &mut RowVisitor<'_>) -> io::Result<()> {
        let mut reader = self.worksheet_cells_reader(sheet).map_err(damaged)?;
        let mut row = SheetRow::new(0);
        while let Some((cell, style)) = reader.next_cell_with_style_id().map_err(damaged)? {
            let (row_index, column) = cell.get_position();
            let number = row_index as usize + 1;
            if number != row.number {
                let ended = std::mem::replace(&mut row, SheetRow::new(number));
                if ended.bytes > 0 && visit(ended)?.is_break() {
                    return Ok(());
                }
            }
            let number_format = reader.styles().get(style).and_then(|style| style.number_format.as_ref());
            let format_code = number_format.map(|format| &*format.format_code);
            let value = cells::to_cell(&Data::from(cell.get_value().clone()), format_code);
            row.set(column as usize, value, memory);
        }
        if row.bytes > 0 {
            let _ = visit(row)?;
        }
        Ok(())
    }
}

/// The library holds the whole sheet, as the rectangle that its values span.
impl Workbook for Ods<BufReader<File>> {
    fn for_each_row(&mut self, sheet: &str, memory: &MemoryLimit, visit: &mut RowVisitor<'_>) -> io::Result<()> {
        let range = self.worksheet_range(sheet).map_err(damaged)?;
        let (top, left) = range.start().unwrap_or_default();
        for (number, values) in (top as usize + 1..).zip(range.rows()) {
            let mut row = SheetRow::new(number);
            for (column, value) in (left as usize..).zip(values) {
                row.set(column, cells::to_cell(value, None), memory);
            }
            if row.bytes > 0 && visit(row)?.is_break() {
                break;
            }
        }
        Ok(())
    }
}
