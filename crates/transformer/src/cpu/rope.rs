//! Rotary positions. A row of the table holds one position's cosines and then its sines. A head may be wider.

use tightfit_quant_core::internal::simd::{LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::ArrayRef2;

use super::rows::{rows_mut, tasks_mut};

/// Turns each head of each token by the token's position.
pub(super) fn forward(table: &ArrayRef2<f32>, positions: &[u32], head_size: usize, heads: &mut ArrayRef2<f32>) {
    rotate(table, positions, head_size, heads, 1.0);
}

/// Turns the heads' gradients back.
pub(super) fn backward(table: &ArrayRef2<f32>, positions: &[u32], head_size: usize, d_heads: &mut ArrayRef2<f32>) {
    rotate(table, positions, head_size, d_heads, -1.0);
}

fn rotate(table: &ArrayRef2<f32>, positions: &[u32], head_size: usize, heads: &mut ArrayRef2<f32>, direction: f32) {
    let _phase = recorder::phase("Rotary positions");
    let width = table.ncols();
    let table = table.as_slice().expect("the table has no gaps");
    let positions = positions.chunks(parallel::rows_per_task(heads.dim()));
    parallel::for_each(tasks_mut(heads).zip(positions), |(mut heads, positions)| {
        for (row, &position) in rows_mut(&mut heads).zip(positions) {
            let angles = &table[position as usize * width..][..width];
            dispatch!(rotate_row(angles, row, head_size, direction));
        }
    });
}

/// Each value in the first half of a head's turned part forms a pair with the value at the same place in the second half.
#[inline(always)]
fn rotate_row<S: Simd>(s: S, angles: &[f32], row: &mut [f32], head_size: usize, direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for head in row.chunks_mut(head_size) {
        let (first, second) = head[..angles.len()].split_at_mut(cosines.len());
        let pairs = first.chunks_mut(LANES).zip(second.chunks_mut(LANES));
        let angles = cosines.chunks(LANES).zip(sines.chunks(LANES));
        for ((first, second), (cos, sin)) in pairs.zip(angles) {
            let a = s.read(first);
            let b = s.read(second);
            let cos = s.read(cos);
            let sin = s.read(sin) * direction;
            (a * cos - b * sin).write(first);
            (b * cos + a * sin).write(second);
        }
    }
}
