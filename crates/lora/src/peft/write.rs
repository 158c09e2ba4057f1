//! Writing adapters as a PEFT folder.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, TensorInfo, TensorWriter};

use super::{CONFIG_FILE, TensorKeys, WEIGHTS_FILE};
use crate::shape::AdapterShape;
use crate::{Adapter, Error};

/// Writes adapters, each with its layer's path in the model, as a folder that PEFT loads.
///
/// # Errors
/// The folder stays as it is if a value is not finite, a path is listed twice, or the adapters differ in their dropout
/// or their use of DoRA, which PEFT's config holds only once. A file may also fail to be written.
pub fn save_peft(folder: &Path, base_model: &str, modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    let shapes: Vec<_> = modules.iter().map(|(name, adapter)| (name.as_ref(), AdapterShape::from(*adapter))).collect();
    let mut writer = PeftWriter::create(folder, base_model, &shapes)?;
    for tensor in modules.iter().flat_map(|(_, adapter)| adapter.tensors()) {
        writer.write(tensor)?;
    }
    writer.commit()
}

/// Does what [`save_peft`] does a tensor at a time, for adapters that are not all in memory.
pub struct PeftWriter<'a> {
    config: AtomicFile,
    weights: TensorWriter<AtomicFile>,
    weights_path: PathBuf,
    /// The layer of each tensor that is still to be written.
    modules_to_come: std::vec::IntoIter<&'a str>,
}

impl<'a> PeftWriter<'a> {
    /// Starts the files for adapters of these shapes, each with its layer's path in the model.
    ///
    /// # Errors
    /// As [`save_peft`].
    pub fn create(folder: &Path, base_model: &str, modules: &[(&'a str, AdapterShape)]) -> Result<Self, Error> {
        check_one_config_fits(modules)?;
        let config = AtomicFile::with_json(&folder.join(CONFIG_FILE), &config_json(base_model, modules))?;
        let weights_path = folder.join(WEIGHTS_FILE);
        let tensors = modules.iter().flat_map(|(name, shape)| tensor_infos(name, shape));
        let weights = TensorWriter::new(AtomicFile::create(&weights_path)?, tensors, &[("format", "pt")])
            .map_err(FileError::writing(&weights_path))?;
        let names: Vec<_> = modules.iter().flat_map(|&(name, shape)| shape.tensor_lens().map(move |_| name)).collect();
        Ok(Self { config, weights, weights_path, modules_to_come: names.into_iter() })
    }

    /// Writes the next tensor. They come adapter by adapter, each adapter's as [`Adapter::tensors`] has them.
    ///
    /// # Errors
    /// If a value is not finite, or the file cannot be written.
    pub fn write(&mut self, tensor: &[f32]) -> Result<(), Error> {
        let module = self.modules_to_come.next().unwrap_or_default();
        if !tensor.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { module: module.into() });
        }
        Ok(self.weights.write_all(bytemuck::cast_slice(tensor)).map_err(FileError::writing(&self.weights_path))?)
    }

    /// Puts the files in place. Until then, the folder is as it was.
    ///
    /// # Errors
    /// If a tensor is missing, or a file cannot be written.
    pub fn commit(self) -> Result<(), Error> {
        let weights = self.weights.finish().map_err(FileError::writing(&self.weights_path))?;
        // Both are written before either is renamed, so that a full disk leaves an older adapter whole.
        weights.commit()?;
        Ok(self.config.commit()?)
    }
}

/// Checks that there is an adapter, that no layer has two, and that all agree in the settings that PEFT holds once.
fn check_one_config_fits(modules: &[(&str, AdapterShape)]) -> Result<(), Error> {
    let Some(&(first_name, first)) = modules.first() else {
        return Err(Error::Setting { name: "the number of adapters", value: "0".into(), needed: "at least 1" });
    };
    let mut names = HashSet::new();
    for &(name, adapter) in modules {
        if !names.insert(name) {
            return Err(Error::Duplicate { module: name.into() });
        }
        let mixed = |setting| Error::Mixed { setting, first: first_name.into(), other: name.into() };
        if adapter.is_dora != first.is_dora {
            return Err(mixed("the use of DoRA".into()));
        }
        if adapter.dropout != first.dropout {
            return Err(mixed(format!("their dropout ({} and {})", first.dropout, adapter.dropout)));
        }
    }
    Ok(())
}

/// The config has the first adapter's rank and alpha, and lists the layers that have others as exceptions.
fn config_json(base_model: &str, modules: &[(&str, AdapterShape)]) -> Value {
    let (_, first) = modules[0];
    let use_rslora = modules.iter().all(|(_, adapter)| adapter.is_rank_stabilized);
    let first_alpha = alpha_json(&first, use_rslora);

    let mut rank_pattern = Map::new();
    let mut alpha_pattern = Map::new();
    for (name, adapter) in modules {
        let pattern = || format!("^{}", regex_lite::escape(name));
        if adapter.rank != first.rank {
            rank_pattern.insert(pattern(), json!(adapter.rank));
        }
        let alpha = alpha_json(adapter, use_rslora);
        if alpha != first_alpha {
            alpha_pattern.insert(pattern(), alpha);
        }
    }
    let target_modules: Vec<&str> = modules.iter().map(|&(name, _)| name).collect();
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": first.rank,
        "lora_alpha": first_alpha,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "use_dora": first.is_dora,
        "use_rslora": use_rslora,
        "lora_dropout": first.dropout,
        "bias": "none",
        "inference_mode": true,
        "target_modules": target_modules,
    })
}

/// The alpha that gives `adapter` its scale in a config with this value of `use_rslora`.
fn alpha_json(adapter: &AdapterShape, use_rslora: bool) -> Value {
    let alpha = if use_rslora { adapter.alpha } else { adapter.plain_alpha() };
    // Some readers insist on an integer.
    let whole = alpha as i32;
    if f64::from(whole) == alpha { json!(whole) } else { json!(alpha) }
}

/// The header's entries for one adapter, in the order of [`Adapter::tensors`].
fn tensor_infos(module: &str, adapter: &AdapterShape) -> Vec<TensorInfo> {
    let keys = TensorKeys::new(module);
    let mut infos = vec![
        TensorInfo::new(keys.a, Dtype::F32, &[adapter.rank, adapter.inputs]),
        TensorInfo::new(keys.b, Dtype::F32, &[adapter.outputs, adapter.rank]),
    ];
    if adapter.is_dora {
        infos.push(TensorInfo::new(keys.magnitudes, Dtype::F32, &[adapter.outputs]));
    }
    infos
}
