//! DoRA: each row of `W + (α/r)·B·A` is scaled to a length of its own.
//!
//! As in the paper and in PEFT, the row's present length counts as a constant in the backward pass.

use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, Axis, Zip, aview1, s};
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{Output, Product, Scratch, dispatch, parallel};

use crate::LoraLinear;

/// The piece of the merged weight that exists at a time, on a thread's stack.
const TILE: (usize, usize) = (24, 320);
const COLUMNS_PER_TASK: usize = 256;

/// Writes the length of each row of the merged weight. The shapes must have been checked.
pub(crate) fn row_lengths(LoraLinear { base, adapter }: &LoraLinear<'_>, lengths: &mut [f32], scratch: &mut Scratch) {
    let bands = lengths.chunks_mut(TILE.0).enumerate();
    parallel::for_each_task(scratch.workers().iter_mut(), bands, |worker, (band, lengths)| {
        let (mut memory, rows) = ([0.0; TILE.0 * TILE.1], band * TILE.0..band * TILE.0 + lengths.len());
        lengths.fill(0.0);
        for (number, a) in adapter.a.axis_chunks_iter(Axis(1), TILE.1).enumerate() {
            let (tile, columns) = (&mut memory[..rows.len() * a.ncols()], number * TILE.1..number * TILE.1 + a.ncols());
            let piece = base.t().rows(columns).expect("in range").t();
            for (row, out) in rows.clone().zip(tile.chunks_mut(a.ncols())) {
                piece.read_row(row, out).expect("in range");
            }
            let update = Product::new(adapter.b.slice_move(s![rows.clone(), ..]), a).scaled(adapter.scale);
            let out = ArrayViewMut2::from_shape((rows.len(), a.ncols()), tile).expect("cut to this size");
            worker.matmul(&[update], Output::Add(out)).expect("the shapes were checked");
            dispatch!(add_squares(tile, lengths));
        }
        lengths.iter_mut().for_each(|length| *length = length.sqrt());
    });
}

#[inline(always)]
fn add_squares<S: Simd>(s: S, tile: &[f32], sums: &mut [f32]) {
    for (row, sum) in tile.chunks(tile.len() / sums.len()).zip(sums) {
        let mut squares = s.splat(0.0);
        for line in row.chunks(LANES) {
            squares = s.read(line).mul_add(s.read(line), squares);
        }
        *sum += squares.sum();
    }
}

pub(crate) fn inverse_lengths(layer: &LoraLinear<'_>, inverses: &mut [f32], scratch: &mut Scratch) {
    row_lengths(layer, inverses, scratch);
    invert(inverses);
}

/// Turns lengths into their reciprocals. A row of zeros has no direction, and stays zero.
pub(crate) fn invert(lengths: &mut [f32]) {
    lengths.iter_mut().for_each(|length| *length = if *length == 0.0 { 0.0 } else { length.recip() });
}

/// Writes or adds `unscaled · magnitude / length`, column by column.
pub(crate) fn scale(unscaled: ArrayView2<'_, f32>, magnitudes: &[f32], inverses: &[f32], mut y: Output<'_>) {
    let (adds, mut y) = (matches!(y, Output::Add(_)), y.view_mut());
    parallel::for_each(y.outer_iter_mut().zip(unscaled.outer_iter()), |(y, unscaled)| {
        Zip::from(y).and(unscaled).and(aview1(magnitudes)).and(aview1(inverses)).for_each(
            |y, z, magnitude, inverse| {
                *y = z * magnitude * inverse + if adds { *y } else { 0.0 };
            },
        );
    });
}

/// Adds the magnitudes' gradient, and replaces `unscaled` with its own.
pub(crate) fn scale_backward(
    mut unscaled: ArrayViewMut2<'_, f32>,
    dy: ArrayView2<'_, f32>,
    (magnitudes, inverses): (&[f32], &[f32]),
    d_magnitudes: &mut [f32],
) {
    let matrices =
        unscaled.axis_chunks_iter_mut(Axis(1), COLUMNS_PER_TASK).zip(dy.axis_chunks_iter(Axis(1), COLUMNS_PER_TASK));
    let factors = magnitudes.chunks(COLUMNS_PER_TASK).zip(inverses.chunks(COLUMNS_PER_TASK));
    let tasks = matrices.zip(factors).zip(d_magnitudes.chunks_mut(COLUMNS_PER_TASK));
    parallel::for_each(tasks, |(((mut unscaled, dy), (magnitudes, inverses)), d_magnitudes)| {
        for (unscaled, dy) in unscaled.outer_iter_mut().zip(dy.outer_iter()) {
            let columns = Zip::from(unscaled).and(dy).and(magnitudes).and(inverses).and(&mut *d_magnitudes);
            columns.for_each(|z, dy, magnitude, inverse, d_magnitude| {
                *d_magnitude += dy * *z * inverse;
                *z = dy * magnitude * inverse;
            });
        }
    });
}
