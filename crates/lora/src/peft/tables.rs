//! Tensors of an adapter's file that take the place of a weight, or of some of its rows.

use tightfit_quant_core::ndarray::Axis;
use tightfit_store::internal::TensorFile;

use super::config::Config;
use super::read::read_matrix;
use super::{CONFIG_FILE, PREFIX, ROWS_SUFFIX, WHOLE_SUFFIX};
use crate::{Adapter, Error};

/// The paths under which PEFT's wrappers keep the module that they wrap.
const WRAPPED: [&str; 3] = [".token_adapter.base_layer", ".base_layer", ".original_module"];

/// One such tensor.
#[derive(Clone, Debug)]
pub struct PeftTable {
    /// The path of its module in the model.
    pub module: String,
    /// Its name in the file.
    pub key: String,
    /// Its shape there.
    pub shape: Vec<usize>,
    /// What it is.
    pub kind: PeftTableKind,
}

/// The kinds of [`PeftTable`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PeftTableKind {
    /// The trained rows of these tokens, in this order.
    Rows(Vec<u32>),
    /// A weight that was trained whole.
    Whole,
    /// A weight that was frozen. PEFT saves a table that has LoRA, or has been given more rows.
    Frozen,
}

impl PeftTable {
    /// Describes the tensor at `key`, if it is one of these.
    pub(super) fn find(file: &TensorFile, config: &Config, key: &str) -> Result<Option<Self>, Error> {
        let shape = file.tensor(key)?.shape().to_vec();
        let path = key.strip_prefix(PREFIX).unwrap_or_default();
        if let Some(module) = path.strip_suffix(ROWS_SUFFIX) {
            let Some(tokens) = config.tokens(module).filter(|tokens| shape.len() == 2 && shape[0] == tokens.len())
            else {
                return Err(file
                    .tensor_error(key, format!("must have a row for each of its tokens in {CONFIG_FILE}"))
                    .into());
            };
            return Ok(Some(Self {
                module: module.into(),
                key: key.into(),
                shape,
                kind: PeftTableKind::Rows(tokens.into()),
            }));
        }
        let Some(module) = path.strip_suffix(WHOLE_SUFFIX).filter(|module| !module.contains(".lora_")) else {
            return Ok(None);
        };
        let (module, kind) = match WRAPPED.iter().find_map(|wrapped| module.strip_suffix(wrapped)) {
            None if config.saves(module) => (module, PeftTableKind::Whole),
            inner => (inner.unwrap_or(module), PeftTableKind::Frozen),
        };
        Ok(Some(Self { module: module.into(), key: key.into(), shape, kind }))
    }

    /// Reads it as an adapter of rows, which are in the order of their tokens' ids.
    pub(super) fn read(&self, file: &TensorFile) -> Result<Adapter, Error> {
        let rows = read_matrix(file, &self.key)?;
        let PeftTableKind::Rows(tokens) = &self.kind else { return Adapter::of_rows(rows) };
        let mut order = Vec::from_iter(0..tokens.len());
        order.sort_by_key(|&row| tokens[row]);
        Adapter::of_rows(rows.select(Axis(0), &order))
    }
}
