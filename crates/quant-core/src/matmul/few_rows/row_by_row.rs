//! Many rows in f32, each summed in the order that `floats` takes for a single row. The weights are decoded once for
//! all of them.

use super::floats::{SINGLE_ROW_DEPTH, add_rows, columns_in_double_runs, dot_nibbles};
use crate::matmul::piece::Piece;
use crate::matmul::rows::{Rows, with_rows};
use crate::simd::{Floats, LANES, Line, Simd};

/// The most floats of the left operand in a piece. They stay in the second-level cache.
const BAND_FLOATS: usize = 1 << 15;
/// The most rows in a piece.
const BAND_ROWS: usize = 32;
/// The rows that share one decoding of 4-bit weights, in the registers.
const ROWS_PER_DECODING: usize = 4;
/// The columns that are decoded into the first-level cache at a time. Every tile's side divides this.
const DECODED_COLUMNS: usize = 4;

pub(super) fn multiply<S: Simd>(s: S, mut piece: Piece<'_>, scratch: &mut [Line]) {
    piece.for_each_stretch(SINGLE_ROW_DEPTH, |mut stretch| {
        let rows = (BAND_FLOATS / stretch.lhs.ncols().next_multiple_of(LANES)).next_multiple_of(DECODED_COLUMNS);
        stretch.for_each_band(rows.min(BAND_ROWS), |band| {
            s.enable(
                #[inline(always)]
                || multiply_band(s, band, scratch),
            );
        });
    });
}

#[inline(always)]
fn multiply_band<S: Simd>(s: S, piece: Piece<'_>, scratch: &mut [Line]) {
    if let Some(weights) = columns_in_double_runs(piece.rhs) {
        dot_nibbles::<S, ROWS_PER_DECODING>(s, piece, weights, scratch);
        return;
    }
    with_rows!(piece.rhs, |weights| {
        straight => add_rows(s, piece, weights, scratch),
        transposed => if const { S::TILE_VECTORS >= 4 } {
            dot_decoded::<S, 4>(s, piece, weights, scratch);
        } else {
            dot_decoded::<S, 2>(s, piece, weights, scratch);
        },
    });
}

/// Decodes a few columns at a time, and runs all rows over them in square tiles.
#[inline(always)]
fn dot_decoded<S: Simd, const SIDE: usize>(s: S, piece: Piece<'_>, weights: impl Rows, scratch: &mut [Line]) {
    let Piece { lhs, mut out, epilogue, .. } = piece;
    let (rows, columns) = out.dim();
    let lines = lhs.ncols().div_ceil(LANES);
    let (decoded, band) = scratch.split_at_mut(DECODED_COLUMNS * lines);
    let decoded: &mut [[Line; SIDE]] = decoded.as_chunks_mut().0;
    let band: &mut [[Line; SIDE]] = band[..rows.next_multiple_of(SIDE) * lines].as_chunks_mut().0;
    interleave(s, lhs, 0, band);

    for first_column in (0..columns).step_by(DECODED_COLUMNS) {
        interleave(s, weights, first_column, decoded);
        for (down, rows) in band.chunks_exact(lines).enumerate() {
            for (across, columns) in decoded.chunks_exact(lines).enumerate() {
                // These sums must wait in memory. Kept in registers, they would push the next loop's own out.
                let even = std::hint::black_box(sum_every_other(s, rows, columns));
                let odd = sum_every_other(s, &rows[1..], &columns[1..]);
                for row in 0..SIDE {
                    for column in 0..SIDE {
                        if let Some(out) = out.get_mut((down * SIDE + row, first_column + across * SIDE + column)) {
                            epilogue.store((even[row][column] + odd[row][column]).sum(), out);
                        }
                    }
                }
            }
        }
    }
}

/// Fills `out` with the rows of `source` from `first` on. Each `SIDE` rows are interleaved a vector at a time, and the
/// last row stands in for any that are missing.
#[inline(always)]
fn interleave<S: Simd, const SIDE: usize>(s: S, source: impl Rows, first: usize, out: &mut [[Line; SIDE]]) {
    let (rows, columns) = source.dim();
    for (tile, out) in out.chunks_exact_mut(columns.div_ceil(LANES)).enumerate() {
        #[allow(clippy::needless_range_loop, reason = "the row is the inner index")]
        for row in 0..SIDE {
            source.read(
                s,
                (first + tile * SIDE + row).min(rows - 1),
                #[inline(always)]
                |line, values| out[line][row] = values.to_array(),
            );
        }
    }
}

/// Sums the products of the first vector, the third and so on. A single row alternates between two sums in this way.
#[inline(always)]
fn sum_every_other<S: Simd, const SIDE: usize>(
    s: S,
    rows: &[[Line; SIDE]],
    columns: &[[Line; SIDE]],
) -> [[Floats<S>; SIDE]; SIDE] {
    let columns = &columns[..rows.len()];
    let mut sums = [[s.splat(0.0); SIDE]; SIDE];
    let mut line = 0;
    while line < rows.len() {
        for (row, sums) in sums.iter_mut().enumerate() {
            for (column, sum) in sums.iter_mut().enumerate() {
                *sum = s.load(&columns[line][column]).mul_add(s.load(&rows[line][row]), *sum);
            }
        }
        line += 2;
    }
    sums
}
