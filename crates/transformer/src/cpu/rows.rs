//! Ways to cut a matrix into rows, and into tasks for the threads. Every matrix has a token to a row.

use std::slice::{Chunks, ChunksMut};

use tightfit_quant_core::internal::parallel::rows_per_task;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};

/// All values of a matrix that has no gaps between its rows.
pub(super) fn flat(matrix: &mut ArrayRef2<f32>) -> &mut [f32] {
    matrix.as_slice_mut().expect("the matrix has no gaps")
}

/// A matrix that has no gaps between its rows, as one slice for each task.
pub(super) fn flat_tasks(matrix: &ArrayRef2<f32>) -> Chunks<'_, f32> {
    matrix.as_slice().expect("the matrix has no gaps").chunks(rows_per_task(matrix.dim()) * matrix.ncols())
}

pub(super) fn flat_tasks_mut(matrix: &mut ArrayRef2<f32>) -> ChunksMut<'_, f32> {
    let values = rows_per_task(matrix.dim()) * matrix.ncols();
    flat(matrix).chunks_mut(values)
}

/// Any matrix, as some rows for each task.
pub(super) fn tasks(matrix: &ArrayRef2<f32>) -> impl Iterator<Item = ArrayView2<'_, f32>> + Send {
    matrix.axis_chunks_iter(Axis(0), rows_per_task(matrix.dim()))
}

pub(super) fn tasks_mut(matrix: &mut ArrayRef2<f32>) -> impl Iterator<Item = ArrayViewMut2<'_, f32>> + Send {
    let rows = rows_per_task(matrix.dim());
    matrix.axis_chunks_iter_mut(Axis(0), rows)
}

/// Any matrix, a row at a time.
pub(super) fn rows(matrix: &ArrayRef2<f32>) -> impl DoubleEndedIterator<Item = &[f32]> {
    matrix.outer_iter().map(|row| row.to_slice().expect("a row has no gaps"))
}

pub(super) fn rows_mut(matrix: &mut ArrayRef2<f32>) -> impl DoubleEndedIterator<Item = &mut [f32]> {
    matrix.outer_iter_mut().map(|row| row.into_slice().expect("a row has no gaps"))
}
