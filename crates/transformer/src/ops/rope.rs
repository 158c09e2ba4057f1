//! Rotary positions.

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{runs_mut, task_rows};

/// For each position, a head's cosines and then its sines.
#[derive(Debug)]
pub(crate) struct RopeTable {
    values: Vec<f32>,
    head_size: usize,
}

impl RopeTable {
    pub fn new(frequencies: impl Iterator<Item = f32>, head_size: usize, positions: usize) -> Self {
        let mut values = vec![0.0; positions * head_size];
        for (pair, frequency) in frequencies.enumerate() {
            for (position, row) in values.chunks_mut(head_size).enumerate() {
                // The angle is rounded to f32, as it was when the model was trained.
                (row[pair + head_size / 2], row[pair]) = (position as f32 * frequency).sin_cos();
            }
        }
        Self { values, head_size }
    }

    pub fn forward(&self, heads: &mut ArrayRef2<f32>, positions: &[u32]) {
        self.rotate(heads, positions, 1.0);
    }

    pub fn backward(&self, d_heads: &mut ArrayRef2<f32>, positions: &[u32]) {
        self.rotate(d_heads, positions, -1.0);
    }

    fn rotate(&self, heads: &mut ArrayRef2<f32>, positions: &[u32], direction: f32) {
        let rows = task_rows(heads.ncols());
        parallel::for_each(runs_mut(heads, rows).zip(positions.chunks(rows)), |(heads, positions)| {
            dispatch!(rotate_rows(self, heads, positions, direction));
        });
    }
}

#[inline(always)]
fn rotate_rows<S: Simd>(s: S, table: &RopeTable, rows: &mut [f32], positions: &[u32], direction: f32) {
    let size = table.head_size;
    for (row, &position) in rows.chunks_mut(rows.len() / positions.len()).zip(positions) {
        let (cosines, sines) = table.values[position as usize * size..][..size].split_at(size / 2);
        for head in row.chunks_mut(size) {
            let (first, second) = head.split_at_mut(size / 2);
            let angles = cosines.chunks(LANES).zip(sines.chunks(LANES));
            for ((first, second), (cos, sin)) in first.chunks_mut(LANES).zip(second.chunks_mut(LANES)).zip(angles) {
                let (a, b, cos, sin) = (s.read(first), s.read(second), s.read(cos), s.read(sin) * direction);
                (a * cos - b * sin).write(first);
                (b * cos + a * sin).write(second);
            }
        }
    }
}
