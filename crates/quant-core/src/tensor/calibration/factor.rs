//! The Cholesky factor of the damped `XᵀX`.

use ndarray::{Array2, Axis, s};

use crate::{Error, Output, Product, Scratch, matmul};

/// Added to the diagonal, as a share of its mean. It keeps the result near the weights where the samples say little.
const DAMPING: f64 = 0.05;
/// Rows that are finished at a time.
const PANEL: usize = 32;

/// `R` with `RᵀR = H`, over the columns in ascending order of activity.
#[derive(Clone, Debug)]
pub struct Factor {
    /// `R` on and above the diagonal, and `Rᵀ` below it.
    matrix: Array2<f32>,
    /// The weight's column at each place.
    pub(super) order: Vec<usize>,
}

impl Factor {
    /// Works in the memory of `gram`, of which it reads the diagonal and what is above it.
    pub(super) fn new(mut gram: Array2<f32>, scratch: &mut Scratch) -> Result<Self, Error> {
        let (size, activity) = (gram.nrows(), gram.diag());
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|&a, &b| activity[a].total_cmp(&activity[b]));
        let mean = activity.iter().map(|&value| f64::from(value)).sum::<f64>() / size as f64;
        // With nothing observed, any multiple of the identity gives plain rounding.
        let least = if mean > 1e-30 { DAMPING * mean } else { 1.0 };

        copy_upper_to_lower(&mut gram);
        reorder(&mut gram, &order);
        // A failed attempt spoils what is above the diagonal, and the panels' squares on it. The rest still has `H`.
        let square_start = |row: usize| row / PANEL * PANEL;
        let squares = Array2::from_shape_fn((size, PANEL), |(row, offset)| {
            gram.get([row, square_start(row) + offset]).copied().unwrap_or(0.0)
        });
        let mut factor = Self { matrix: gram, order };
        // Rounding can make a pivot negative; more damping cures that.
        for damping in [least, 10.0 * least, 100.0 * least] {
            for row in 0..size {
                for column in square_start(row)..size {
                    let in_square = squares.get([row, column - square_start(row)]).copied();
                    let value = in_square.unwrap_or_else(|| factor.matrix[[column, row]]);
                    factor.matrix[[row, column]] = value + if row == column { damping as f32 } else { 0.0 };
                }
            }
            if factor.decompose(scratch)? {
                return Ok(factor);
            }
        }
        Err(Error::Unsupported { reason: "the calibration samples are too large: their squares overflow" })
    }

    /// Whether every pivot was positive.
    fn decompose(&mut self, scratch: &mut Scratch) -> Result<bool, Error> {
        let size = self.order.len();
        for start in (0..size).step_by(PANEL) {
            let (done, rest) = self.matrix.slice_mut(s![.., start..]).split_at(Axis(0), start);
            let mut panel = rest.split_at(Axis(0), PANEL.min(size - start)).0;
            let earlier = Product::new(done.slice(s![.., ..panel.nrows()]).reversed_axes(), done.view()).scaled(-1.0);
            matmul(&[earlier], Output::Add(panel.view_mut()), scratch)?;
            for row in 0..panel.nrows() {
                let (mut own, mut below) = panel.slice_mut(s![row.., row..]).split_at(Axis(0), 1);
                let pivot = own[[0, 0]].sqrt();
                if !pivot.is_normal() {
                    return Ok(false);
                }
                own /= pivot;
                for (offset, mut later) in below.rows_mut().into_iter().enumerate() {
                    later.scaled_add(-own[[0, offset + 1]], &own.row(0));
                }
            }
        }
        copy_upper_to_lower(&mut self.matrix);
        Ok(true)
    }

    /// The row of `Rᵀ` before the diagonal, the pivot, and the row of `R` after it.
    pub(super) fn row(&self, place: usize) -> (&[f32], f32, &[f32]) {
        let row = self.matrix.row(place).to_slice().expect("in standard layout");
        (&row[..place], row[place], &row[place + 1..])
    }

    /// What a unit of squared rounding error costs in each column, once the later ones have made up for it.
    pub(super) fn importance(&self) -> Vec<f32> {
        let largest = self.matrix.diag().fold(0.0f32, |largest, &pivot| largest.max(pivot));
        let mut importance = vec![0.0; self.order.len()];
        for (&column, pivot) in self.order.iter().zip(self.matrix.diag()) {
            importance[column] = (pivot / largest).powi(2);
        }
        importance
    }
}

fn copy_upper_to_lower(matrix: &mut Array2<f32>) {
    for row in 0..matrix.nrows() {
        for column in 0..row {
            matrix[[row, column]] = matrix[[column, row]];
        }
    }
}

/// Moves row and column `order[place]` of a symmetric matrix to `place`.
fn reorder(matrix: &mut Array2<f32>, order: &[usize]) {
    let reorder_columns = |matrix: &mut Array2<f32>| {
        for mut row in matrix.rows_mut() {
            let before = row.to_owned();
            row.iter_mut().zip(order).for_each(|(value, &column)| *value = before[column]);
        }
    };
    // Transposing turns the rows into columns, and leaves the result as it is, since that is symmetric too.
    reorder_columns(matrix);
    for row in 0..order.len() {
        for column in 0..row {
            matrix.swap([row, column], [column, row]);
        }
    }
    reorder_columns(matrix);
}
