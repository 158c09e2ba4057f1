//! Writing adapters as a PEFT folder.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Map, Value, json};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, TensorInfo, TensorWriter};

use super::{CONFIG_FILE, TensorKeys, WEIGHTS_FILE};
use crate::{Adapter, Error};

/// Writes adapters, each with its layer's path in the model, as a folder that PEFT loads.
///
/// # Errors
/// The folder stays as it is if a value is not finite, a path is listed twice, or the adapters differ in their dropout
/// or their use of DoRA, which PEFT's config holds only once. A file may also fail to be written.
pub fn save_peft(folder: &Path, base_model: &str, modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    check_finite(modules)?;
    check_one_config_fits(modules)?;
    let config = AtomicFile::with_json(&folder.join(CONFIG_FILE), &config_json(base_model, modules))?;
    let path = folder.join(WEIGHTS_FILE);
    let weights = write_tensors(AtomicFile::create(&path)?, modules).map_err(FileError::writing(&path))?;
    // Both are written before either is renamed, so that a full disk leaves an older adapter whole.
    weights.commit()?;
    config.commit()?;
    Ok(())
}

fn check_finite(modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    for (name, adapter) in modules {
        if !adapter.tensors().flatten().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { module: name.as_ref().into() });
        }
    }
    Ok(())
}

/// Checks that there is an adapter, that no layer has two, and that all agree in the settings that PEFT holds once.
fn check_one_config_fits(modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    let Some((first_name, first)) = modules.first() else {
        return Err(Error::Setting { name: "the number of adapters", value: "0".into(), needed: "at least 1" });
    };
    let mut names = HashSet::new();
    for (name, adapter) in modules {
        let name = name.as_ref();
        if !names.insert(name) {
            return Err(Error::Duplicate { module: name.into() });
        }
        let mixed = |setting| Error::Mixed { setting, first: first_name.as_ref().into(), other: name.into() };
        if adapter.magnitudes().is_some() != first.magnitudes().is_some() {
            return Err(mixed("the use of DoRA".into()));
        }
        if adapter.dropout() != first.dropout() {
            return Err(mixed(format!("their dropout ({} and {})", first.dropout(), adapter.dropout())));
        }
    }
    Ok(())
}

/// The config has the first adapter's rank and alpha, and lists the layers that have others as exceptions.
fn config_json(base_model: &str, modules: &[(impl AsRef<str>, &Adapter)]) -> Value {
    let (_, first) = modules[0];
    let use_rslora = modules.iter().all(|(_, adapter)| adapter.is_rank_stabilized());
    let first_alpha = alpha_json(first, use_rslora);

    let mut rank_pattern = Map::new();
    let mut alpha_pattern = Map::new();
    for (name, adapter) in modules {
        let pattern = || format!("^{}", regex_lite::escape(name.as_ref()));
        if adapter.rank() != first.rank() {
            rank_pattern.insert(pattern(), json!(adapter.rank()));
        }
        let alpha = alpha_json(adapter, use_rslora);
        if alpha != first_alpha {
            alpha_pattern.insert(pattern(), alpha);
        }
    }
    let target_modules: Vec<&str> = modules.iter().map(|(name, _)| name.as_ref()).collect();
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": first.rank(),
        "lora_alpha": first_alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "use_dora": first.magnitudes().is_some(),
        "use_rslora": use_rslora,
        "lora_dropout": first.dropout(),
        "bias": "none",
        "inference_mode": true,
        "target_modules": target_modules,
    })
}

/// The alpha that gives `adapter` its scale in a config with this value of `use_rslora`.
fn alpha_json(adapter: &Adapter, use_rslora: bool) -> Value {
    let alpha = if use_rslora { adapter.alpha() } else { adapter.plain_alpha() };
    // Some readers insist on an integer.
    let whole = alpha as i32;
    if f64::from(whole) == alpha { json!(whole) } else { json!(alpha) }
}

fn write_tensors(file: AtomicFile, modules: &[(impl AsRef<str>, &Adapter)]) -> io::Result<AtomicFile> {
    let tensors = modules.iter().flat_map(|(name, adapter)| tensor_infos(name.as_ref(), adapter));
    let mut writer = TensorWriter::new(file, tensors, &[("format", "pt")])?;
    for (_, adapter) in modules {
        for values in adapter.tensors() {
            writer.write_all(bytemuck::cast_slice(values))?;
        }
    }
    writer.finish()
}

/// The header's entries for one adapter, in the order of [`Adapter::tensors`].
fn tensor_infos(module: &str, adapter: &Adapter) -> Vec<TensorInfo> {
    let keys = TensorKeys::new(module);
    let mut infos = vec![
        TensorInfo::new(keys.a, Dtype::F32, adapter.a().shape()),
        TensorInfo::new(keys.b, Dtype::F32, adapter.b().shape()),
    ];
    if let Some(magnitudes) = adapter.magnitudes() {
        infos.push(TensorInfo::new(keys.magnitudes, Dtype::F32, &[magnitudes.len()]));
    }
    infos
}
