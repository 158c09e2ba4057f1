//! `tightfit.json`, which tells the `tightfit` command what an adapter's base is and how it was stored in training.
//!
//! The JSON is built here because the trainer's own type for it would bring in a tokenizer.

use std::path::Path;

use candle_core::{Result, bail};
use serde_json::{Value, json};
use tightfit_quant_core::{Format, Grouping};

pub(crate) const RECORD_FILE: &str = "tightfit.json";

/// Says where the base is, for a record in `folder`. A hub id stays as it is. A local folder becomes a path relative to
/// `folder`, since people upload their adapters, and an absolute path would tell of their machine.
pub(crate) fn base_location(base_model: &str, folder: &Path) -> Result<String> {
    let base = Path::new(base_model);
    if !base.is_dir() {
        return Ok(base_model.into());
    }
    std::fs::create_dir_all(folder)?;
    let relative = match pathdiff::diff_paths(base.canonicalize()?, folder.canonicalize()?) {
        Some(path) if path.is_relative() => path,
        // If no relative path leads to the base, its name still tells the user what to look for.
        _ => base.file_name().unwrap_or_default().into(),
    };
    let parts: Vec<_> = relative.iter().map(|part| part.to_string_lossy()).collect();
    Ok(format!("./{}", parts.join("/")))
}

/// Builds the record of a base whose projections, but for `unpacked_modules`, were stored in `format`.
pub(crate) fn record_json(base_model: &str, format: Format, unpacked_modules: &[&str]) -> Result<Value> {
    let mut record = json!({
        "format_version": 2,
        "base_model": base_model,
        "quantization": null,
        "dtype": null,
        "job": {},
        "keeps_rows_whole": true,
        "is_chat": false,
        "fields": {},
        "unpacked_modules": unpacked_modules,
    });
    match format {
        Format::Quantized(scheme) => {
            if scheme.double_quant() && !matches!(scheme.grouping(), Grouping::Block(_)) {
                bail!("no options of the tightfit command give a base in {format}, so it cannot be recorded");
            }
            record["quantization"] = json!(scheme);
            record["job"]["quantization"] = json!({
                "quant": scheme.code(),
                "block_size": scheme.grouping(),
                "symmetry": scheme.symmetry(),
                "no_double_quant": !scheme.double_quant(),
            });
        }
        floats => record["dtype"] = json!(floats),
    }
    Ok(record)
}
