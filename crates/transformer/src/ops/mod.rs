//! The operations of a decoder on the CPU, each beside its backward pass. Buffers are row-major, a token to a row.

pub(crate) mod attention;
pub(crate) mod elementwise;
pub(crate) mod linear;
pub(crate) mod norm;
pub(crate) mod rope;
pub(crate) mod softmax;

use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{ArrayRef2, Axis};

use rope::RopeTable;

/// Values in a task of an operation that is limited by memory.
const TASK: usize = 1 << 14;

/// What the operations need besides their operands.
pub(crate) struct Cpu<'a> {
    pub scratch: &'a mut Scratch,
    pub scores: &'a mut [f32],
    pub rope: &'a RopeTable,
}

fn task_rows(width: usize) -> usize {
    (TASK / width.max(1)).max(1)
}

/// A buffer as runs of `rows` rows.
fn runs(buffer: &ArrayRef2<f32>, rows: usize) -> std::slice::Chunks<'_, f32> {
    buffer.as_slice().expect("buffers are row-major").chunks(rows * buffer.len_of(Axis(1)))
}

fn runs_mut(buffer: &mut ArrayRef2<f32>, rows: usize) -> std::slice::ChunksMut<'_, f32> {
    let width = buffer.len_of(Axis(1));
    buffer.as_slice_mut().expect("buffers are row-major").chunks_mut(rows * width)
}

#[cfg(test)]
mod tests;
