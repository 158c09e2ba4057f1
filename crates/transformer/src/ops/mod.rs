//! The operations of a decoder on the CPU, each beside its backward pass. Buffers are row-major, a token to a row.

pub(crate) mod activation;
pub(crate) mod attention;
pub(crate) mod linear;
pub(crate) mod moves;
pub(crate) mod norm;
pub(crate) mod rope;
pub(crate) mod softmax;

use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};

/// Values in a task of an operation that is limited by memory.
const TASK: usize = 1 << 14;

/// What the operations need besides their operands.
pub(crate) struct Cpu<'a> {
    pub scratch: &'a mut Scratch,
    pub scores: &'a mut [f32],
    /// For each query head's share of the gradients of the keys, and of the values.
    pub shares: [&'a mut [f32]; 2],
    /// For an adapter's input after dropout.
    pub dropped: &'a mut [f32],
}

fn task_rows(width: usize) -> usize {
    (TASK / width.max(1)).max(1)
}

pub(crate) fn flat(buffer: &mut ArrayRef2<f32>) -> &mut [f32] {
    buffer.as_slice_mut().expect("buffers are row-major")
}

/// A whole buffer as runs of `rows` rows.
fn runs(buffer: &ArrayRef2<f32>, rows: usize) -> std::slice::Chunks<'_, f32> {
    buffer.as_slice().expect("buffers are row-major").chunks(rows * buffer.ncols())
}

fn runs_mut(buffer: &mut ArrayRef2<f32>, rows: usize) -> std::slice::ChunksMut<'_, f32> {
    let width = buffer.ncols();
    flat(buffer).chunks_mut(rows * width)
}

/// Some columns of a buffer, as tasks.
fn bands(columns: &ArrayRef2<f32>) -> impl Iterator<Item = ArrayView2<'_, f32>> + Send {
    columns.axis_chunks_iter(Axis(0), task_rows(columns.ncols()))
}

fn bands_mut(columns: &mut ArrayRef2<f32>) -> impl Iterator<Item = ArrayViewMut2<'_, f32>> + Send {
    let rows = task_rows(columns.ncols());
    columns.axis_chunks_iter_mut(Axis(0), rows)
}

fn rows(columns: &ArrayRef2<f32>) -> impl Iterator<Item = &[f32]> {
    columns.outer_iter().map(|row| row.to_slice().expect("rows are contiguous"))
}

pub(crate) fn rows_mut(columns: &mut ArrayRef2<f32>) -> impl Iterator<Item = &mut [f32]> {
    columns.outer_iter_mut().map(|row| row.into_slice().expect("rows are contiguous"))
}

#[cfg(test)]
mod tests;
