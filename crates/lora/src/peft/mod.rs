//! PEFT's adapter folders.

mod config;
mod pattern;

use std::io::Write;
use std::path::Path;

use tightfit_quant_core::ndarray::Array2;
use tightfit_store::{AtomicFile, Dtype, Error as FileError, TensorFile, TensorInfo, TensorWriter};

use crate::{Adapter, Error};
use config::Config;

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";
const SUFFIXES: [&str; 3] = [".lora_A.weight", ".lora_B.weight", ".lora_magnitude_vector"];

fn keys(module: &str) -> [String; 3] {
    SUFFIXES.map(|suffix| format!("{PREFIX}{module}{suffix}"))
}

/// An adapter folder whose settings and shapes have been read and checked. Matrices are read on request.
#[derive(Debug)]
pub struct PeftAdapter {
    config: Config,
    file: TensorFile,
    modules: Vec<PeftModule>,
}

/// One adapted layer of a [`PeftAdapter`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeftModule {
    /// Its path in the model, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    /// Columns of the frozen weight.
    pub inputs: usize,
    /// Rows of the frozen weight.
    pub outputs: usize,
    /// The adapter's rank.
    pub rank: usize,
}

impl PeftAdapter {
    /// Opens a folder.
    ///
    /// # Errors
    /// If a file is missing or damaged. A setting or tensor that would change the result and is not implemented is
    /// refused by name.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let config = Config::read(&folder.join(CONFIG_FILE))?;
        let (weights, pickle) = (folder.join(WEIGHTS_FILE), folder.join("adapter_model.bin"));
        if !weights.exists() && pickle.exists() {
            return Err(Error::Pickle { path: pickle });
        }
        let file = TensorFile::open(&weights)?;
        let mut modules = Vec::new();
        for tensor in file.header().tensors() {
            let key = tensor.name();
            let suffixes = &SUFFIXES[..2 + usize::from(config.is_dora)];
            let name = suffixes.iter().find_map(|suffix| key.strip_prefix(PREFIX)?.strip_suffix(suffix));
            let name = name.ok_or_else(|| file.tensor_error(key, "is not a LoRA A or B matrix, and cannot be used"))?;
            let [a, b, magnitudes] = keys(name).map(|key| file.tensor(&key));
            let (a, b, rank) = (a?, b?, config.rank(name)?);
            let (&[a_rank, inputs], &[outputs, b_rank]) = (a.shape(), b.shape()) else {
                return Err(file.tensor_error(key, "or its partner is not a matrix").into());
            };
            if (a_rank, b_rank) != (rank, rank) {
                let problem =
                    format!("and its partner have ranks {a_rank} and {b_rank}, but {CONFIG_FILE} says {rank}");
                return Err(file.tensor_error(key, problem).into());
            }
            if config.is_dora && magnitudes?.shape() != [outputs] {
                return Err(file.tensor_error(&keys(name)[2], format!("must have shape [{outputs}]")).into());
            }
            if !config.targets(name)? {
                return Err(file.tensor_error(key, format!("is not among the targets in {CONFIG_FILE}")).into());
            }
            if key == a.name() {
                modules.push(PeftModule { name: name.into(), inputs, outputs, rank });
            }
        }
        Ok(Self { config, file, modules })
    }

    /// The model that it was trained on, if recorded.
    pub fn base_model(&self) -> Option<&str> {
        self.config.base_model.as_deref()
    }

    /// The layers that it has matrices for.
    pub fn modules(&self) -> &[PeftModule] {
        &self.modules
    }

    /// Whether its settings call for an adapter on the linear layer at `module`.
    pub fn targets(&self, module: &str) -> bool {
        // If a pattern cannot decide, a caller should miss the layer's matrices rather than run without them.
        self.config.targets(module).unwrap_or(true)
    }

    /// Reads the adapter of the layer at `module`.
    ///
    /// # Errors
    /// If it has none, or its values cannot be read or are not finite.
    pub fn read(&self, module: &str) -> Result<Adapter, Error> {
        let [a, b, magnitudes] = keys(module);
        let [a, b] = [a, b].map(|key| {
            let tensor = self.file.tensor(&key)?;
            let shape = (tensor.shape()[0], tensor.shape()[1]);
            Ok::<_, Error>(Array2::from_shape_vec(shape, self.file.read_finite(tensor)?).expect("checked when opened"))
        });
        let adapter = Adapter::from_matrices(a?, b?, self.config.alpha(module)?)?;
        let adapter = adapter.with_rank_stabilized(self.config.rank_stabilized).with_dropout(self.config.dropout)?;
        if !self.config.is_dora {
            return Ok(adapter);
        }
        adapter.with_magnitudes(self.file.read_finite(self.file.tensor(&magnitudes)?)?)
    }
}

/// Writes adapters, each with its layer's path in the model, as a folder that PEFT loads.
///
/// # Errors
/// The folder stays as it is if a value is not finite, a path is listed twice, or the adapters differ in their dropout
/// or their use of DoRA, which PEFT's config holds only once. A file may also fail to be written.
pub fn save_peft(folder: &Path, base_model: &str, modules: &[(impl AsRef<str>, &Adapter)]) -> Result<(), Error> {
    let modules = || modules.iter().map(|(name, adapter)| (name.as_ref(), *adapter));
    let is_finite = |adapter: &Adapter| adapter.tensors().flatten().all(|value| value.is_finite());
    if let Some((name, _)) = modules().find(|(_, adapter)| !is_finite(adapter)) {
        return Err(Error::NotFinite { module: name.into() });
    }
    let config = AtomicFile::with_json(&folder.join(CONFIG_FILE), &config::describe(base_model, modules())?)?;

    let path = folder.join(WEIGHTS_FILE);
    let tensors = modules().flat_map(|(name, adapter)| {
        let shapes = [adapter.a().shape().to_vec(), adapter.b().shape().to_vec(), vec![adapter.b().nrows()]];
        let tensors = keys(name).into_iter().zip(shapes).take(adapter.tensors().count());
        tensors.map(|(key, shape)| TensorInfo::new(key, Dtype::F32, &shape))
    });
    let weights = TensorWriter::new(AtomicFile::create(&path)?, tensors, &[("format", "pt")]).and_then(|mut writer| {
        for values in modules().flat_map(|(_, adapter)| adapter.tensors()) {
            writer.write_all(bytemuck::cast_slice(values))?;
        }
        writer.finish()
    });
    // Both are written before either is renamed, so that a full disk leaves an older adapter whole.
    weights.map_err(FileError::writing(&path))?.commit()?;
    Ok(config.commit()?)
}
