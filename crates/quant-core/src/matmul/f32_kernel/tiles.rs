//! The microkernel: a tile of the output, summed in registers.

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use crate::matmul::kernel::TILE_ROWS;
use crate::matmul::store::{Epilogue, prefetch_down, prefetch_tile, row_stride_in_bytes, store_tile};
use crate::simd::{Floats, LANES, Line, Simd};

/// Multiplies `band`, whose rows are contiguous, by a packed panel as wide as `out`.
#[inline(always)]
pub(super) fn multiply_band<S: Simd>(
    s: S,
    mut band: ArrayView2<'_, f32>, // [rows, depth]
    panel: &[Line],
    mut out: ArrayViewMut2<'_, f32>, // [rows, columns]
    epilogue: Epilogue,
) {
    while band.nrows() > 0 {
        // The rows that are left over take shorter tiles.
        let rows = match band.nrows() {
            TILE_ROWS.. => TILE_ROWS,
            4.. => 4,
            2.. => 2,
            _ => 1,
        };
        let (lhs_rows, later_lhs) = band.split_at(Axis(0), rows);
        let (out_rows, later_out) = out.split_at(Axis(0), rows);
        match rows {
            TILE_ROWS => multiply_row_of_tiles::<S, TILE_ROWS>(s, lhs_rows, panel, out_rows, epilogue),
            4 => multiply_row_of_tiles::<S, 4>(s, lhs_rows, panel, out_rows, epilogue),
            2 => multiply_row_of_tiles::<S, 2>(s, lhs_rows, panel, out_rows, epilogue),
            _ => multiply_row_of_tiles::<S, 1>(s, lhs_rows, panel, out_rows, epilogue),
        }
        band = later_lhs;
        out = later_out;
    }
}

/// Multiplies `ROWS` rows by each strip of the panel.
#[inline(always)]
fn multiply_row_of_tiles<S: Simd, const ROWS: usize>(
    s: S,
    lhs: ArrayView2<'_, f32>, // [ROWS, depth]
    panel: &[Line],
    mut out: ArrayViewMut2<'_, f32>, // [ROWS, columns]
    epilogue: Epilogue,
) {
    let depth = lhs.ncols();
    let columns = out.ncols();
    let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = lhs.index_axis_move(Axis(0), index).to_slice().expect("a band's rows are contiguous");
    }

    let lhs_stride = row_stride_in_bytes(&lhs);
    let next_rows = lhs.as_ptr().addr().wrapping_add(lhs_stride.wrapping_mul(ROWS));
    let mut lines_to_prefetch = 0..depth.div_ceil(LANES);

    let strips = panel.chunks(depth * S::TILE_VECTORS);
    for (strip, column) in strips.zip((0..columns).step_by(LANES * S::TILE_VECTORS)) {
        // The next rows of the band are fetched a little at each strip, so that they are there when their turn comes.
        for line in lines_to_prefetch.by_ref().take(S::TILE_VECTORS) {
            prefetch_down::<S, ROWS>(s, next_rows.wrapping_add(line * size_of::<Line>()), lhs_stride);
        }
        prefetch_tile::<S, ROWS>(s, &out, column, S::TILE_VECTORS);
        match (columns - column).div_ceil(LANES).min(S::TILE_VECTORS) {
            4 => store_tile(s, sum_tile::<S, ROWS, 4>(s, rows, strip), &mut out, column, epilogue),
            3 => store_tile(s, sum_tile::<S, ROWS, 3>(s, rows, strip), &mut out, column, epilogue),
            2 => store_tile(s, sum_tile::<S, ROWS, 2>(s, rows, strip), &mut out, column, epilogue),
            _ => store_tile(s, sum_tile::<S, ROWS, 1>(s, rows, strip), &mut out, column, epilogue),
        }
    }
}

/// The inner loop: `[ROWS, depth] · [depth, 16 · VECTORS]`.
#[inline(always)]
fn sum_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    mut rows: [&[f32]; ROWS],
    strip: &[Line],
) -> [[Floats<S>; VECTORS]; ROWS] {
    // Slicing everything to one length first removes the bounds checks from the loop.
    let steps = strip.chunks_exact(S::TILE_VECTORS);
    let depth = steps.len();
    for row in &mut rows {
        *row = &row[..depth];
    }
    let mut sums = [[s.splat(0.0); VECTORS]; ROWS];
    for (k, lines) in (0..depth).zip(steps) {
        let mut rhs = [s.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            rhs[vector] = s.load(&lines[vector]);
        }
        for row in 0..ROWS {
            let lhs = s.splat(rows[row][k]);
            for vector in 0..VECTORS {
                sums[row][vector] = lhs.mul_add(rhs[vector], sums[row][vector]);
            }
        }
    }
    sums
}
