//! DoRA: each row of `W + (α/r)·B·A` is scaled to a length of its own.
//!
//! As in the paper and in PEFT, the row's present length counts as a constant in the backward pass.

use tightfit_quant_core::internal::simd::{LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, Axis, Zip, aview1, s};
use tightfit_quant_core::{Output, Product, Scratch};

use crate::LoraLinear;

/// The merged weight exists only one tile at a time, on a thread's stack. This is the tile's height.
const TILE_ROWS: usize = 24;
const TILE_COLUMNS: usize = 320;
const PHASE: &str = "DoRA";

/// Writes the length of each row of the merged weight. The shapes must have been checked.
pub(crate) fn row_lengths(layer: &LoraLinear<'_>, lengths: &mut [f32], scratch: &mut Scratch) {
    let _phase = recorder::phase(PHASE);
    let LoraLinear { base, adapter, .. } = layer;
    let bands = lengths.chunks_mut(TILE_ROWS).enumerate();
    parallel::for_each_task(scratch.workers().iter_mut(), bands, |worker, (band, lengths)| {
        let mut memory = [0.0; TILE_ROWS * TILE_COLUMNS];
        let first_row = band * TILE_ROWS;
        let rows = first_row..first_row + lengths.len();
        lengths.fill(0.0);
        for (number, a) in adapter.a.axis_chunks_iter(Axis(1), TILE_COLUMNS).enumerate() {
            let first_column = number * TILE_COLUMNS;
            let width = a.ncols();
            let tile = &mut memory[..rows.len() * width];

            // The tile starts as its part of the frozen weight.
            let columns = base.t().rows(first_column..first_column + width).expect("the columns are in range").t();
            for (row, out) in rows.clone().zip(tile.chunks_mut(width)) {
                columns.read_row(row, out).expect("the row is in range");
            }

            // [rows, rank] · [rank, width]
            let update = Product::new(adapter.b.slice_move(s![rows.clone(), ..]), a).scaled(adapter.scale);
            let out = ArrayViewMut2::from_shape((rows.len(), width), tile).expect("the tile was cut to this size");
            worker.matmul(&[update], Output::Add(out)).expect("the shapes were checked");
            dispatch!(add_squares(tile, lengths));
        }
        for length in lengths {
            *length = length.sqrt();
        }
    });
}

/// Adds the squares of each row of `tile` to that row's sum.
#[inline(always)]
fn add_squares<S: Simd>(s: S, tile: &[f32], sums: &mut [f32]) {
    let width = tile.len() / sums.len();
    for (row, sum) in tile.chunks(width).zip(sums) {
        let mut squares = s.splat(0.0);
        for line in row.chunks(LANES) {
            squares = s.read(line).mul_add(s.read(line), squares);
        }
        *sum += squares.sum();
    }
}

/// Writes the [`inverse_length`] of each row of the merged weight. The shapes must have been checked.
pub(crate) fn inverse_lengths(layer: &LoraLinear<'_>, inverses: &mut [f32], scratch: &mut Scratch) {
    row_lengths(layer, inverses, scratch);
    for length in inverses {
        *length = inverse_length(*length);
    }
}

/// The reciprocal of a row's length. A row of zeros has no direction, so it gets zero and stays as it is.
pub(crate) fn inverse_length(length: f32) -> f32 {
    if length == 0.0 { 0.0 } else { length.recip() }
}

/// The factor `magnitude / length` by which DoRA multiplies each output.
#[derive(Clone, Copy)]
pub(crate) struct Rescaling<'a> {
    pub magnitudes: &'a [f32],
    pub inverse_lengths: &'a [f32],
}

impl Rescaling<'_> {
    /// Multiplies each column of `unscaled` by its factor, and writes or adds that to `y`. Both are `[rows, outputs]`.
    pub fn forward(self, unscaled: ArrayView2<'_, f32>, mut y: Output<'_>) {
        let _phase = recorder::phase(PHASE);
        let adds = matches!(y, Output::Add(_));
        let mut y = y.view_mut();
        let rows = parallel::rows_per_task(y.dim());
        let tasks = y.axis_chunks_iter_mut(Axis(0), rows).zip(unscaled.axis_chunks_iter(Axis(0), rows));
        parallel::for_each(tasks, |(mut y, unscaled)| {
            for (y, unscaled) in y.outer_iter_mut().zip(unscaled.outer_iter()) {
                let columns = Zip::from(y).and(unscaled).and(aview1(self.magnitudes)).and(aview1(self.inverse_lengths));
                columns.for_each(|y, unscaled, magnitude, inverse_length| {
                    let before = if adds { *y } else { 0.0 };
                    *y = unscaled * magnitude * inverse_length + before;
                });
            }
        });
    }

    /// Adds the magnitudes' gradient to `d_magnitudes`, and replaces `unscaled` with its own gradient.
    pub fn backward(self, mut unscaled: ArrayViewMut2<'_, f32>, dy: ArrayView2<'_, f32>, d_magnitudes: &mut [f32]) {
        let _phase = recorder::phase(PHASE);
        // A task has whole columns, so that each sum over the rows has one order at any thread count.
        let width = parallel::columns_per_task(dy.dim());
        let tasks = unscaled.axis_chunks_iter_mut(Axis(1), width);
        let tasks = tasks.zip(d_magnitudes.chunks_mut(width));
        parallel::for_each(tasks.enumerate(), |(task, (mut unscaled, d_magnitudes))| {
            let first_column = task * width;
            let columns = first_column..first_column + d_magnitudes.len();
            let dy = dy.slice(s![.., columns.clone()]);
            let magnitudes = &self.magnitudes[columns.clone()];
            let inverse_lengths = &self.inverse_lengths[columns];
            for (unscaled, dy) in unscaled.outer_iter_mut().zip(dy.outer_iter()) {
                let row = Zip::from(unscaled).and(dy).and(magnitudes).and(inverse_lengths).and(&mut *d_magnitudes);
                row.for_each(|unscaled, dy, magnitude, inverse_length, d_magnitude| {
                    *d_magnitude += dy * *unscaled * inverse_length;
                    *unscaled = dy * magnitude * inverse_length;
                });
            }
        });
    }
}
