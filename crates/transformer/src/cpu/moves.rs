//! Copying, adding and rearranging rows.

use tightfit_quant_core::internal::parallel;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2};

use super::rows::{flat, tasks, tasks_mut};

/// Copies row-major `values` into a matrix.
pub(super) fn from_slice(values: &[f32], to: &mut ArrayRef2<f32>) {
    let values = ArrayView2::from_shape(to.dim(), values).expect("the caller has the matrix's values");
    to.assign(&values);
}

/// Copies a matrix to `out`, in row-major order.
pub(super) fn to_slice(from: &ArrayRef2<f32>, out: &mut [f32]) {
    let mut out = ArrayViewMut2::from_shape(from.dim(), out).expect("the caller has room for the matrix");
    out.assign(from);
}

pub(super) fn fill(value: f32, out: &mut ArrayRef2<f32>) {
    parallel::for_each(tasks_mut(out), |mut out| out.fill(value));
}

pub(super) fn copy(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    parallel::for_each(tasks(from).zip(tasks_mut(to)), |(from, mut to)| to.assign(&from));
}

pub(super) fn add(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    parallel::for_each(tasks(from).zip(tasks_mut(to)), |(from, mut to)| to += &from);
}

/// Moves the rows at `indices`, which ascend, to the front.
pub(super) fn gather(matrix: &mut ArrayRef2<f32>, indices: &[u32]) {
    let width = matrix.ncols();
    let values = flat(matrix);
    for (row, &index) in indices.iter().enumerate() {
        let start = index as usize * width;
        values.copy_within(start..start + width, row * width);
    }
}

/// Moves the first rows back to `indices`, and sets all others to zero.
pub(super) fn scatter(matrix: &mut ArrayRef2<f32>, indices: &[u32]) {
    let width = matrix.ncols();
    let values = flat(matrix);
    // Going backward, no row is overwritten before it has moved.
    let mut finished_from = values.len();
    for (row, &index) in indices.iter().enumerate().rev() {
        let start = index as usize * width;
        values.copy_within(row * width..(row + 1) * width, start);
        values[start + width..finished_from].fill(0.0);
        finished_from = start;
    }
    values[..finished_from].fill(0.0);
}
