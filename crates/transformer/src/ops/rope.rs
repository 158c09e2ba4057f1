//! Rotary positions.

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{bands_mut, rows_mut, task_rows};

/// For each position, a head's cosines and then its sines.
#[derive(Debug)]
pub(crate) struct RopeTable {
    values: Vec<f32>,
    head_size: usize,
}

impl RopeTable {
    /// Both are multiplied by `gain`.
    pub fn new(frequencies: impl Iterator<Item = f32>, gain: f32, head_size: usize, positions: usize) -> Self {
        let mut values = vec![0.0; positions * head_size];
        for (pair, frequency) in frequencies.enumerate() {
            for (position, row) in values.chunks_mut(head_size).enumerate() {
                // The angle is rounded to f32, as it was when the model was trained.
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (row[pair], row[pair + head_size / 2]) = (gain * cos, gain * sin);
            }
        }
        Self { values, head_size }
    }

    /// Turns each head by its position. A `direction` of -1 turns gradients back.
    pub fn rotate(&self, heads: &mut ArrayRef2<f32>, positions: &[u32], direction: f32) {
        let positions = positions.chunks(task_rows(heads.ncols()));
        parallel::for_each(bands_mut(heads).zip(positions), |(mut band, positions)| {
            for (row, &position) in rows_mut(&mut band).zip(positions) {
                let angles = &self.values[position as usize * self.head_size..][..self.head_size];
                dispatch!(rotate_row(angles, row, direction));
            }
        });
    }
}

#[inline(always)]
fn rotate_row<S: Simd>(s: S, angles: &[f32], row: &mut [f32], direction: f32) {
    let (cosines, sines) = angles.split_at(angles.len() / 2);
    for head in row.chunks_mut(angles.len()) {
        let (first, second) = head.split_at_mut(cosines.len());
        let angles = cosines.chunks(LANES).zip(sines.chunks(LANES));
        for ((first, second), (cos, sin)) in first.chunks_mut(LANES).zip(second.chunks_mut(LANES)).zip(angles) {
            let (a, b, cos, sin) = (s.read(first), s.read(second), s.read(cos), s.read(sin) * direction);
            (a * cos - b * sin).write(first);
            (b * cos + a * sin).write(second);
        }
    }
}
