//! Saving adapters as a PEFT folder, with a record of how their base was stored.

use std::collections::HashSet;
use std::path::Path;

use candle_core::{Result, bail};
use candle_nn::VarMap;
use tightfit_lora::save_peft;
use tightfit_quant_core::Format;

use crate::record::{RECORD_FILE, base_location, record_json};
use crate::{QloraLinear, candle_error};

/// Writes the adapters of `layers` as a folder that PEFT and the `tightfit` command load. The command then stores the
/// base as it was in training.
///
/// `variables` is all that was trained. A layer's path in the model is that of its [`VarBuilder`](candle_nn::VarBuilder),
/// after any `base_model.model`. `unpacked_modules` are the paths of the model's other projections that were not packed
/// as these layers' weights are.
///
/// # Errors
/// If there is no layer, if the layers' weights differ in format, if one of `variables` is not an adapter's and so would
/// be lost, or if a file cannot be written.
pub fn save_adapter<'a>(
    folder: impl AsRef<Path>,
    base_model: &str,
    variables: &VarMap,
    layers: impl IntoIterator<Item = &'a QloraLinear>,
    unpacked_modules: &[&str],
) -> Result<()> {
    let folder = folder.as_ref();
    let layers = Vec::from_iter(layers);
    let format = common_format(&layers)?;
    require_only_adapters(variables, &layers)?;
    let record = record_json(&base_location(base_model, folder)?, format, unpacked_modules)?;

    let adapters: Vec<_> = layers.iter().map(|layer| layer.to_adapter()).collect::<Result<_>>()?;
    let modules: Vec<_> = layers.iter().map(|layer| layer.path()).zip(&adapters).collect();
    save_peft(folder, base_model, &modules).map_err(candle_error)?;
    tightfit_store::internal::write_json(&folder.join(RECORD_FILE), &record).map_err(candle_error)
}

/// The format that all of the layers' frozen weights are in.
fn common_format(layers: &[&QloraLinear]) -> Result<Format> {
    let Some(first) = layers.first() else { bail!("there is no adapter to save") };
    let format = first.base().weight().format();
    for other in layers {
        let other_format = other.base().weight().format();
        if other_format != format {
            bail!(
                "`{}` is {format} and `{}` {other_format}, but a base is recorded in one format",
                first.path(),
                other.path()
            );
        }
    }
    Ok(format)
}

/// Refuses a variable that belongs to none of the layers' adapters.
fn require_only_adapters(variables: &VarMap, layers: &[&QloraLinear]) -> Result<()> {
    let saved: HashSet<_> = layers.iter().flat_map(|layer| layer.tensors()).map(|tensor| tensor.id()).collect();
    let variables = variables.data().lock().map_err(candle_error)?;
    let others = variables.iter().filter(|(_, variable)| !saved.contains(&variable.id()));
    // The map has no fixed order, so the error names the first in the alphabet.
    if let Some(name) = others.map(|(name, _)| name).min() {
        bail!("`{name}` is trained, but is no part of these layers' adapters. Keep it with `VarMap::save`");
    }
    Ok(())
}
