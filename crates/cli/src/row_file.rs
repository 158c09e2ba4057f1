//! Rows that a command writes for the user, in the format that the file's name asks for.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::{Map, Value};
use tightfit_store::{AtomicFile, Error as FileError};

use crate::Refusal;
use crate::output::spill_folder;

#[derive(Clone, Copy)]
pub enum RowFormat {
    Lines,
    Array,
    Table { delimiter: u8 },
}

impl RowFormat {
    pub fn of(path: &Path) -> Result<Self> {
        let ending = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match ending.as_str() {
            "json" => Self::Array,
            "csv" => Self::Table { delimiter: b',' },
            "tsv" | "tab" => Self::Table { delimiter: b'\t' },
            "parquet" | "pq" | "xlsx" | "xls" | "ods" | "gz" | "zip" | "zst" | "bz2" | "xz" => {
                let advice = "End the name with .jsonl, .json, .csv or .tsv";
                bail!(Refusal::bad_usage(format!("rows cannot be written to a .{ending} file. {advice}")))
            }
            _ => Self::Lines,
        })
    }
}

/// The rows wait in a temporary file, as a table's header needs every row's fields.
pub struct RowFile {
    path: PathBuf,
    format: RowFormat,
    waiting: BufWriter<File>,
    /// The names of all fields so far, in the order in which they came.
    columns: Map<String, Value>,
}

impl RowFile {
    pub fn create(path: &Path) -> Result<Self> {
        let folder = spill_folder();
        let waiting = BufWriter::new(tempfile::tempfile_in(&folder).map_err(FileError::writing(&folder))?);
        Ok(Self { path: path.into(), format: RowFormat::of(path)?, waiting, columns: Map::new() })
    }

    /// Adds a JSON object, with the `added` fields in place of any that it has of those names.
    pub fn push(&mut self, row: &str, added: &[(&str, &str)]) -> Result<(), FileError> {
        self.try_push(row, added).map_err(FileError::writing(&self.path))
    }

    fn try_push(&mut self, row: &str, added: &[(&str, &str)]) -> io::Result<()> {
        let mut row: Map<String, Value> = serde_json::from_str(row)?;
        row.extend(added.iter().map(|&(name, text)| (name.into(), text.into())));
        if matches!(self.format, RowFormat::Table { .. }) {
            self.columns.extend(row.keys().map(|name| (name.clone(), Value::Null)));
        }
        writeln!(self.waiting, "{}", Value::Object(row))
    }

    pub fn commit(mut self) -> Result<()> {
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
            RowFormat::Table { delimiter } => {
                let mut table = csv::WriterBuilder::new().delimiter(delimiter).from_writer(out);
                table.write_record(self.columns.keys().map(|name| as_text(name)))?;
                for row in rows.lines() {
                    let row: Map<String, Value> = serde_json::from_str(&row?)?;
                    table.write_record(self.columns.keys().map(|name| cell(row.get(name))))?;
                }
                table.flush()
            }
        }
    }
}

fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => as_text(text),
        Some(other) => other.to_string(),
    }
}

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. A signed number is harmless.
fn as_text(text: &str) -> String {
    let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number;
    if is_formula { format!("'{text}") } else { text.into() }
}
