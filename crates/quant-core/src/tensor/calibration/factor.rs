//! The Cholesky factor of `H`, which is `XᵀX` with its diagonal damped.

use ndarray::{Array2, Axis, s};

use crate::{Error, Output, Product, Scratch, matmul};

/// The share of the diagonal's mean that is added to the diagonal. It keeps the result near the original weights where
/// the samples say little.
const DAMPING: f64 = 0.05;
/// The rows that the decomposition finishes at a time.
const BLOCK_ROWS: usize = 32;

/// The upper triangular `R` for which `RᵀR = H`.
///
/// Its rows and columns are sorted by the size of their inputs, smallest first. An index in that order is a *rank*.
#[derive(Clone, Debug)]
pub struct Factor {
    /// `R` on and above the diagonal, and `Rᵀ` below it.
    matrix: Array2<f32>,
    /// The weight's column that has each rank.
    pub(super) order: Vec<usize>,
}

/// One row of a [`Factor`].
pub(super) struct FactorRow<'a> {
    /// The row of `Rᵀ`, before the diagonal.
    pub before: &'a [f32],
    /// The value on the diagonal.
    pub pivot: f32,
    /// The row of `R`, after the diagonal.
    pub after: &'a [f32],
}

impl Factor {
    /// Factors `gram` in its own memory. Only its diagonal and what lies above that are read.
    pub(super) fn new(mut gram: Array2<f32>, scratch: &mut Scratch) -> Result<Self, Error> {
        let size = gram.nrows();
        let diagonal = gram.diag();
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|&a, &b| diagonal[a].total_cmp(&diagonal[b]));
        let mean = diagonal.iter().map(|&value| f64::from(value)).sum::<f64>() / size as f64;
        // If nothing was observed, any multiple of the identity gives plain rounding.
        let least_damping = if mean > 1e-30 { DAMPING * mean } else { 1.0 };

        copy_upper_to_lower(&mut gram);
        reorder(&mut gram, &order);
        // A failed attempt spoils the square blocks on the diagonal and all that lies above them. With a copy of those
        // blocks, the rest can be restored from the lower triangle.
        let diagonal_blocks = Array2::from_shape_fn((size, BLOCK_ROWS), |(row, offset)| {
            gram.get([row, block_start(row) + offset]).copied().unwrap_or(0.0)
        });
        let mut factor = Self { matrix: gram, order };
        // Rounding errors can make a pivot negative, and more damping cures that.
        for damping in [least_damping, 10.0 * least_damping, 100.0 * least_damping] {
            factor.reset(&diagonal_blocks, damping as f32);
            if factor.decompose(scratch)? {
                return Ok(factor);
            }
        }
        Err(Error::Unsupported { reason: "the calibration samples are too large: their squares overflow" })
    }

    /// Fills all that [`decompose`](Self::decompose) reads with `XᵀX`, and adds `damping` to the diagonal.
    fn reset(&mut self, diagonal_blocks: &Array2<f32>, damping: f32) {
        let size = self.inputs();
        for row in 0..size {
            for column in block_start(row)..size {
                let offset = column - block_start(row);
                let value =
                    if offset < BLOCK_ROWS { diagonal_blocks[[row, offset]] } else { self.matrix[[column, row]] };
                let added = if row == column { damping } else { 0.0 };
                self.matrix[[row, column]] = value + added;
            }
        }
    }

    /// Runs a blocked Cholesky decomposition in place, and returns whether every pivot was positive.
    fn decompose(&mut self, scratch: &mut Scratch) -> Result<bool, Error> {
        let size = self.inputs();
        for start in (0..size).step_by(BLOCK_ROWS) {
            let rows = BLOCK_ROWS.min(size - start);
            let (finished, unfinished) = self.matrix.slice_mut(s![.., start..]).split_at(Axis(0), start);
            let (mut block, _) = unfinished.split_at(Axis(0), rows); // [rows, size − start]

            // One product subtracts what all the finished rows contribute to this block.
            let lhs = finished.slice(s![.., ..rows]).reversed_axes(); // [rows, start]
            let rhs = finished.view(); // [start, size − start]
            matmul(&[Product::new(lhs, rhs).scaled(-1.0)], Output::Add(block.view_mut()), scratch)?;

            for row in 0..rows {
                let (mut pivot_row, mut below) = block.slice_mut(s![row.., row..]).split_at(Axis(0), 1);
                let pivot = pivot_row[[0, 0]].sqrt();
                if !pivot.is_normal() {
                    return Ok(false);
                }
                pivot_row /= pivot;
                for (offset, mut later_row) in below.rows_mut().into_iter().enumerate() {
                    later_row.scaled_add(-pivot_row[[0, offset + 1]], &pivot_row.row(0));
                }
            }
        }
        copy_upper_to_lower(&mut self.matrix);
        Ok(true)
    }

    /// The number of the layer's inputs, which is the number of the weight's columns.
    pub(super) fn inputs(&self) -> usize {
        self.order.len()
    }

    pub(super) fn row(&self, rank: usize) -> FactorRow<'_> {
        let row = self.matrix.row(rank).to_slice().expect("the matrix is row-major");
        FactorRow { before: &row[..rank], pivot: row[rank], after: &row[rank + 1..] }
    }

    /// What a unit of squared rounding error costs in each of the weight's columns, after the columns that are rounded
    /// later have made up for it. The greatest cost is 1.
    pub(super) fn importance(&self) -> Vec<f32> {
        let largest = self.matrix.diag().fold(0.0f32, |largest, &pivot| largest.max(pivot));
        let mut importance = vec![0.0; self.inputs()];
        for (&column, pivot) in self.order.iter().zip(self.matrix.diag()) {
            importance[column] = (pivot / largest).powi(2);
        }
        importance
    }
}

/// The first row of the block that `row` lies in.
fn block_start(row: usize) -> usize {
    row / BLOCK_ROWS * BLOCK_ROWS
}

fn copy_upper_to_lower(matrix: &mut Array2<f32>) {
    for row in 0..matrix.nrows() {
        for column in 0..row {
            matrix[[row, column]] = matrix[[column, row]];
        }
    }
}

/// Moves row and column `order[rank]` of a symmetric matrix to `rank`.
fn reorder(matrix: &mut Array2<f32>, order: &[usize]) {
    // Transposing lets the rows be moved as columns. The result is symmetric, so it need not be transposed back.
    reorder_columns(matrix, order);
    for row in 0..order.len() {
        for column in 0..row {
            matrix.swap([row, column], [column, row]);
        }
    }
    reorder_columns(matrix, order);
}

fn reorder_columns(matrix: &mut Array2<f32>, order: &[usize]) {
    for mut row in matrix.rows_mut() {
        let before = row.to_owned();
        for (value, &column) in row.iter_mut().zip(order) {
            *value = before[column];
        }
    }
}
