//! Rows that a job writes for the user, in the format that the file's name asks for.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use indexmap::{IndexMap, IndexSet};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use tightfit_planner::internal::message;
use tightfit_store::Error as FileError;
use tightfit_store::internal::AtomicFile;

use super::context::Context;
use super::destination::spill_folder;
use crate::Error;
use crate::units::counted;

/// Values stay as they were written, so that `1.10` does not become `1.1`.
type Row = IndexMap<String, Box<RawValue>>;

#[derive(Clone, Copy)]
pub enum RowFormat {
    Lines,
    Array,
    Table { delimiter: u8 },
}

impl RowFormat {
    pub fn of(path: &Path) -> Result<Self, Error> {
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match ending.as_str() {
            "json" => Self::Array,
            "csv" => Self::Table { delimiter: b',' },
            "tsv" | "tab" => Self::Table { delimiter: b'\t' },
            "parquet" | "pq" | "xlsx" | "xls" | "ods" | "gz" | "zip" | "zst" | "bz2" | "xz" => {
                let advice = "End the name with .jsonl, .json, .csv or .tsv";
                return Err(Error::Usage(message!("rows cannot be written to a .{ending} file. {advice}")));
            }
            _ => Self::Lines,
        })
    }
}

/// The rows wait in a temporary file, as a table's header needs every row's fields.
pub struct RowFile<'a> {
    context: &'a Context<'a>,
    path: PathBuf,
    format: RowFormat,
    waiting: BufWriter<File>,
    /// The names of all fields so far, in the order in which they came.
    columns: IndexSet<String>,
    has_warned_of_replacing: bool,
}

impl<'a> RowFile<'a> {
    pub fn create(path: &Path, context: &'a Context<'a>) -> Result<Self, Error> {
        let folder = spill_folder();
        let waiting = BufWriter::new(tempfile::tempfile_in(&folder).map_err(FileError::writing(&folder))?);
        Ok(Self {
            context,
            path: path.into(),
            format: RowFormat::of(path)?,
            waiting,
            columns: IndexSet::new(),
            has_warned_of_replacing: false,
        })
    }

    /// Adds a JSON object, with the `added` fields in place of any that it has of those names.
    pub fn push(&mut self, row: &str, added: &[(&str, Value)]) -> Result<(), FileError> {
        self.try_push(row, added).map_err(FileError::writing(&self.path))
    }

    fn try_push(&mut self, row: &str, added: &[(&str, Value)]) -> io::Result<()> {
        let mut row: Row = serde_json::from_str(row)?;
        for (name, value) in added {
            let replaced = row.insert((*name).into(), to_raw_value(value)?);
            if replaced.is_some() && !self.has_warned_of_replacing {
                self.context.warn(format!(
                    "the rows have a field `{name}` already, and the output has the new one in its place"
                ));
                self.has_warned_of_replacing = true;
            }
        }
        if matches!(self.format, RowFormat::Table { .. }) {
            self.columns.extend(row.keys().cloned());
        }
        serde_json::to_writer(&mut self.waiting, &row)?;
        writeln!(self.waiting)
    }

    pub fn commit(mut self) -> Result<(), Error> {
        let mut file = AtomicFile::create(&self.path)?;
        self.write_to(&mut file).map_err(FileError::writing(&self.path))?;
        Ok(file.commit()?)
    }

    fn write_to(&mut self, out: &mut AtomicFile) -> io::Result<()> {
        self.waiting.rewind()?;
        let mut rows = BufReader::new(self.waiting.get_ref());
        match self.format {
            RowFormat::Lines => io::copy(&mut rows, out).map(drop),
            RowFormat::Array => {
                write!(out, "[")?;
                for (index, row) in rows.lines().enumerate() {
                    write!(out, "{}\n{}", if index == 0 { "" } else { "," }, row?)?;
                }
                writeln!(out, "\n]")
            }
            RowFormat::Table { delimiter } => self.write_table(rows, delimiter, out),
        }
    }

    fn write_table(&self, rows: impl BufRead, delimiter: u8, out: &mut AtomicFile) -> io::Result<()> {
        let mut table = csv::WriterBuilder::new().delimiter(delimiter).from_writer(out);
        let mut formulas = 0;
        // A spreadsheet takes a cell for text if an apostrophe comes first.
        let mut as_text = |cell: String| {
            if !is_formula(&cell) {
                return cell;
            }
            formulas += 1;
            format!("'{cell}")
        };
        table.write_record(self.columns.iter().cloned().map(&mut as_text))?;
        for row in rows.lines() {
            let row: Row = serde_json::from_str(&row?)?;
            let cells = self.columns.iter().map(|name| row.get(name).map(|value| cell(value)).unwrap_or_default());
            table.write_record(cells.map(&mut as_text))?;
        }
        if formulas > 0 {
            let cells = counted(formulas, "cell");
            self.context.note(format!(
                "An apostrophe keeps spreadsheets from running {cells} as a formula. A .jsonl file has the exact text"
            ));
        }
        table.flush()
    }
}

/// A string is written without its quotes, null as nothing, and any other value as its JSON.
fn cell(value: &RawValue) -> String {
    match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(text) => text.unwrap_or_default(),
        Err(_) => value.get().into(),
    }
}

/// Whether a spreadsheet would run it. A signed number is harmless.
fn is_formula(cell: &str) -> bool {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    cell.trim_start().starts_with(['=', '+', '-', '@']) && !is_number
}
