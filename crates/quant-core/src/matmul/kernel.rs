//! The microkernel: a tile of the output, summed in registers.

use ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};

use crate::simd::{Floats, LANES, Line, Simd};

pub(super) const TILE_ROWS: usize = 6;

/// How sums reach the output.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub scale: f32,
    pub add: bool,
}

impl Write {
    #[inline(always)]
    pub fn put(self, sum: f32, out: &mut f32) {
        *out = if self.add { *out + sum * self.scale } else { sum * self.scale };
    }
}

/// Multiplies `lhs`, whose rows are contiguous, by a packed panel as wide as `out`.
#[inline(always)]
pub(super) fn multiply_rows<S: Simd>(
    s: S,
    mut lhs: ArrayView2<'_, f32>,
    panel: &[Line],
    mut out: ArrayViewMut2<'_, f32>,
    write: Write,
) {
    while lhs.nrows() > 0 {
        let rows = match lhs.nrows() {
            TILE_ROWS.. => TILE_ROWS,
            4.. => 4,
            2.. => 2,
            _ => 1,
        };
        let (band, out_band);
        (band, lhs) = lhs.split_at(Axis(0), rows);
        (out_band, out) = out.split_at(Axis(0), rows);
        match rows {
            TILE_ROWS => multiply_band::<S, TILE_ROWS>(s, band, panel, out_band, write),
            4 => multiply_band::<S, 4>(s, band, panel, out_band, write),
            2 => multiply_band::<S, 2>(s, band, panel, out_band, write),
            _ => multiply_band::<S, 1>(s, band, panel, out_band, write),
        }
    }
}

#[inline(always)]
fn multiply_band<S: Simd, const ROWS: usize>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    panel: &[Line],
    mut out: ArrayViewMut2<'_, f32>,
    write: Write,
) {
    let (depth, width) = (lhs.ncols(), out.ncols());
    let mut rows: [&[f32]; ROWS] = [&[]; ROWS];
    for (index, row) in rows.iter_mut().enumerate() {
        *row = lhs.index_axis_move(Axis(0), index).to_slice().expect("rows are contiguous");
    }
    let strips = panel.chunks(depth * S::TILE_VECTORS).zip((0..width).step_by(LANES * S::TILE_VECTORS));
    let (lhs_pitch, out_pitch) = (byte_pitch(&lhs), byte_pitch(&out));
    // The next band's rows are fetched a little at each strip, so that they are there when it starts.
    let (lines, next_band) = (depth.div_ceil(LANES), lhs.as_ptr().addr().wrapping_add(lhs_pitch.wrapping_mul(ROWS)));
    let mut ahead = 0..lines;
    for (strip, column) in strips {
        for line in ahead.by_ref().take(S::TILE_VECTORS) {
            prefetch_column::<S, ROWS>(s, next_band.wrapping_add(line * size_of::<Line>()), lhs_pitch);
        }
        for vector in 0..S::TILE_VECTORS {
            prefetch_column::<S, ROWS>(s, out.as_ptr().addr() + 4 * (column + vector * LANES + LANES - 1), out_pitch);
        }
        match (width - column).div_ceil(LANES).min(S::TILE_VECTORS) {
            4 => store(s, tile::<S, ROWS, 4>(s, rows, strip), &mut out, column, write),
            3 => store(s, tile::<S, ROWS, 3>(s, rows, strip), &mut out, column, write),
            2 => store(s, tile::<S, ROWS, 2>(s, rows, strip), &mut out, column, write),
            _ => store(s, tile::<S, ROWS, 1>(s, rows, strip), &mut out, column, write),
        }
    }
}

#[inline(always)]
fn byte_pitch(matrix: &ArrayRef2<f32>) -> usize {
    (matrix.stride_of(Axis(0)) as usize).wrapping_mul(size_of::<f32>())
}

#[inline(always)]
fn prefetch_column<S: Simd, const ROWS: usize>(s: S, address: usize, pitch: usize) {
    for row in 0..ROWS {
        s.prefetch(address.wrapping_add(pitch.wrapping_mul(row)));
    }
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    mut rows: [&[f32]; ROWS],
    strip: &[Line],
) -> [[Floats<S>; VECTORS]; ROWS] {
    // Slicing to one length up front removes the bounds checks from the loop.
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

#[inline(always)]
fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: [[Floats<S>; VECTORS]; ROWS],
    out: &mut ArrayViewMut2<'_, f32>,
    column: usize,
    write: Write,
) {
    if out.stride_of(Axis(1)) != 1 || column + VECTORS * LANES > out.ncols() {
        let mut lines = [[[0.0; LANES]; VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                lines[row][vector] = (sums[row][vector] * write.scale).to_array();
            }
        }
        return store_ragged(lines.as_flattened().as_flattened(), VECTORS * LANES, out, column, write.add);
    }
    for (row, sums) in sums.iter().enumerate() {
        let out = out.row_mut(row).into_slice().expect("the column stride is one");
        let out = &mut out[column..][..VECTORS * LANES].as_chunks_mut().0[..VECTORS];
        for vector in 0..VECTORS {
            let value = sums[vector] * write.scale;
            out[vector] = if write.add { s.load(&out[vector]) + value } else { value }.to_array();
        }
    }
}

/// Stores a tile that overhangs the output, or whose output is strided.
#[inline(never)]
fn store_ragged(tile: &[f32], width: usize, out: &mut ArrayViewMut2<'_, f32>, column: usize, add: bool) {
    let combine = |(out, value): (&mut f32, &f32)| *out = if add { *out + value } else { *value };
    for (row, values) in tile.chunks(width).enumerate() {
        let mut out = out.row_mut(row);
        match out.as_slice_mut() {
            Some(out) => out[column..].iter_mut().zip(values).for_each(combine),
            None => out.iter_mut().skip(column).zip(values).for_each(combine),
        }
    }
}
