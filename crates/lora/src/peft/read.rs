//! Reading a PEFT folder.

use std::path::Path;

use tightfit_quant_core::ndarray::Array2;
use tightfit_store::internal::TensorFile;

use super::config::Config;
use super::{A_SUFFIX, B_SUFFIX, CONFIG_FILE, MAGNITUDES_SUFFIX, PREFIX, TensorKeys, WEIGHTS_FILE};
use crate::{Adapter, Error};

const PICKLE_FILE: &str = "adapter_model.bin";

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
    /// The number of columns of the frozen weight.
    pub inputs: usize,
    /// The number of rows of the frozen weight.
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
        let weights = folder.join(WEIGHTS_FILE);
        let pickle = folder.join(PICKLE_FILE);
        if !weights.exists() && pickle.exists() {
            return Err(Error::Pickle { path: pickle });
        }
        let file = TensorFile::open(&weights)?;
        let mut modules = Vec::new();
        for tensor in file.header().tensors() {
            let key = tensor.name();
            let module = checked_module(&file, &config, key)?;
            // A layer has several tensors, and is listed once.
            if key.ends_with(A_SUFFIX) {
                modules.push(module);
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
        let keys = TensorKeys::new(module);
        let alpha = self.config.alpha(module)?;
        let adapter = Adapter::from_matrices(self.read_matrix(&keys.a)?, self.read_matrix(&keys.b)?, alpha)?
            .with_rank_stabilized(self.config.is_rank_stabilized)
            .with_dropout(self.config.dropout)?;
        if !self.config.is_dora {
            return Ok(adapter);
        }
        let magnitudes = self.file.read_finite(self.file.tensor(&keys.magnitudes)?)?;
        adapter.with_magnitudes(magnitudes)
    }

    fn read_matrix(&self, key: &str) -> Result<Array2<f32>, Error> {
        let tensor = self.file.tensor(key)?;
        let shape = (tensor.shape()[0], tensor.shape()[1]);
        let values = self.file.read_finite(tensor)?;
        Ok(Array2::from_shape_vec(shape, values).expect("the shape was checked when the folder was opened"))
    }
}

/// The path of the layer that the tensor at `key` belongs to, unless that is no tensor of this kind of adapter.
fn module_name(key: &str, is_dora: bool) -> Option<&str> {
    let suffixes: &[&str] = if is_dora { &[A_SUFFIX, B_SUFFIX, MAGNITUDES_SUFFIX] } else { &[A_SUFFIX, B_SUFFIX] };
    let rest = key.strip_prefix(PREFIX)?;
    suffixes.iter().find_map(|suffix| rest.strip_suffix(suffix))
}

/// Describes the layer that the tensor at `key` belongs to, if all of that layer's tensors agree with the config.
fn checked_module(file: &TensorFile, config: &Config, key: &str) -> Result<PeftModule, Error> {
    let Some(name) = module_name(key, config.is_dora) else {
        return Err(file.tensor_error(key, "is not a LoRA A or B matrix, and cannot be used").into());
    };
    let keys = TensorKeys::new(name);
    let a = file.tensor(&keys.a)?;
    let b = file.tensor(&keys.b)?;
    let rank = config.rank(name)?;
    let (&[a_rank, inputs], &[outputs, b_rank]) = (a.shape(), b.shape()) else {
        return Err(file.tensor_error(key, "or its partner is not a matrix").into());
    };
    if a_rank != rank || b_rank != rank {
        let problem = format!("and its partner have ranks {a_rank} and {b_rank}, but {CONFIG_FILE} says {rank}");
        return Err(file.tensor_error(key, problem).into());
    }
    if config.is_dora && file.tensor(&keys.magnitudes)?.shape() != [outputs] {
        return Err(file.tensor_error(&keys.magnitudes, format!("must have shape [{outputs}]")).into());
    }
    if !config.targets(name)? {
        return Err(file.tensor_error(key, format!("is not among the targets in {CONFIG_FILE}")).into());
    }
    Ok(PeftModule { name: name.into(), inputs, outputs, rank })
}
