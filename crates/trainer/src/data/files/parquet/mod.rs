//! Parquet, as Hugging Face's data sets come.

mod cells;
mod footprint;

use std::fs::File;
use std::io;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetStatisticsPolicy};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::file::serialized_reader::ReadOptionsBuilder;
use parquet::record::reader::TreeBuilder;
use parquet::schema::types::{SchemaDescriptor, Type};
use serde_json::Value;
use tightfit_planner::Message;

use super::{Columns, Request, Sink, invalid};
use crate::Place;
use crate::data::cell::Cell;
use crate::data::mapping::Mapping;
use crate::data::row::{Row, key_of};

fn damaged(error: ParquetError) -> io::Error {
    // The library's message may have all of a value's bytes.
    invalid(format!("it cannot be read as Parquet: {:.200}", error.to_string()))
}

/// The library panics on some types and on some damage.
fn guarded<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(invalid("it is damaged, or has a type of column that is not supported")))
}

struct Column<'a> {
    kind: &'a Arc<Type>,
    is_read: bool,
    /// The names of a Hugging Face `ClassLabel`, which is stored as a number.
    classes: Option<Vec<String>>,
}

fn columns<'a>(metadata: &'a FileMetaData, request: &Request) -> io::Result<Vec<Column<'a>>> {
    let mut entries = metadata.key_value_metadata().into_iter().flatten();
    let described = entries.find(|entry| entry.key == "huggingface").and_then(|entry| entry.value.as_deref());
    let described: Value = described.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let kinds = metadata.schema().get_fields();
    let names = Row::from_names(kinds.iter().map(|kind| kind.name())).map_err(invalid)?;
    let is_needed = Mapping::columns_needed(&names, &request.fields);
    let column = |kind: &'a Arc<Type>| Column {
        kind,
        is_read: request.columns == Columns::All || is_needed(&key_of(kind.name())),
        classes: serde_json::from_value(described["info"]["features"][kind.name()]["names"].clone()).ok(),
    };
    Ok(kinds.iter().map(column).collect())
}

/// A record's cells, with null for each column that is not read.
fn cells_of(record: parquet::record::Row, columns: &[Column<'_>]) -> Vec<(String, Cell)> {
    let mut fields = record.into_columns().into_iter();
    let cell_of = |column: &Column<'_>| {
        let field = if column.is_read { fields.next() } else { None };
        let cell = field.map_or(Cell::Null, |(_, field)| cells::cell(field, column.kind));
        let cell = match (&column.classes, &cell) {
            // -1 is a row that has no class.
            (Some(classes), Cell::Json(number)) if number.parse::<i64>().is_ok() => {
                let name = number.parse().ok().and_then(|class: usize| classes.get(class));
                name.cloned().map_or(Cell::Null, Cell::Text)
            }
            _ => cell,
        };
        (column.kind.name().to_owned(), cell)
    };
    columns.iter().map(cell_of).collect()
}

pub(super) fn read(file: File, request: &Request, sink: &mut Sink<'_>) -> io::Result<()> {
    let allowance = &request.allowance;
    let footer_bytes = footprint::hold_footer(&file, allowance)?;
    let options = ReadOptionsBuilder::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .build();
    let reader = guarded(|| SerializedFileReader::new_with_options(file.try_clone()?, options).map_err(damaged))?;
    let metadata = reader.metadata().file_metadata();
    let columns = columns(metadata, request)?;
    let chosen = columns.iter().filter(|column| column.is_read).map(|column| column.kind.clone()).collect();
    let projection = Type::group_type_builder("row").with_fields(chosen).build().map_err(damaged)?;
    let projection = Arc::new(SchemaDescriptor::new(Arc::new(projection)));
    // A nested column is stored as several leaves.
    let schema = metadata.schema_descr();
    let leaves: Vec<usize> =
        (0..schema.num_columns()).filter(|&leaf| columns[schema.get_column_root_idx(leaf)].is_read).collect();

    let mut number = 0;
    for group in 0..reader.num_row_groups() {
        let mut records = guarded(|| {
            let group = reader.get_row_group(group).map_err(damaged)?;
            footprint::hold_group(&file, &*group, &leaves, footer_bytes, allowance)?;
            // A larger batch would keep the pages of all its rows.
            TreeBuilder::new().with_batch_size(1).as_iter(projection.clone(), &*group).map_err(damaged)
        })?;
        let mut next_cells = || {
            let record = records.next().transpose().map_err(damaged)?;
            Ok(record.map(|record| cells_of(record, &columns)))
        };
        while let Some(cells) = guarded(&mut next_cells)? {
            number += 1;
            let place = Place::Row(number);
            let bytes = cells.iter().map(|(_, cell)| cell.as_written().len()).sum();
            let row = if bytes > allowance.most_row_bytes() {
                Err(allowance.oversized_row(place, bytes)?)
            } else {
                Row::from_fields(cells).map_err(Message::from)
            };
            if sink(place, row) == ControlFlow::Break(()) {
                return Ok(());
            }
        }
    }
    Ok(())
}
