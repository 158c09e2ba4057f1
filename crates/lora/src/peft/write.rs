//! Writing adapters as a PEFT folder.

use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tightfit_store::Error as FileError;
use tightfit_store::internal::{AtomicFile, Dtype, TensorInfo, TensorWriter};

use super::experts::{is_fused_with_another, name_in_fused_model, parameter_in_fused_model};
use super::{CONFIG_FILE, PREFIX, ROWS_SUFFIX, TensorKeys, WEIGHTS_FILE, WHOLE_SUFFIX};
use crate::shape::AdapterShape;
use crate::{Adapter, Error};

/// Writes adapters, each with its layer's path in the model, as a folder that PEFT loads.
///
/// # Errors
/// The folder stays as it is if a value is not finite, a path is listed twice, or the adapters differ in their dropout
/// or their use of DoRA, which PEFT's config holds only once. A file may also fail to be written.
pub fn save_peft(folder: &Path, base_model: &str, modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    let mut entries = Vec::new();
    for (name, adapter) in modules {
        entries.push(PeftEntry { module: name.as_ref(), shape: AdapterShape::from(*adapter), kind: PeftKind::Linear });
    }
    let mut writer = PeftWriter::create(folder, base_model, &entries)?;
    for tensor in modules.iter().flat_map(|(_, adapter)| adapter.tensors()) {
        writer.write(tensor)?;
    }
    writer.commit()
}

/// One adapter in a folder.
#[derive(Clone, Copy, Debug)]
pub struct PeftEntry<'a> {
    /// Its module's path in the model.
    pub module: &'a str,
    /// Its sizes and settings.
    pub shape: AdapterShape,
    /// What it is on.
    pub kind: PeftKind<'a>,
}

/// What an adapter is on, which decides how PEFT stores it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeftKind<'a> {
    /// It is LoRA or DoRA on a linear layer.
    Linear,
    /// It is LoRA on a router or on one projection of an expert.
    Routed,
    /// It is LoRA on an embedding.
    Embedding,
    /// It has a table's rows for these tokens.
    Rows(&'a [u32]),
    /// It has all of a table's rows.
    Whole,
}

impl PeftEntry<'_> {
    /// Its name among PEFT's targets.
    fn target(&self) -> String {
        name_in_fused_model(self.module).filter(|_| self.kind == PeftKind::Routed).unwrap_or_else(|| self.module.into())
    }

    /// A pattern for its rank or its alpha.
    fn pattern(&self) -> String {
        let name = parameter_in_fused_model(self.module).filter(|_| self.kind == PeftKind::Routed);
        format!("^{}", regex_lite::escape(name.as_deref().unwrap_or(self.module)))
    }

    /// The header's entries for it, in the order of [`Adapter::tensors`].
    fn tensor_infos(&self) -> Vec<TensorInfo> {
        let AdapterShape { inputs, outputs, rank, is_dora, .. } = self.shape;
        let info = |key, shape: &[usize]| TensorInfo::new(key, Dtype::F32, shape);
        let of_rows = |suffix| vec![info(format!("{PREFIX}{}{suffix}", self.module), &[rank, inputs])];
        match self.kind {
            PeftKind::Rows(_) => of_rows(ROWS_SUFFIX),
            PeftKind::Whole => of_rows(WHOLE_SUFFIX),
            PeftKind::Embedding => {
                let keys = TensorKeys::of_embedding(self.module);
                vec![info(keys.a, &[inputs, rank]), info(keys.b, &[rank, outputs])]
            }
            PeftKind::Linear | PeftKind::Routed => {
                let keys = TensorKeys::new(self.module);
                let matrices = [info(keys.a, &[rank, inputs]), info(keys.b, &[outputs, rank])];
                matrices.into_iter().chain(is_dora.then(|| info(keys.magnitudes, &[outputs]))).collect()
            }
        }
    }
}

/// Does what [`save_peft`] does a tensor at a time, for adapters that are not all in memory.
pub struct PeftWriter<'a> {
    config: AtomicFile,
    weights: TensorWriter<AtomicFile>,
    weights_path: PathBuf,
    /// The layer of each tensor that is still to be written, with its number of columns if it is stored transposed.
    to_come: std::vec::IntoIter<(&'a str, Option<usize>)>,
}

