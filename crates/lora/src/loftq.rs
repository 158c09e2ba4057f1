//! LoftQ: an adapter that starts as the best correction of its rank to what quantizing did to the weight.

use tightfit_quant_core::internal::zero_matrix;
use tightfit_quant_core::ndarray::{Array2, Axis};
use tightfit_quant_core::{Matrix, Output, Product, Scratch, matmul};

use crate::{Adapter, Error, LoraLinear};

/// The number of rounds of subspace iteration. The error is close to noise, so more would gain next to nothing.
const ROUNDS: usize = 8;

impl Adapter {
    /// Replaces the matrices so that the scaled update is the leading part of `original − quantized`. The base stays
    /// the plainly quantized weight. The search starts from `A`, which must be random, as in a new adapter.
    /// For a moment it takes another [`footprint`](Self::footprint).
    ///
    /// # Errors
    /// If either weight has another shape than the adapter, or there is not enough memory.
    pub fn into_loftq(
        mut self,
        original: Matrix<'_>,
        quantized: Matrix<'_>,
        scratch: &mut Scratch,
    ) -> Result<Self, Error> {
        // Pairing each weight with the adapter checks its shape.
        LoraLinear::new(original, &self)?;
        LoraLinear::new(quantized, &self)?;

        // The rows of `left` and `right` converge to the error's leading singular vectors.
        let mut left = zero_matrix(self.rank(), self.b().nrows())?; // [rank, outputs]
        let mut right = zero_matrix(self.rank(), self.a().ncols())?; // [rank, inputs]
        right.assign(&self.a());
        for _ in 0..ROUNDS {
            orthonormalize(&mut right);
            multiply_by_error(&right, original.t(), quantized.t(), &mut left, scratch)?;
            orthonormalize(&mut left);
            multiply_by_error(&left, original, quantized, &mut right, scratch)?;
        }

        let scale = self.scale();
        let matrices = self.matrices_mut();
        matrices.b.fill(0.0);
        for (index, (left, right)) in left.outer_iter().zip(right.outer_iter()).enumerate() {
            // Both factors get the same length. A direction with no error keeps its random start, so it can learn.
            let singular_value = right.dot(&right).sqrt();
            let length = (singular_value / scale.abs()).sqrt();
            if length.is_normal() {
                matrices.b.column_mut(index).scaled_add(length, &left);
                matrices.a.row_mut(index).zip_mut_with(&right, |a, right| *a = right / (length * scale));
            }
        }
        Ok(self)
    }
}

/// Computes `out = rows·(original − quantized)` without forming the difference.
fn multiply_by_error(
    rows: &Array2<f32>,
    original: Matrix<'_>,
    quantized: Matrix<'_>,
    out: &mut Array2<f32>,
    scratch: &mut Scratch,
) -> Result<(), Error> {
    let terms = [Product::new(rows.view(), original), Product::new(rows.view(), quantized).scaled(-1.0)];
    Ok(matmul(&terms, Output::Set(out.view_mut()), scratch)?)
}

/// Applies Gram-Schmidt, twice over for accuracy. A row that the earlier ones span becomes zero.
fn orthonormalize(rows: &mut Array2<f32>) {
    for index in 0..rows.nrows() {
        let (earlier, rest) = rows.view_mut().split_at(Axis(0), index);
        let mut row = rest.index_axis_move(Axis(0), 0);
        let before = row.dot(&row).sqrt();
        for other in earlier.outer_iter().chain(earlier.outer_iter()) {
            let along = row.dot(&other);
            row.scaled_add(-along, &other);
        }
        let length = row.dot(&row).sqrt();
        row *= if length > 1e-5 * before { length.recip() } else { 0.0 };
    }
}
