//! JSON files.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{AtomicFile, Error};

/// Writes `value` as indented JSON, atomically.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    AtomicFile::with_json(path, value)?.commit()
}

/// Reads a JSON file, which may start with a byte-order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = std::fs::read(path).map_err(Error::reading(path))?;
    serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes)).map_err(|error| {
        let advice = if error.is_eof() { ". It is cut off: download or copy it again" } else { "" };
        Error::Malformed { path: path.into(), format: "the expected JSON", reason: format!("{error}{advice}") }
    })
}