impl<'a> PeftWriter<'a> {
    /// Starts the files for these adapters.
    ///
    /// # Errors
    /// As [`save_peft`].
    pub fn create(folder: &Path, base_model: &str, entries: &[PeftEntry<'a>]) -> Result<Self, Error> {
        let (of_rows, low_rank): (Vec<_>, Vec<_>) = entries.iter().partition(|entry| entry.shape.replaces_rows());
        check_one_config_fits(&low_rank)?;
        let mut config = config_json(base_model, &low_rank);
        add_tables(&mut config, &of_rows);
        let config = AtomicFile::with_json(&folder.join(CONFIG_FILE), &config)?;
        let weights_path = folder.join(WEIGHTS_FILE);
        let tensors = entries.iter().flat_map(PeftEntry::tensor_infos);
        let weights = TensorWriter::new(AtomicFile::create(&weights_path)?, tensors, &[("format", "pt")])
            .map_err(FileError::writing(&weights_path))?;
        let mut to_come = Vec::new();
        for &PeftEntry { module, shape, kind } in entries {
            let columns = shape.tensor_lens().zip([shape.inputs, shape.rank, 1]).map(|(_, columns)| columns);
            to_come.extend(columns.map(|columns| (module, (kind == PeftKind::Embedding).then_some(columns))));
        }
        Ok(Self { config, weights, weights_path, to_come: to_come.into_iter() })
    }

    /// Writes the next tensor. They come adapter by adapter, each adapter's as [`Adapter::tensors`] has them.
    ///
    /// # Errors
    /// If a value is not finite, or the file cannot be written.
    pub fn write(&mut self, tensor: &[f32]) -> Result<(), Error> {
        let (module, transposed_columns) = self.to_come.next().unwrap_or_default();
        if !tensor.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite { module: module.into() });
        }
        let mut write = |values: &[f32]| self.weights.write_all(bytemuck::cast_slice(values));
        let written = match transposed_columns {
            None => write(tensor),
            Some(columns) => (0..columns)
                .try_for_each(|column| write(&Vec::from_iter(tensor[column..].iter().copied().step_by(columns)))),
        };
        Ok(written.map_err(FileError::writing(&self.weights_path))?)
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
fn check_one_config_fits(entries: &[&PeftEntry<'_>]) -> Result<(), Error> {
    let Some(&&PeftEntry { module: first_name, shape: first, .. }) = entries.first() else {
        return Err(Error::Setting { name: "the number of adapters", value: "0".into(), needed: "at least 1" });
    };
    let mut names = HashSet::new();
    for &&PeftEntry { module: name, shape: adapter, .. } in entries {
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

/// The config has the rank and alpha of the first adapter, or of the experts, and lists the layers that have others as
/// exceptions.
fn config_json(base_model: &str, entries: &[&PeftEntry<'_>]) -> Value {
    let is_routed = |entry: &&&PeftEntry<'_>| entry.kind == PeftKind::Routed;
    let has_routed = entries.iter().any(|entry| is_routed(&entry));
    let first =
        entries.iter().filter(is_routed).find(|entry| is_fused_with_another(entry.module)).unwrap_or(&entries[0]).shape;
    // PEFT doubles both the rank and the alpha of the experts' gate and up projections, which would change rsLoRA's scale.
    let use_rslora = !has_routed && entries.iter().all(|entry| entry.shape.is_rank_stabilized);
    let first_alpha = alpha_json(&first, use_rslora);

    let mut rank_pattern = Map::new();
    let mut alpha_pattern = Map::new();
    for entry in entries {
        if entry.shape.rank != first.rank {
            rank_pattern.insert(entry.pattern(), json!(entry.shape.rank));
        }
        let alpha = alpha_json(&entry.shape, use_rslora);
        if alpha != first_alpha {
            alpha_pattern.insert(entry.pattern(), alpha);
        }
    }
    let mut target_modules: Vec<String> = entries.iter().map(|entry| entry.target()).collect();
    target_modules.dedup();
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
        // PEFT refuses to load adapters on experts that have dropout.
        "lora_dropout": if has_routed { 0.0 } else { first.dropout },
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

/// Lists the tables that have trained rows in a config.
fn add_tables(config: &mut Value, entries: &[&PeftEntry<'_>]) {
    let whole: Vec<_> =
        entries.iter().filter(|entry| entry.kind == PeftKind::Whole).map(|entry| entry.module).collect();
    if !whole.is_empty() {
        config["modules_to_save"] = whole.into();
    }
    for entry in entries {
        if let PeftKind::Rows(tokens) = entry.kind {
            config["trainable_token_indices"][entry.module] = tokens.into();
        }
    }
}
