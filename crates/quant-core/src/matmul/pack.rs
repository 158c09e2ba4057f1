//! Decoding operands into the layouts that the microkernel reads.

use ndarray::{ArrayView2, Axis, s};

use super::matrix::{Matrix, Source};
use super::rows::{NibbleRows, Rows, with_rows};
use super::{DEPTH, panel_index};
use crate::simd::{Floats, LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

const STAGED_LINES: usize = DEPTH / LANES;

/// Fills `panel` with `rhs`, which has at most `DEPTH` rows and `PANEL_WIDTH` columns.
#[inline(always)]
pub(super) fn pack_panel<S: Simd>(s: S, rhs: Matrix<'_>, panel: &mut [Line], staging: &mut [Line]) {
    if let Source::Packed(window) = rhs.0
        && let Some(rows) = window.nibble_rows().filter(|_| window.transposed)
    {
        return pack_nibbles(s, rows, panel);
    }
    with_rows!(rhs, |rows| pack_straight(s, rows, panel), pack_transposed(s, rows, panel, staging));
}

#[inline(always)]
fn pack_straight<S: Simd>(s: S, source: impl Rows, panel: &mut [Line]) {
    let depth = source.dim().0;
    for k in 0..depth {
        source.read(
            s,
            k,
            #[inline(always)]
            |line, values| panel[panel_index::<S>(depth, k, line)] = values.to_array(),
        );
    }
}

/// [`pack_transposed`] for the usual 4-bit weights.
#[inline(always)]
fn pack_nibbles<S: Simd>(s: S, NibbleRows(window, blocks): NibbleRows<'_>, panel: &mut [Line]) {
    let (depth, start) = (window.columns, |row: usize| window.start + row * window.pitch);
    for (line, first) in (0..window.rows).step_by(LANES).enumerate() {
        for row in first + LANES..first + 2 * LANES {
            blocks.prefetch(s, start(row), depth);
        }
        blocks.decode_across::<S, { DEPTH / NibbleBlocks::RUN }>(
            s,
            (first..window.rows).map(start),
            depth,
            #[inline(always)]
            |k, values| {
                let out = &mut panel[panel_index::<S>(depth, k, line)..][..=7 * S::TILE_VECTORS];
                for (step, values) in values.iter().enumerate() {
                    out[step * S::TILE_VECTORS] = values.to_array();
                }
            },
        );
    }
}

/// Each row of `source` is a column of the panel.
#[inline(always)]
fn pack_transposed<S: Simd>(s: S, source: impl Rows, panel: &mut [Line], staging: &mut [Line]) {
    let (columns, depth) = source.dim();
    let staging: &mut [[Line; LANES]] = &mut staging.as_chunks_mut().0[..STAGED_LINES];
    for line in 0..columns.div_ceil(LANES) {
        let lanes = LANES.min(columns - line * LANES);
        if lanes < LANES {
            staging.fill([[0.0; LANES]; LANES]);
        }
        #[allow(clippy::needless_range_loop, reason = "the lane is the inner index")]
        for lane in 0..lanes {
            source.read(
                s,
                line * LANES + lane,
                #[inline(always)]
                |square, values| staging[square][lane] = values.to_array(),
            );
        }
        for (square, rows) in staging[..depth.div_ceil(LANES)].iter().enumerate() {
            let mut vectors = [s.splat(0.0); LANES];
            for lane in 0..LANES {
                vectors[lane] = s.load(&rows[lane]);
            }
            // By reference: taken by value, AVX2's vectors are copied through the stack, and the loads stall.
            for (step, values) in Floats::transpose(vectors).iter().enumerate() {
                let k = square * LANES + step;
                if k < depth {
                    panel[panel_index::<S>(depth, k, line)] = values.to_array();
                }
            }
        }
    }
}

/// A copy of `lhs`, which has at most `STAGED_ROWS` rows and `DEPTH` columns, with contiguous rows.
#[inline(always)]
pub(super) fn stage_rows<'a, S: Simd>(s: S, lhs: ArrayView2<'_, f32>, staging: &'a mut [Line]) -> ArrayView2<'a, f32> {
    let (rows, depth) = lhs.dim();
    for (band, lhs) in lhs.axis_chunks_iter(Axis(0), LANES).enumerate() {
        for (square, lhs) in lhs.axis_chunks_iter(Axis(1), LANES).enumerate() {
            let mut columns = [s.splat(0.0); LANES];
            for (k, column) in columns[..lhs.ncols()].iter_mut().enumerate() {
                lhs.t().read(
                    s,
                    k,
                    #[inline(always)]
                    |_, values| *column = values,
                );
            }
            for (row, values) in Floats::transpose(columns).iter().enumerate() {
                staging[(band * LANES + row) * STAGED_LINES + square] = values.to_array();
            }
        }
    }
    let staged = ArrayView2::from_shape((rows, DEPTH), staging.as_flattened()).expect("the staging area is this large");
    staged.slice_move(s![.., ..depth])
}
