//! Folding an adapter into its weight, and taking it out again.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tightfit_quant_core::ndarray::{Array2, ArrayViewMut2, s};
use tightfit_quant_core::{Error as TensorError, Output, Product, Scratch, matmul, zero_matrix};

use crate::{Adapter, AdapterView, Error, LoraLinear, dora};

/// What [`Adapter::merge_into`] did to a weight.
#[derive(Clone, Debug)]
#[must_use = "it is what undoes the merge"]
pub struct Merged<'a> {
    adapter: &'a Adapter,
    /// What DoRA multiplied each row by.
    factors: Vec<f32>,
    /// Shared with its clones, which stand for the same merge.
    is_undone: Arc<AtomicBool>,
}

impl Adapter {
    /// Turns a dense `[outputs, inputs]` weight into the one that computes the same as it does with this adapter.
    /// For a weight stored the other way round, pass its transposed view.
    pub fn merge_into(&self, weight: ArrayViewMut2<'_, f32>, scratch: &mut Scratch) -> Result<Merged<'_>, Error> {
        let mut factors = Vec::new();
        AdapterView::from(self).merge_rows(0..self.b().nrows(), weight, |factor| factors.push(factor), scratch)?;
        Ok(Merged { adapter: self, factors, is_undone: Arc::default() })
    }
}

impl AdapterView<'_> {
    fn merge_rows(
        &self,
        rows: Range<usize>,
        mut weight: ArrayViewMut2<'_, f32>,
        mut scaled_by: impl FnMut(f32),
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let update = Product::new(self.b.slice_move(s![rows.clone(), ..]), self.a).scaled(self.scale);
        matmul(&[update], Output::Add(weight.view_mut()), scratch)?;
        for (mut row, magnitude) in weight.rows_mut().into_iter().zip(self.magnitudes.map_or(&[][..], |all| &all[rows]))
        {
            let mut inverse = [row.dot(&row).sqrt()];
            dora::invert(&mut inverse);
            row *= magnitude * inverse[0];
            scaled_by(if inverse[0] == 0.0 { 1.0 } else { magnitude * inverse[0] });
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
        let (a, b) = (self.adapter.a(), self.adapter.b());
        TensorError::check_shape("the weight", weight.shape(), &[b.nrows(), a.ncols()])?;
        if self.factors.contains(&0.0) {
            return Err(Error::Setting { name: "a magnitude", value: "0".into(), needed: "another number to unmerge" });
        }
        if self.is_undone.swap(true, Ordering::Relaxed) {
            return Err(Error::AlreadyUnmerged);
        }
        weight.rows_mut().into_iter().zip(&self.factors).for_each(|(mut row, &factor)| row /= factor);
        Ok(matmul(&[Product::new(b, a).scaled(-self.adapter.scale())], Output::Add(weight), scratch)?)
    }
}

impl LoraLinear<'_> {
    /// The one weight that computes the same, as floats. Quantizing it again would round most of the update away.
    ///
    /// # Errors
    /// If there is not enough memory for it.
    pub fn merge(&self, scratch: &mut Scratch) -> Result<Array2<f32>, Error> {
        let (outputs, inputs) = self.base.dim();
        let mut merged = zero_matrix(outputs, inputs)?;
        self.merge_rows(0, merged.as_slice_mut().expect("a new array is row-major"), scratch)?;
        Ok(merged)
    }

    /// Writes as many rows of that weight as `out` holds, from row `first`.
    pub fn merge_rows(&self, first: usize, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let width = self.base.dim().1;
        let rows = first..first.saturating_add(out.len().div_ceil(width.max(1)));
        self.base.rows(rows.clone())?;
        for (index, row) in rows.clone().zip(out.chunks_mut(width.max(1))) {
            self.base.read_row(index, row)?;
        }
        let weight = ArrayViewMut2::from_shape((rows.len(), width), out).expect("whole rows were read into it");
        Ok(self.adapter.merge_rows(rows, weight, |_| {}, scratch)?)
    }
}
