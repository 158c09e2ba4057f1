//! The microkernel: a tile of the output, summed in registers.

use ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};

use super::TILE_ROWS;
use crate::matmul::kernel::Epilogue;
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
    let out_stride = row_stride_in_bytes(&out);
    let next_rows = lhs.as_ptr().addr().wrapping_add(lhs_stride.wrapping_mul(ROWS));
    let mut lines_to_prefetch = 0..depth.div_ceil(LANES);

    let strips = panel.chunks(depth * S::TILE_VECTORS);
    for (strip, column) in strips.zip((0..columns).step_by(LANES * S::TILE_VECTORS)) {
        // The next rows of the band are fetched a little at each strip, so that they are there when their turn comes.
        for line in lines_to_prefetch.by_ref().take(S::TILE_VECTORS) {
            prefetch_down::<S, ROWS>(s, next_rows.wrapping_add(line * size_of::<Line>()), lhs_stride);
        }
        // The tile's part of the output arrives while its sums are computed.
        for vector in 0..S::TILE_VECTORS {
            let last_column = column + vector * LANES + LANES - 1;
            prefetch_down::<S, ROWS>(s, out.as_ptr().addr() + size_of::<f32>() * last_column, out_stride);
        }
        match (columns - column).div_ceil(LANES).min(S::TILE_VECTORS) {
            4 => store_tile(s, sum_tile::<S, ROWS, 4>(s, rows, strip), &mut out, column, epilogue),
            3 => store_tile(s, sum_tile::<S, ROWS, 3>(s, rows, strip), &mut out, column, epilogue),
            2 => store_tile(s, sum_tile::<S, ROWS, 2>(s, rows, strip), &mut out, column, epilogue),
            _ => store_tile(s, sum_tile::<S, ROWS, 1>(s, rows, strip), &mut out, column, epilogue),
        }
    }
}

/// A negative stride wraps, and so do the addresses that are computed from it.
#[inline(always)]
fn row_stride_in_bytes(matrix: &ArrayRef2<f32>) -> usize {
    (matrix.stride_of(Axis(0)) as usize).wrapping_mul(size_of::<f32>())
}

/// Prefetches `address`, and the same place in the rows below it.
#[inline(always)]
fn prefetch_down<S: Simd, const ROWS: usize>(s: S, address: usize, row_stride: usize) {
    for row in 0..ROWS {
        s.prefetch(address.wrapping_add(row_stride.wrapping_mul(row)));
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

/// Stores a tile's sums in `out`, from `column` on.
#[inline(always)]
fn store_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: [[Floats<S>; VECTORS]; ROWS],
    out: &mut ArrayViewMut2<'_, f32>,
    column: usize,
    epilogue: Epilogue,
) {
    if out.stride_of(Axis(1)) != 1 || column + VECTORS * LANES > out.ncols() {
        let mut scaled = [[[0.0; LANES]; VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                scaled[row][vector] = (sums[row][vector] * epilogue.scale).to_array();
            }
        }
        store_ragged(scaled.as_flattened().as_flattened(), VECTORS * LANES, out, column, epilogue.add);
        return;
    }
    for (row, sums) in sums.iter().enumerate() {
        let out = out.row_mut(row).into_slice().expect("the column stride is one");
        let out = &mut out[column..][..VECTORS * LANES].as_chunks_mut().0[..VECTORS];
        for vector in 0..VECTORS {
            let scaled = sums[vector] * epilogue.scale;
            let value = if epilogue.add { s.load(&out[vector]) + scaled } else { scaled };
            out[vector] = value.to_array();
        }
    }
}

/// Stores a scaled tile of `width` columns that overhangs the output, or whose output is strided.
#[inline(never)]
fn store_ragged(tile: &[f32], width: usize, out: &mut ArrayViewMut2<'_, f32>, column: usize, add: bool) {
    let store = |(out, value): (&mut f32, &f32)| *out = if add { *out + value } else { *value };
    for (row, values) in tile.chunks(width).enumerate() {
        let mut out = out.row_mut(row);
        match out.as_slice_mut() {
            Some(out) => out[column..].iter_mut().zip(values).for_each(store),
            None => out.iter_mut().skip(column).zip(values).for_each(store),
        }
    }
}
