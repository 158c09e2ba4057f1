//! Reading a PEFT folder.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tightfit_quant_core::ndarray::Array2;
use tightfit_store::internal::TensorFile;

use super::config::Config;
use super::experts::{Share, shares, wrapped_experts};
use super::{
    A_SUFFIX, B_SUFFIX, CONFIG_FILE, EMBEDDING_SUFFIXES, MAGNITUDES_SUFFIX, PREFIX, PeftTable, TensorKeys, WEIGHTS_FILE,
};
use crate::{Adapter, Error};

const PICKLE_FILE: &str = "adapter_model.bin";

/// An adapter folder whose settings and shapes have been read and checked. Matrices are read on request.
#[derive(Debug)]
pub struct PeftAdapter {
    config: Config,
    file: Arc<TensorFile>,
    modules: Vec<PeftModule>,
    /// How the modules are stored that are not plain linear layers.
    layouts: HashMap<String, Layout>,
    tables: Vec<PeftTable>,
    /// The adapter on a stack of experts that was read last, by its wrapper's path. Its shares are read one after another.
    latest_stack: Mutex<Option<(String, [Array2<f32>; 2])>>,
}

#[derive(Debug)]
enum Layout {
    Embedding,
    Expert(Share),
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
        Self::open_some(folder, false)
    }

    /// Like [`open`](Self::open), for a caller that also takes adapters on embeddings and experts, and looks at the
    /// [`tables`](Self::tables).
    #[doc(hidden)]
    pub fn open_whole(folder: &Path) -> Result<Self, Error> {
        Self::open_some(folder, true)
    }

    fn open_some(folder: &Path, whole: bool) -> Result<Self, Error> {
        let config = Config::read(&folder.join(CONFIG_FILE), whole)?;
        let weights = folder.join(WEIGHTS_FILE);
        let pickle = folder.join(PICKLE_FILE);
        if !weights.exists() && pickle.exists() {
            return Err(Error::Pickle { path: pickle });
        }
        let file = Arc::new(TensorFile::open(&weights)?);
        let (modules, layouts, tables, latest_stack) = Default::default();
        let mut adapter = Self { config, file: file.clone(), modules, layouts, tables, latest_stack };
        for key in file.header().tensors().iter().map(|tensor| tensor.name()) {
            if !(whole && adapter.list_unless_linear(key)?) {
                adapter.list_linear(key)?;
            }
        }
        Ok(adapter)
    }

    /// Checks the linear layer that the tensor at `key` belongs to. A layer has several tensors, and is listed once.
    fn list_linear(&mut self, key: &str) -> Result<(), Error> {
        let Some(name) = module_name(key, self.config.is_dora) else {
            return Err(self.file.tensor_error(key, "is not a LoRA A or B matrix, and cannot be used").into());
        };
        let module = self.checked_module(name, key, false)?;
        self.modules.extend(key.ends_with(A_SUFFIX).then_some(module));
        Ok(())
    }

    /// Does so for a tensor of any other kind. Returns false if it is none.
    fn list_unless_linear(&mut self, key: &str) -> Result<bool, Error> {
        let path = key.strip_prefix(PREFIX).unwrap_or_default();
        if let Some(name) = EMBEDDING_SUFFIXES.iter().find_map(|suffix| path.strip_suffix(suffix)) {
            let module = self.checked_module(name, key, true)?;
            self.modules.extend(self.layouts.insert(name.into(), Layout::Embedding).is_none().then_some(module));
        } else if let Some(wrapper) = module_name(key, false)
            && let Some(experts) = wrapped_experts(wrapper)
        {
            for (module, share) in shares(&self.file, &self.config, wrapper, experts)? {
                self.modules.extend(
                    self.layouts.insert(module.name.clone(), Layout::Expert(share)).is_none().then_some(module),
                );
            }
        } else if let Some(table) = PeftTable::find(&self.file, &self.config, key)? {
            self.tables.push(table);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Describes the layer `name`, which the tensor at `key` belongs to, if all of its tensors agree with the config.
    fn checked_module(&self, name: &str, key: &str, is_embedding: bool) -> Result<PeftModule, Error> {
        let Self { file, config, .. } = self;
        let keys = if is_embedding { TensorKeys::of_embedding(name) } else { TensorKeys::new(name) };
        let shape = |key: &str| match *file.tensor(key)?.shape() {
            [rows, columns] => Ok(if is_embedding { [columns, rows] } else { [rows, columns] }),
            _ => Err(file.tensor_error(key, "is not a matrix")),
        };
        let ([a_rank, inputs], [outputs, b_rank]) = (shape(&keys.a)?, shape(&keys.b)?);
        let rank = config.rank(name)?;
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
        let layout = self.layouts.get(module);
        let ([a, b], alpha) = match layout {
            None => (self.read_pair(&TensorKeys::new(module))?, self.config.alpha(module)?),
            Some(Layout::Embedding) => (
                self.read_pair(&TensorKeys::of_embedding(module))?.map(Array2::reversed_axes),
                self.config.alpha(module)?,
            ),
            Some(Layout::Expert(share)) => (self.read_share(share)?, self.config.alpha(&share.parameter)?),
        };
        let adapter = Adapter::from_matrices(a, b, alpha)?
            .with_rank_stabilized(self.config.is_rank_stabilized)
            .with_dropout(self.config.dropout)?;
        if !self.config.is_dora {
            return Ok(adapter);
        }
        let magnitudes = self.file.read_finite(self.file.tensor(&TensorKeys::new(module).magnitudes)?)?;
        adapter.with_magnitudes(magnitudes)
    }

    fn read_pair(&self, keys: &TensorKeys) -> Result<[Array2<f32>; 2], Error> {
        Ok([read_matrix(&self.file, &keys.a)?, read_matrix(&self.file, &keys.b)?])
    }

    fn read_share(&self, share: &Share) -> Result<[Array2<f32>; 2], Error> {
        let mut latest = self.latest_stack.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, [a, b]) = match latest.take().filter(|(wrapper, _)| *wrapper == share.wrapper) {
            Some(stack) => latest.insert(stack),
            None => latest.insert((share.wrapper.clone(), self.read_pair(&TensorKeys::new(&share.wrapper))?)),
        };
        Ok(share.matrices(a.view(), b.view()))
    }

    /// Its tensors that take the place of a weight, or of some of its rows.
    #[doc(hidden)]
    pub fn tables(&self) -> &[PeftTable] {
        &self.tables
    }

    /// Reads one of its tables as an adapter [of rows](Adapter::of_rows).
    #[doc(hidden)]
    pub fn read_table(&self, table: &PeftTable) -> Result<Adapter, Error> {
        table.read(&self.file)
    }

    /// The file of its tensors.
    #[doc(hidden)]
    pub fn file(&self) -> &Arc<TensorFile> {
        &self.file
    }
}

pub(super) fn read_matrix(file: &TensorFile, key: &str) -> Result<Array2<f32>, Error> {
    let tensor = file.tensor(key)?;
    let &[rows, columns] = tensor.shape() else { return Err(file.tensor_error(key, "is not a matrix").into()) };
    Ok(Array2::from_shape_vec((rows, columns), file.read_finite(tensor)?).expect("it has a value for each place"))
}

/// The path of the layer that the tensor at `key` belongs to, unless that is no tensor of this kind of adapter.
fn module_name(key: &str, is_dora: bool) -> Option<&str> {
    let suffixes: &[&str] = if is_dora { &[A_SUFFIX, B_SUFFIX, MAGNITUDES_SUFFIX] } else { &[A_SUFFIX, B_SUFFIX] };
    let rest = key.strip_prefix(PREFIX)?;
    suffixes.iter().find_map(|suffix| rest.strip_suffix(suffix))
}
