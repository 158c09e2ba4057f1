//! JSON files.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{AtomicFile, Error};

const BYTE_ORDER_MARK: &[u8] = b"\xEF\xBB\xBF";

/// Writes `value` as indented JSON, atomically.
///
/// # Errors
/// If the value cannot be serialized, or the file cannot be written.
pub fn write_json(path: &Path, value: &impl Serialize) -> Result<(), Error> {
    AtomicFile::with_json(path, value)?.commit()
}

/// Reads a JSON file, which may start with a byte-order mark.
///
/// # Errors
/// If the file cannot be read, or does not hold a `T`.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    let bytes = std::fs::read(path).map_err(Error::reading(path))?;
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| {
        let advice = if error.is_eof() { ". It is cut off: download or copy it again" } else { "" };
        Error::Malformed { path: path.into(), format: "the expected JSON", reason: format!("{error}{advice}") }
    })
}
