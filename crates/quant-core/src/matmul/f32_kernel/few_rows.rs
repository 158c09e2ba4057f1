//! The product for a few rows, as in generation. Weights go from their codes to the multiplier with no panel between.

use ndarray::{ArrayView2, ArrayViewMut2, s};

use super::FEW_ROWS_AT_ONCE;
use crate::matmul::kernel::Epilogue;
use crate::matmul::matrix::{Matrix, Source};
use crate::matmul::rows::{NibbleRows, ROWS_AHEAD, Rows, with_rows};
use crate::simd::{LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

/// Multiplies `lhs` by `rhs` in the way that suits how `rhs` is stored.
#[inline(always)]
pub(super) fn multiply<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,        // [rows, depth]
    rhs: Matrix<'_>,                 // [depth, columns]
    mut out: ArrayViewMut2<'_, f32>, // [rows, columns]
    epilogue: Epilogue,
    buffer: &mut [Line],
) {
    if lhs.nrows() == 1
        && let Some(weights) = columns_in_double_runs(rhs)
    {
        dot_nibbles(s, lhs, weights, &mut out, epilogue, buffer);
        return;
    }
    with_rows!(rhs, |weights| {
        straight => add_rows(s, lhs, weights, &mut out, epilogue, buffer),
        transposed => match lhs.nrows() {
            1 => dot_rows::<S, 1>(s, lhs, weights, &mut out, epilogue, buffer),
            _ => dot_rows::<S, FEW_ROWS_AT_ONCE>(s, lhs, weights, &mut out, epilogue, buffer),
        },
    });
}

/// The columns of `rhs`, if they are stored in the way that [`NibbleBlocks::dot`] needs.
#[inline(always)]
fn columns_in_double_runs(rhs: Matrix<'_>) -> Option<NibbleRows<'_>> {
    if let Source::Packed(window) = rhs.0
        && window.transposed
        && window.is_aligned_to(2 * NibbleBlocks::RUN)
        && let Some(rows) = window.nibble_rows()
        && rows.blocks.has_double_runs()
    {
        return Some(rows);
    }
    None
}

/// A faster [`dot_rows`] for one row and the usual 4-bit weights. The row is shuffled once, into the order in which
/// codes are cheapest to decode, so that the weights need not be put in order.
#[inline(always)]
fn dot_nibbles<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,         // [1, depth]
    weights: NibbleRows<'_>,          // [columns, depth]
    out: &mut ArrayViewMut2<'_, f32>, // [1, columns]
    epilogue: Epilogue,
    buffer: &mut [Line],
) {
    // Four vectors are the 64 values that are shuffled together.
    let shuffled = buffer[..lhs.ncols() / LANES].as_chunks_mut::<4>().0;
    lhs.read(
        s,
        0,
        #[inline(always)]
        |line, values| shuffled[line / 4][line % 4] = values.to_array(),
    );
    for lines in shuffled.iter_mut() {
        let in_order = *lines;
        for (place, value) in lines.as_flattened_mut().iter_mut().enumerate() {
            *value = in_order.as_flattened()[S::shuffled_from(place)];
        }
    }

    let NibbleRows { window, blocks } = weights;
    for (column, out) in out.row_mut(0).into_iter().enumerate() {
        blocks.prefetch(s, window.row_start(column + ROWS_AHEAD), window.columns);
        epilogue.store(blocks.dot(s, window.row_start(column), shuffled), out);
    }
}

/// Computes each output as the dot product of a row of `lhs` with a row of `weights`.
#[inline(always)]
fn dot_rows<S: Simd, const ROWS: usize>(
    s: S,
    lhs: ArrayView2<'_, f32>,         // [at most ROWS, depth]
    weights: impl Rows,               // [columns, depth]
    out: &mut ArrayViewMut2<'_, f32>, // [at most ROWS, columns]
    epilogue: Epilogue,
    buffer: &mut [Line],
) {
    // The rows are interleaved a vector at a time. If there are fewer than `ROWS`, the last one is repeated.
    let interleaved: &mut [[Line; ROWS]] = &mut buffer.as_chunks_mut().0[..lhs.ncols().div_ceil(LANES)];
    #[allow(clippy::needless_range_loop, reason = "the row is the inner index")]
    for row in 0..ROWS {
        lhs.read(
            s,
            row.min(lhs.nrows() - 1),
            #[inline(always)]
            |line, values| interleaved[line][row] = values.to_array(),
        );
    }

    let (columns, _) = weights.dim();
    for column in 0..columns {
        let mut sums = [s.splat(0.0); ROWS];
        let mut alternate_sum = s.splat(0.0);
        weights.read(
            s,
            column,
            #[inline(always)]
            |line, values| {
                for (sum, lhs) in sums.iter_mut().zip(&interleaved[line]) {
                    *sum = values.mul_add(s.load(lhs), *sum);
                }
                // A single row alternates between two sums, so that no multiply-add waits for the one before.
                if ROWS == 1 {
                    std::mem::swap(&mut sums[0], &mut alternate_sum);
                }
            },
        );
        sums[0] = sums[0] + alternate_sum;
        for (row, sum) in sums.iter().enumerate() {
            if let Some(out) = out.get_mut((row, column)) {
                epilogue.store(sum.sum(), out);
            }
        }
    }
}

/// Computes each row of the output as a weighted sum of the rows of `weights`.
#[inline(always)]
fn add_rows<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,         // [rows, depth]
    weights: impl Rows,               // [depth, columns]
    out: &mut ArrayViewMut2<'_, f32>, // [rows, columns]
    epilogue: Epilogue,
    buffer: &mut [Line],
) {
    let (rows, depth) = lhs.dim();
    let lines = out.ncols().div_ceil(LANES);
    let (sums, decoded) = buffer[..(rows + 1) * lines].split_at_mut(rows * lines); // [rows, lines] and [lines]
    sums.fill([0.0; LANES]);
    for k in 0..depth {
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
        for (out, &sum) in out.slice_mut(s![row, ..]).iter_mut().zip(sums.as_flattened()) {
            epilogue.store(sum, out);
        }
    }
}
