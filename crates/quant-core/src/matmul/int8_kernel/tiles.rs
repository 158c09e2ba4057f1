//! The microkernel: a tile of the output, summed a group at a time.

use ndarray::{ArrayViewMut2, Axis};

use super::{Band, GROUP, PanelGroup, RowGroup};
use crate::matmul::kernel::TILE_ROWS;
use crate::matmul::staging::{Decoded, PANEL_VECTORS};
use crate::matmul::store::{Epilogue, prefetch_tile, store_tile};
use crate::simd::{ByteDot, Floats, LANES, Line, Simd};

/// Multiplies `band` by a packed panel as wide as `out`.
#[inline(always)]
pub(super) fn multiply_band<D: ByteDot, const VECTORS: usize>(
    dot: D,
    band: Band<'_>,
    panel: &[Line],
    mut out: ArrayViewMut2<'_, f32>, // [rows, columns]
    epilogue: Epilogue,
) {
    let s = dot.simd();
    let (decoded, columns) = Decoded::find(panel, band.depth);
    let columns = bytemuck::cast_slice(columns);
    let tiles = band.groups.chunks(band.depth.div_ceil(GROUP));
    for (mut out, rows) in out.axis_chunks_iter_mut(Axis(0), TILE_ROWS).zip(tiles) {
        for first_vector in (0..out.ncols().div_ceil(LANES)).step_by(VECTORS) {
            prefetch_tile::<_, TILE_ROWS>(s, &out, first_vector * LANES, VECTORS);
            let sums = sum_tile::<D, VECTORS>(dot, rows, columns, decoded, first_vector);
            store_tile(s, sums, &mut out, first_vector * LANES, epilogue);
        }
    }
}

/// `[TILE_ROWS, depth] · [depth, 16 · VECTORS]`.
#[inline(always)]
fn sum_tile<D: ByteDot, const VECTORS: usize>(
    dot: D,
    rows: &[RowGroup],
    columns: &[PanelGroup],
    decoded: Decoded<'_>,
    first_vector: usize,
) -> [[Floats<D::Simd>; VECTORS]; TILE_ROWS] {
    let s = dot.simd();
    let mut totals = [[s.splat(0.0); VECTORS]; TILE_ROWS];
    for (rows, across) in rows.iter().zip(columns) {
        // The remainder changes nothing, and spares a bounds check.
        let column_group = |vector: usize| &across[(first_vector + vector) % PANEL_VECTORS];
        let mut blocks = [&column_group(0).words; VECTORS];
        let mut corrections = [s.splat_int(0); VECTORS];
        for vector in 0..VECTORS {
            blocks[vector] = &column_group(vector).words;
            corrections[vector] = s.load_ints(&column_group(vector).correction);
        }
        let sums = dot.multiply_block(&rows.words, blocks, corrections);

        for row in 0..TILE_ROWS {
            for vector in 0..VECTORS {
                let weights = decoded.at(s, rows.outlier_steps[row] as usize, first_vector + vector);
                let total = weights.mul_add(s.splat(rows.outliers[row]), totals[row][vector]);
                let sum = sums[row][vector].to_floats() * s.load(&column_group(vector).scales);
                totals[row][vector] = sum.mul_add(s.splat(rows.scales[row]), total);
            }
        }
    }
    totals
}
