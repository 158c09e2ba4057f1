//! Decoding the operands into the layouts that the tiles read.

use ndarray::{ArrayView2, Axis, s};

use super::panel_index;
use crate::matmul::kernel::{PANEL_DEPTH, Spare};
use crate::matmul::matrix::{Matrix, Source};
use crate::matmul::rows::{NibbleRows, Rows, with_rows};
use crate::simd::{Floats, LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

/// The vectors in a row of a packed band.
const BAND_ROW_LINES: usize = PANEL_DEPTH / LANES;

/// Fills `panel` with `rhs`, which is `[depth, columns]`.
#[inline(always)]
pub(super) fn pack_panel<S: Simd>(s: S, rhs: Matrix<'_>, panel: &mut [Line], spare: &mut Spare) {
    if let Source::Packed(window) = rhs.0
        && window.transposed
        && let Some(rows) = window.nibble_rows()
    {
        pack_transposed_nibbles(s, rows, panel);
        return;
    }
    with_rows!(rhs, |rows| {
        straight => pack_straight(s, rows, panel),
        transposed => pack_transposed(s, rows, panel, spare),
    });
}

/// Packs a `source` that is stored as `[depth, columns]`.
#[inline(always)]
fn pack_straight<S: Simd>(s: S, source: impl Rows, panel: &mut [Line]) {
    let (depth, _) = source.dim();
    for k in 0..depth {
        source.read(
            s,
            k,
            #[inline(always)]
            |line, values| panel[panel_index::<S>(depth, k, line)] = values.to_array(),
        );
    }
}

/// Packs a `source` that is stored as `[columns, depth]`. Sixteen of its rows at a time are decoded into squares of
/// 16 × 16 floats, and each square is transposed in the registers.
#[inline(always)]
fn pack_transposed<S: Simd>(s: S, source: impl Rows, panel: &mut [Line], squares: &mut Spare) {
    let (columns, depth) = source.dim();
    for line in 0..columns.div_ceil(LANES) {
        let lanes = LANES.min(columns - line * LANES);
        if lanes < LANES {
            squares.fill([[0.0; LANES]; LANES]);
        }
        #[allow(clippy::needless_range_loop, reason = "the lane is the inner index")]
        for lane in 0..lanes {
            source.read(
                s,
                line * LANES + lane,
                #[inline(always)]
                |square, values| squares[square][lane] = values.to_array(),
            );
        }
        for (square, rows) in squares[..depth.div_ceil(LANES)].iter().enumerate() {
            let mut vectors = [s.splat(0.0); LANES];
            for lane in 0..LANES {
                vectors[lane] = s.load(&rows[lane]);
            }
            // The loop borrows the vectors. Taken by value, AVX2's are copied through the stack, and the loads stall.
            for (step, values) in Floats::transpose(vectors).iter().enumerate() {
                let k = square * LANES + step;
                if k < depth {
                    panel[panel_index::<S>(depth, k, line)] = values.to_array();
                }
            }
        }
    }
}

/// A faster [`pack_transposed`] for the usual 4-bit weights, which transposes the codes before it decodes them.
#[inline(always)]
fn pack_transposed_nibbles<S: Simd>(s: S, source: NibbleRows<'_>, panel: &mut [Line]) {
    let NibbleRows { window, blocks } = source;
    let depth = window.columns;
    for (line, first_row) in (0..window.rows).step_by(LANES).enumerate() {
        for row in first_row + LANES..first_row + 2 * LANES {
            blocks.prefetch(s, window.row_start(row), depth);
        }
        blocks.decode_transposed::<S, { PANEL_DEPTH / NibbleBlocks::RUN }>(
            s,
            (first_row..window.rows).map(|row| window.row_start(row)),
            depth,
            #[inline(always)]
            |k, eight_steps| {
                // One bounds check covers all eight stores.
                let out = &mut panel[panel_index::<S>(depth, k, line)..][..=7 * S::TILE_VECTORS];
                for (step, values) in eight_steps.iter().enumerate() {
                    out[step * S::TILE_VECTORS] = values.to_array();
                }
            },
        );
    }
}

/// Copies `lhs`, which is `[rows, depth]`, into `buffer` with contiguous rows. A strided band is usually a transposed
/// one, so it is read by columns, and transposed in squares of 16 × 16 floats.
#[inline(always)]
pub(super) fn pack_band<'a, S: Simd>(s: S, lhs: ArrayView2<'_, f32>, buffer: &'a mut [Line]) -> ArrayView2<'a, f32> {
    let (rows, depth) = lhs.dim();
    for (down, sixteen_rows) in lhs.axis_chunks_iter(Axis(0), LANES).enumerate() {
        for (across, square) in sixteen_rows.axis_chunks_iter(Axis(1), LANES).enumerate() {
            let mut columns = [s.splat(0.0); LANES];
            for (k, column) in columns[..square.ncols()].iter_mut().enumerate() {
                square.t().read(
                    s,
                    k,
                    #[inline(always)]
                    |_, values| *column = values,
                );
            }
            for (row, values) in Floats::transpose(columns).iter().enumerate() {
                buffer[(down * LANES + row) * BAND_ROW_LINES + across] = values.to_array();
            }
        }
    }
    let band = ArrayView2::from_shape((rows, PANEL_DEPTH), buffer.as_flattened()).expect("the footprint covers a band");
    band.slice_move(s![.., ..depth])
}
