//! Parquet, as Hugging Face's data sets come.

use std::fs::File;

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;

use super::Sink;
use super::lines::{MOST_ROW_BYTES, TOO_LONG};
use crate::Place;
use crate::data::row::Row;

pub(super) fn read(file: File, sink: &mut Sink<'_>) -> Result<(), String> {
    let damaged = |error| format!("it cannot be read as Parquet: {error}");
    let reader = SerializedFileReader::new(file).map_err(damaged)?;
    let entries = reader.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let described = entries
        .filter(|entry| entry.key == "huggingface")
        .find_map(|entry| serde_json::from_str(entry.value.as_ref()?).ok());
    let described: Value = described.unwrap_or_default();
    // A class is stored as a number, and its name beside the data. -1 is a row that has none.
    let named =
        |name: &str, value: Value| match (described["info"]["features"][name]["names"].as_array(), value.as_i64()) {
            (Some(names), Some(class)) => {
                usize::try_from(class).ok().and_then(|class| names.get(class).cloned()).unwrap_or_default()
            }
            _ => value,
        };
    let mut rows = reader.get_row_iter(None).map_err(damaged)?;
    for number in 1.. {
        // The library panics on some types and on some damage.
        let next = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| rows.next()));
        let Some(row) = next.map_err(|_| "it is damaged, or has a type of column that is not supported")? else {
            break;
        };
        let row = row.map_err(damaged)?;
        let fields: Vec<_> =
            row.get_column_iter().map(|(name, field)| (name.clone(), named(name, field.to_json_value()))).collect();
        let is_long =
            fields.iter().filter_map(|(_, value)| value.as_str()).map(str::len).sum::<usize>() > MOST_ROW_BYTES;
        if sink(Place::Row(number), if is_long { Err(TOO_LONG.into()) } else { Row::from_fields(fields) }).is_break() {
            break;
        }
    }
    Ok(())
}
