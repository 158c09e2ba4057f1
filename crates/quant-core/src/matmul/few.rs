//! The product for a few rows, as in generation. Weights go from their codes to the multiplier with no panel between.

use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};

use super::kernel::Write;
use super::matrix::{Matrix, Source};
use super::rows::{NibbleRows, ROWS_AHEAD, Rows, with_rows};
use crate::simd::{LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

/// Rows that share one decoding of the weights.
const BAND: usize = 4;
/// Floats of the left operand that stay in the first-level cache.
const HELD: usize = 4096;

/// Multiplies `lhs` by `rhs`, which is no wider than a panel. `memory` is a worker's.
#[inline(always)]
pub(super) fn multiply_few<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    rhs: Matrix<'_>,
    mut out: ArrayViewMut2<'_, f32>,
    write: Write,
    memory: &mut [Line],
) {
    for (lhs, mut out) in lhs.axis_chunks_iter(Axis(0), BAND).zip(out.axis_chunks_iter_mut(Axis(0), BAND)) {
        let depth = if lhs.nrows() == 1 { HELD } else { HELD / BAND };
        for (stretch, lhs) in lhs.axis_chunks_iter(Axis(1), depth).enumerate() {
            let rhs = rhs.window(stretch * depth, lhs.ncols(), 0, out.ncols());
            let write = Write { add: write.add || stretch > 0, ..write };
            if let Some(weights) = double_runs(rhs).filter(|_| lhs.nrows() == 1) {
                dot_nibbles(s, lhs, weights, &mut out, write, memory);
                continue;
            }
            with_rows!(
                rhs,
                |rows| add_rows(s, lhs, rows, &mut out, write, memory),
                match lhs.nrows() {
                    1 => dot_rows::<S, 1>(s, lhs, rows, &mut out, write, memory),
                    _ => dot_rows::<S, BAND>(s, lhs, rows, &mut out, write, memory),
                }
            );
        }
    }
}

/// The columns of `rhs`, if [`NibbleBlocks::dot`] can take them.
#[inline(always)]
fn double_runs(rhs: Matrix<'_>) -> Option<NibbleRows<'_>> {
    let Source::Packed(window) = rhs.0 else { return None };
    let aligned = (window.start | window.pitch | window.columns).is_multiple_of(2 * NibbleBlocks::RUN);
    window.nibble_rows().filter(|rows| window.transposed && aligned && rows.1.has_double_runs())
}

/// [`dot_rows`] for generation's usual case. The one row is shuffled once, so that the codes need not be put in order.
#[inline(always)]
fn dot_nibbles<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    NibbleRows(window, blocks): NibbleRows<'_>,
    out: &mut ArrayViewMut2<'_, f32>,
    write: Write,
    memory: &mut [Line],
) {
    let held = memory[..lhs.ncols() / LANES].as_chunks_mut::<4>().0;
    lhs.read(
        s,
        0,
        #[inline(always)]
        |line, values| held[line / 4][line % 4] = values.to_array(),
    );
    for lines in held.iter_mut() {
        let in_order = *lines;
        for (place, value) in lines.as_flattened_mut().iter_mut().enumerate() {
            *value = in_order.as_flattened()[S::shuffled_from(place)];
        }
    }
    for (row, out) in out.row_mut(0).into_iter().enumerate() {
        blocks.prefetch(s, window.start + (row + ROWS_AHEAD) * window.pitch, window.columns);
        write.put(blocks.dot(s, window.start + row * window.pitch, held), out);
    }
}

/// Each output is the dot product of a row of `lhs` with a row of `weights`.
#[inline(always)]
fn dot_rows<S: Simd, const ROWS: usize>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    weights: impl Rows,
    out: &mut ArrayViewMut2<'_, f32>,
    write: Write,
    memory: &mut [Line],
) {
    let held: &mut [[Line; ROWS]] = &mut memory.as_chunks_mut().0[..lhs.ncols().div_ceil(LANES)];
    #[allow(clippy::needless_range_loop, reason = "the row is the inner index")]
    for row in 0..ROWS {
        lhs.read(
            s,
            row.min(lhs.nrows() - 1),
            #[inline(always)]
            |line, values| held[line][row] = values.to_array(),
        );
    }
    for column in 0..weights.dim().0 {
        let (mut sums, mut resting) = ([s.splat(0.0); ROWS], s.splat(0.0));
        weights.read(
            s,
            column,
            #[inline(always)]
            |line, values| {
                for (sum, lhs) in sums.iter_mut().zip(&held[line]) {
                    *sum = values.mul_add(s.load(lhs), *sum);
                }
                // One row alternates between two sums, so that no multiply-add waits for the one before.
                if ROWS == 1 {
                    std::mem::swap(&mut sums[0], &mut resting);
                }
            },
        );
        sums[0] = sums[0] + resting;
        for (row, sum) in sums.iter().enumerate() {
            if let Some(out) = out.get_mut((row, column)) {
                write.put(sum.sum(), out);
            }
        }
    }
}

/// Each row of the output is a weighted sum of the rows of `weights`.
#[inline(always)]
fn add_rows<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    weights: impl Rows,
    out: &mut ArrayViewMut2<'_, f32>,
    write: Write,
    memory: &mut [Line],
) {
    let (rows, lines) = (lhs.nrows(), out.ncols().div_ceil(LANES));
    let (sums, decoded) = memory[..(rows + 1) * lines].split_at_mut(rows * lines);
    sums.fill([0.0; LANES]);
    for k in 0..lhs.ncols() {
        weights.read(
            s,
            k,
            #[inline(always)]
            |line, values| decoded[line] = values.to_array(),
        );
        for (row, sums) in sums.chunks_exact_mut(lines).enumerate() {
            let factor = s.splat(lhs[[row, k]]);
            for (sum, values) in sums.iter_mut().zip(&*decoded) {
                *sum = s.load(values).mul_add(factor, s.load(sum)).to_array();
            }
        }
    }
    for (row, sums) in sums.chunks_exact(lines).enumerate() {
        out.slice_mut(s![row, ..]).iter_mut().zip(sums.as_flattened()).for_each(|(out, &sum)| write.put(sum, out));
    }
}
