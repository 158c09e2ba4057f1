//! The adapters that a run starts with.

use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::Checkpoint;
use tightfit_model::internal::{Slot, TableAdapter, TensorSpec, WeightSource};
use tightfit_planner::Method;
use tightfit_planner::internal::Recipe;
use tightfit_quant_core::internal::zero_matrix;
use tightfit_quant_core::{Error as TensorError, Random, Scratch};
use tightfit_transformer::internal::{AdapterStore, Adapters};

use super::stored::StoredAdapters;
use crate::output::ADAPTER_WEIGHTS_FILE;
use crate::{Error, checksum};

/// The adapters in the folder `start` if there is one, and otherwise new ones. If the recipe streams them, they go into
/// nameless files in `folder` one by one.
pub(crate) fn starting_adapters(
    checkpoint: &Checkpoint,
    recipe: &Recipe<'_>,
    seed: u64,
    weights: &mut dyn WeightSource,
    start: Option<&Path>,
    folder: &Path,
) -> Result<AdapterStore, Error> {
    let architecture = checkpoint.architecture();
    let mut adapters = if recipe.tactics.streamed_adapters {
        AdapterStore::streamed(architecture, folder)
    } else {
        Adapters::new(architecture).into()
    };
    let stored = start.map(|start| StoredAdapters::open(start, architecture)).transpose()?;
    let mut maker = AdapterMaker { checkpoint, recipe, seed, weights, scratch: None };
    for &(spec, rank, alpha) in &recipe.adapted {
        let adapter = match stored.as_ref().map(|stored| stored.read(spec.slot)).transpose()?.flatten() {
            Some(adapter) => adapter,
            None => maker.new_adapter(spec, rank, alpha)?,
        };
        TensorError::check_shape("the rank of a starting adapter", &[adapter.rank()], &[rank])?;
        adapters.push(spec.slot, adapter.with_dropout(recipe.job.dropout)?)?;
    }
    Ok(adapters)
}

/// What the adapters in `folder` are recognised by.
pub(crate) fn adapter_fingerprint(folder: &Path) -> Result<u64, Error> {
    let path = folder.join(ADAPTER_WEIGHTS_FILE);
    Ok(checksum::of_file(&path).map_err(tightfit_store::Error::reading(&path))?)
}

/// Makes adapters that change nothing yet.
struct AdapterMaker<'a> {
    checkpoint: &'a Checkpoint,
    recipe: &'a Recipe<'a>,
    seed: u64,
    weights: &'a mut dyn WeightSource,
    /// Only LoftQ and DoRA start from the weights, and need memory to multiply them.
    scratch: Option<Scratch>,
}

impl AdapterMaker<'_> {
    fn new_adapter(&mut self, spec: &TensorSpec, rank: usize, alpha: f64) -> Result<Adapter, Error> {
        let job = &self.recipe.job;
        let (outputs, inputs) = spec.matrix_shape();
        match self.checkpoint.architecture().as_ref().table_adapter(spec.slot) {
            Some(TableAdapter::Rows(tokens)) => {
                return self.copy_rows(spec, tokens.iter().map(|&token| token as usize));
            }
            Some(TableAdapter::Whole) => return self.copy_rows(spec, 0..outputs),
            Some(TableAdapter::LowRank) | None => {}
        }
        let random = Random::new(self.seed).named(spec.module());
        let mut adapter = Adapter::new(inputs, outputs, rank, alpha, random)?.with_rank_stabilized(job.rslora);
        if spec.slot == Slot::Embedding {
            // Nothing is summed over an embedding's inputs, so PEFT gives this matrix a variance of one.
            let factor = (3.0 * inputs as f32).sqrt();
            adapter.tensors_mut().flatten().for_each(|value| *value *= factor);
        }
        let has_loftq = job.loftq && spec.is_projection();
        if !has_loftq && job.method != Method::Dora {
            return Ok(adapter);
        }

        let scratch = self.scratch.get_or_insert_with(|| Scratch::new(job.threads));
        let missing = || tightfit_model::Error::NotLoaded(spec.name.clone());
        let base = self.weights.tensor(spec.slot)?.ok_or_else(missing)?.matrix();
        if has_loftq {
            let original = self.checkpoint.read_packed(spec, spec.stored)?;
            adapter = adapter.into_loftq(original.matrix(), base, scratch)?;
        }
        Ok(if job.method == Method::Dora { adapter.into_dora(base, scratch)? } else { adapter })
    }

    /// An adapter that has these `rows` of a table, as they are.
    fn copy_rows(&mut self, table: &TensorSpec, rows: impl ExactSizeIterator<Item = usize>) -> Result<Adapter, Error> {
        let mut copies = zero_matrix(rows.len(), table.matrix_shape().1)?;
        for (row, copy) in rows.zip(copies.outer_iter_mut()) {
            self.weights.rows(table.slot, row..row + 1)?.read_row(0, copy.into_slice().expect("a row has no gaps"))?;
        }
        Ok(Adapter::of_rows(copies)?)
    }
}
