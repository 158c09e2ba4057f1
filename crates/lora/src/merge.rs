//! Folding an adapter into its weight, and taking it out again.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightfit_quant_core::internal::zero_matrix;
use tightfit_quant_core::ndarray::{Array2, ArrayViewMut2, s};
use tightfit_quant_core::{Error as TensorError, Output, Product, Scratch, matmul};

use crate::{Adapter, AdapterView, Error, LoraLinear, dora};

/// What [`Adapter::merge_into`] did to a weight.
#[derive(Clone, Debug)]
#[must_use = "it is what undoes the merge"]
pub struct Merged<'a> {
    adapter: &'a Adapter,
    /// What DoRA multiplied each row by.
    factors: Vec<f32>,
    /// This flag is shared with its clones, which stand for the same merge.
    is_undone: Arc<AtomicBool>,
}

impl Adapter {
    /// Turns a dense `[outputs, inputs]` weight into the one that computes the same as it does with this adapter.
    /// For a weight stored the other way round, pass its transposed view.
    ///
    /// # Errors
    /// If the weight has another shape than the adapter.
    pub fn merge_into(&self, weight: ArrayViewMut2<'_, f32>, scratch: &mut Scratch) -> Result<Merged<'_>, Error> {
        let mut factors = Vec::new();
        AdapterView::from(self).merge_rows(0..self.b().nrows(), weight, |factor| factors.push(factor), scratch)?;
        Ok(Merged { adapter: self, factors, is_undone: Arc::default() })
    }

    /// Like [`merge_into`](Self::merge_into), for a `weight` that holds only the rows from `first` on.
    #[doc(hidden)]
    pub fn merge_into_rows(
        &self,
        first: usize,
        weight: ArrayViewMut2<'_, f32>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        Ok(AdapterView::from(self).merge_rows(first..first + weight.nrows(), weight, |_| {}, scratch)?)
    }
}

impl AdapterView<'_> {
    /// Merges into `weight`, which holds these `rows` of the base. For DoRA, `on_factor` is told what each row was
    /// multiplied by.
    fn merge_rows(
        &self,
        rows: Range<usize>,
        mut weight: ArrayViewMut2<'_, f32>,
        mut on_factor: impl FnMut(f32),
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        // [rows, rank] · [rank, inputs]
        let update = Product::new(self.b.slice_move(s![rows.clone(), ..]), self.a).scaled(self.scale);
        matmul(&[update], Output::Add(weight.view_mut()), scratch)?;
        let Some(magnitudes) = self.magnitudes else { return Ok(()) };
        for (mut row, magnitude) in weight.outer_iter_mut().zip(&magnitudes[rows]) {
            let inverse_length = dora::inverse_length(row.dot(&row).sqrt());
            let factor = magnitude * inverse_length;
            row *= factor;
            // A row of zeros has not changed, so there is nothing to undo.
            on_factor(if inverse_length == 0.0 { 1.0 } else { factor });
        }
        Ok(())
    }
}

impl Merged<'_> {
    /// Restores the weight, up to rounding.
    ///
    /// # Errors
    /// The weight stays as it is if it has another shape, if this merge was already undone, or if DoRA gave a row the
    /// length zero, which lost it.
    pub fn unmerge(&self, mut weight: ArrayViewMut2<'_, f32>, scratch: &mut Scratch) -> Result<(), Error> {
        let a = self.adapter.a();
        let b = self.adapter.b();
        TensorError::check_shape("the weight", weight.shape(), &[b.nrows(), a.ncols()])?;
        if self.factors.contains(&0.0) {
            return Err(Error::Setting { name: "a magnitude", value: "0".into(), needed: "another number to unmerge" });
        }
        if self.is_undone.swap(true, Ordering::Relaxed) {
            return Err(Error::AlreadyUnmerged);
        }
        for (mut row, &factor) in weight.outer_iter_mut().zip(&self.factors) {
            row /= factor;
        }
        let undo = Product::new(b, a).scaled(-self.adapter.scale()); // [outputs, rank] · [rank, inputs]
        Ok(matmul(&[undo], Output::Add(weight), scratch)?)
    }
}

impl LoraLinear<'_> {
    /// The one weight that computes the same, as floats. Quantizing it again would round most of the update away.
    ///
    /// # Errors
    /// If there is not enough memory for it.
    pub fn merge(&self, scratch: &mut Scratch) -> Result<Array2<f32>, Error> {
        let mut merged = zero_matrix(self.outputs(), self.inputs())?;
        self.merge_rows(0, merged.as_slice_mut().expect("a new array is row-major"), scratch)?;
        Ok(merged)
    }

    /// Writes as many rows of that weight as `out` holds, from row `first`.
    ///
    /// # Errors
    /// If `out` does not hold whole rows, or they go past the weight's last.
    pub fn merge_rows(&self, first: usize, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let width = self.inputs();
        let count = out.len().div_ceil(width.max(1));
        let rows = first..first.saturating_add(count);
        // Taking these rows of the base checks that it has them.
        self.base.rows(rows.clone())?;
        for (index, row) in rows.clone().zip(out.chunks_mut(width.max(1))) {
            self.base.read_row(index, row)?;
        }
        let weight = ArrayViewMut2::from_shape((rows.len(), width), out).expect("whole rows were read into it");
        Ok(self.adapter.merge_rows(rows, weight, |_| {}, scratch)?)
    }
}
