//! Adapters as a PEFT folder, with a record of how their base was stored.

use std::collections::HashSet;
use std::path::Path;

use candle_core::{Result, bail};
use candle_nn::VarMap;
use serde_json::{Value, json};
use tightfit_lora::save_peft;
use tightfit_quant_core::{Format, Grouping};

use crate::{QloraLinear, failure};

const RECORD_FILE: &str = "tightfit.json";

/// A hub id as it is, and a folder as the way to it from the output, which people upload.
fn base_location(base_model: &str, folder: &Path) -> Result<String> {
    let base = Path::new(base_model);
    if !base.is_dir() {
        return Ok(base_model.into());
    }
    std::fs::create_dir_all(folder)?;
    let way = pathdiff::diff_paths(base.canonicalize()?, folder.canonicalize()?).filter(|way| way.is_relative());
    // With no way to the base, its name still tells the user what to look for.
    let way = way.unwrap_or_else(|| base.file_name().unwrap_or_default().into());
    let parts: Vec<_> = way.iter().map(|part| part.to_string_lossy()).collect();
    Ok(format!("./{}", parts.join("/")))
}

/// The record that the `tightfit` command reads. Its own type would bring in a tokenizer.
fn record(base_model: &str, format: Format, unpacked_modules: &[&str]) -> Result<Value> {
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

/// Writes the adapters of `layers` as a folder that PEFT and the `tightfit` command load. The command then stores the
/// base as it was in training.
///
/// `variables` is all that was trained. A layer's path in the model is that of its [`VarBuilder`](candle_nn::VarBuilder),
/// after any `base_model.model`. `unpacked_modules` are the paths of the model's other projections that were not packed
/// as these layers' weights are.
///
/// # Errors
///
/// If `variables` holds any that is not an adapter's, as that would be lost; if the layers' weights differ in format;
/// or if a file cannot be written.
pub fn save_adapter<'a>(
    folder: impl AsRef<Path>,
    base_model: &str,
    variables: &VarMap,
    layers: impl IntoIterator<Item = &'a QloraLinear>,
    unpacked_modules: &[&str],
) -> Result<()> {
    let folder = folder.as_ref();
    let layers = Vec::from_iter(layers);
    let Some(first) = layers.first() else { bail!("there is no adapter to save") };
    let format = first.base().weight().format();
    if let Some(other) = layers.iter().find(|layer| layer.base().weight().format() != format) {
        let other_format = other.base().weight().format();
        bail!(
            "`{}` is {format} and `{}` {other_format}, but a base is recorded in one format",
            first.path(),
            other.path()
        );
    }
    let saved: HashSet<_> = layers.iter().flat_map(|layer| layer.tensors()).map(|tensor| tensor.id()).collect();
    let variables = variables.data().lock().map_err(failure)?;
    let others = variables.iter().filter(|(_, variable)| !saved.contains(&variable.id()));
    if let Some(name) = others.map(|(name, _)| name).min() {
        bail!("`{name}` is trained, but is no part of these layers' adapters. Keep it with `VarMap::save`");
    }
    let record = record(&base_location(base_model, folder)?, format, unpacked_modules)?;
    let adapters: Vec<_> = layers.iter().map(|layer| layer.to_adapter()).collect::<Result<_>>()?;
    let named: Vec<_> = layers.iter().map(|layer| layer.path()).zip(&adapters).collect();
    save_peft(folder, base_model, &named).map_err(failure)?;
    tightfit_store::write_json(&folder.join(RECORD_FILE), &record).map_err(failure)
}
