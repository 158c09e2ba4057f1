//! Parquet, the format of most of Hugging Face's data sets.

mod cells;
mod footprint;

use std::fs::File;
use std::io;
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

use super::{Columns, ReadContext, Sink, invalid_content};
use crate::Place;
use crate::data::cell::Cell;
use crate::data::row::{Row, key_of};
use crate::data::shapes::Mapping;

/// A top-level column.
struct Column<'a> {
    kind: &'a Arc<Type>,
    /// Whether it is unpacked. If not, its cells are null.
    is_read: bool,
    /// The names of a Hugging Face `ClassLabel`, which is stored as a number.
    class_names: Option<Vec<String>>,
}

pub fn read(file: File, context: &ReadContext, sink: &mut Sink<'_>) -> io::Result<()> {
    let memory = &context.memory;
    let footer_bytes = footprint::reserve_for_footer(&file, memory)?;
    let reader = open(&file)?;
    let metadata = reader.metadata().file_metadata();
    let columns = columns(metadata, context)?;
    let projection = projection(&columns)?;
    // A nested column is stored as several leaves.
    let schema = metadata.schema_descr();
    let leaves: Vec<usize> =
        (0..schema.num_columns()).filter(|&leaf| columns[schema.get_column_root_idx(leaf)].is_read).collect();

    let mut number = 0;
    for group in 0..reader.num_row_groups() {
        let mut records = catch_panic(|| {
            let group = reader.get_row_group(group).map_err(damaged)?;
            footprint::reserve_for_group(&file, &*group, &leaves, footer_bytes, memory)?;
            // A larger batch would keep the pages of all its rows.
            TreeBuilder::new().with_batch_size(1).as_iter(projection.clone(), &*group).map_err(damaged)
        })?;
        let mut next_fields = || {
            let record = records.next().transpose().map_err(damaged)?;
            Ok(record.map(|record| fields_of(record, &columns)))
        };
        while let Some(fields) = catch_panic(&mut next_fields)? {
            number += 1;
            let place = Place::Row(number);
            let bytes = fields.iter().map(|(_, cell)| cell.as_written().len()).sum();
            let row = if bytes > memory.most_row_bytes() {
                Err(memory.skip_oversized_row(place, bytes)?)
            } else {
                Row::from_fields(fields).map_err(Message::from)
            };
            if sink(place, row).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Parses the footer, without its statistics, which are never needed.
fn open(file: &File) -> io::Result<SerializedFileReader<File>> {
    let options = ReadOptionsBuilder::new()
        .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
        .build();
    catch_panic(|| SerializedFileReader::new_with_options(file.try_clone()?, options).map_err(damaged))
}

fn columns<'a>(metadata: &'a FileMetaData, context: &ReadContext) -> io::Result<Vec<Column<'a>>> {
    let hugging_face = hugging_face_metadata(metadata).unwrap_or_default();
    let features = &hugging_face["info"]["features"];
    let kinds = metadata.schema().get_fields();
    let names = Row::from_names(kinds.iter().map(|kind| kind.name())).map_err(invalid_content)?;
    let is_needed = Mapping::columns_needed(&names, &context.fields);
    let column = |kind: &'a Arc<Type>| Column {
        kind,
        is_read: context.columns == Columns::All || is_needed(&key_of(kind.name())),
        class_names: serde_json::from_value(features[kind.name()]["names"].clone()).ok(),
    };
    Ok(kinds.iter().map(column).collect())
}

/// The description of the columns that Hugging Face's `datasets` stores in the footer.
fn hugging_face_metadata(metadata: &FileMetaData) -> Option<Value> {
    let entry = metadata.key_value_metadata()?.iter().find(|entry| entry.key == "huggingface")?;
    serde_json::from_str(entry.value.as_deref()?).ok()
}

/// The schema of the columns that are read.
fn projection(columns: &[Column<'_>]) -> io::Result<Arc<SchemaDescriptor>> {
    let kinds = columns.iter().filter(|column| column.is_read).map(|column| column.kind.clone()).collect();
    let group = Type::group_type_builder("row").with_fields(kinds).build().map_err(damaged)?;
    Ok(Arc::new(SchemaDescriptor::new(Arc::new(group))))
}

/// Each column's name and cell. `record` has values only for the columns that are read.
fn fields_of(record: parquet::record::Row, columns: &[Column<'_>]) -> Vec<(String, Cell)> {
    let mut values = record.into_columns().into_iter();
    let mut fields = Vec::with_capacity(columns.len());
    for column in columns {
        let mut cell = Cell::Null;
        if column.is_read
            && let Some((_, value)) = values.next()
        {
            cell = cells::to_cell(value, column.kind);
        }
        if let Some(class_names) = &column.class_names {
            cell = with_class_name(cell, class_names);
        }
        fields.push((column.kind.name().to_owned(), cell));
    }
    fields
}

/// Replaces a class's number with its name. A number that has none, such as -1 for a row with no class, becomes null.
fn with_class_name(cell: Cell, class_names: &[String]) -> Cell {
    let Cell::Json(json) = &cell else { return cell };
    let Ok(number) = json.parse::<i64>() else { return cell };
    let name = usize::try_from(number).ok().and_then(|class| class_names.get(class));
    name.cloned().map_or(Cell::Null, Cell::Text)
}

fn damaged(error: ParquetError) -> io::Error {
    // The library's message may quote all of a value's bytes, so it is cut short.
    invalid_content(format!("it cannot be read as Parquet: {:.200}", error.to_string()))
}

/// Runs a call into the library, which panics on some types of column and on some damage.
fn catch_panic<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(invalid_content("it is damaged, or has a type of column that is not supported")))
}
