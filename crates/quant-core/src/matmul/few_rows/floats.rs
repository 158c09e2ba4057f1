//! A few rows in f32. Weights go from their codes to the multiplier with no panel between.

use ndarray::s;

use crate::matmul::matrix::{Matrix, Source};
use crate::matmul::piece::Piece;
use crate::matmul::rows::{NibbleRows, ROWS_AHEAD, Rows, with_rows};
use crate::simd::{LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

/// The depth of a piece of one row. That many floats stay in the first-level cache.
pub(super) const SINGLE_ROW_DEPTH: usize = 4096;
/// How many rows share one decoding of the weights.
const ROWS_AT_ONCE: usize = 4;
/// The most columns in a piece. Their sums stay in the first-level cache.
const STRIP_COLUMNS: usize = 320;
/// The columns whose 4-bit weights stay in that cache while many rows pass them.
const CACHED_COLUMNS: usize = 16;

pub(super) fn multiply<S: Simd>(s: S, mut piece: Piece<'_>, scratch: &mut [Line]) {
    piece.for_each_strip(STRIP_COLUMNS, |mut strip| {
        strip.for_each_band(ROWS_AT_ONCE, |mut band| {
            let depth = if band.lhs.nrows() == 1 { SINGLE_ROW_DEPTH } else { SINGLE_ROW_DEPTH / ROWS_AT_ONCE };
            band.for_each_stretch(depth, |stretch| {
                s.enable(
                    #[inline(always)]
                    || multiply_stretch(s, stretch, scratch),
                );
            });
        });
    });
}

/// Multiplies in the way that suits how the weights are stored.
#[inline(always)]
fn multiply_stretch<S: Simd>(s: S, piece: Piece<'_>, buffer: &mut [Line]) {
    if piece.lhs.nrows() == 1
        && let Some(weights) = columns_in_double_runs(piece.rhs)
    {
        dot_nibbles::<S, 1>(s, piece, weights, buffer);
        return;
    }
    with_rows!(piece.rhs, |weights| {
        straight => add_rows(s, piece, weights, buffer),
        transposed => match piece.lhs.nrows() {
            1 => dot_rows::<S, 1>(s, piece, weights, buffer),
            _ => dot_rows::<S, ROWS_AT_ONCE>(s, piece, weights, buffer),
        },
    });
}

/// The columns of `rhs`, if they are stored in the way that [`NibbleBlocks::dot`] needs.
#[inline(always)]
pub(super) fn columns_in_double_runs(rhs: Matrix<'_>) -> Option<NibbleRows<'_>> {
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

/// A faster [`dot_rows`] for the usual 4-bit weights, which takes `ROWS` rows at a time. The rows are shuffled once,
/// into the order in which codes are cheapest to decode, so that the weights need not be put in order.
#[inline(always)]
pub(super) fn dot_nibbles<S: Simd, const ROWS: usize>(
    s: S,
    piece: Piece<'_>,
    weights: NibbleRows<'_>, // [columns, depth]
    buffer: &mut [Line],
) {
    let Piece { lhs, mut out, epilogue, .. } = piece;
    let (rows, columns) = out.dim();
    // Four vectors are the 64 values that are shuffled together. The last row stands in for any that are missing.
    let steps = lhs.ncols() / (4 * LANES);
    let shuffled: &mut [[[Line; 4]; ROWS]] = buffer.as_chunks_mut().0.as_chunks_mut().0;
    let shuffled = &mut shuffled[..rows.div_ceil(ROWS) * steps]; // [tiles, steps]
    for row in 0..rows.next_multiple_of(ROWS) {
        lhs.read(
            s,
            row.min(rows - 1),
            #[inline(always)]
            |line, values| shuffled[row / ROWS * steps + line / 4][row % ROWS][line % 4] = values.to_array(),
        );
    }
    for lines in shuffled.as_flattened_mut() {
        let in_order = *lines;
        for (place, value) in lines.as_flattened_mut().iter_mut().enumerate() {
            *value = in_order.as_flattened()[S::shuffled_from(place)];
        }
    }

    let NibbleRows { window, blocks } = weights;
    for first_column in (0..columns).step_by(CACHED_COLUMNS) {
        for (tile, x) in shuffled.chunks_exact(steps).enumerate() {
            for column in first_column..columns.min(first_column + CACHED_COLUMNS) {
                blocks.prefetch(s, window.row_start(column + ROWS_AHEAD), window.columns);
                for (row, sum) in blocks.dot(s, window.row_start(column), x).into_iter().enumerate() {
                    if let Some(out) = out.get_mut((tile * ROWS + row, column)) {
                        epilogue.store(sum, out);
                    }
                }
            }
        }
    }
}

/// Computes each output as the dot product of one of at most `ROWS` rows with a row of `weights`.
#[inline(always)]
fn dot_rows<S: Simd, const ROWS: usize>(
    s: S,
    piece: Piece<'_>,
    weights: impl Rows, // [columns, depth]
    buffer: &mut [Line],
) {
    let Piece { lhs, mut out, epilogue, .. } = piece;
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
pub(super) fn add_rows<S: Simd>(
    s: S,
    piece: Piece<'_>,
    weights: impl Rows, // [depth, columns]
    buffer: &mut [Line],
) {
    let Piece { lhs, mut out, epilogue, .. } = piece;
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
