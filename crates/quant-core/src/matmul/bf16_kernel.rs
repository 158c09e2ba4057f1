//! The kernel for bf16.
//!
//! The depth is cut into *runs* of 32 steps. Word `t` of a run holds the values of its steps `t` and `t + 16`, so that
//! two vectors of floats become one of words without moving any lane.

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::Matrix;
use super::kernel::{Kept, Kernel, PANEL_DEPTH, Sizes, Spare, TILE_ROWS};
use super::staging::{DECODED_LINES, Decoded, PANEL_COLUMNS, PANEL_VECTORS, for_each_row};
use super::store::{Epilogue, prefetch_tile, store_tile};
use crate::simd::{Bf16Dot, Floats, Ints, LANES, Line, Simd, Words, padded};

const RUN: usize = 2 * LANES;
const MOST_RUNS: usize = PANEL_DEPTH / RUN;
const BAND_TILES: usize = 88;

/// One run of a tile's rows. A band is `[tiles, runs]` of these.
type RowRun = [Words; TILE_ROWS];
/// One run of a panel: for each word along the depth, the vectors across. A panel has these after its floats.
type ColumnRun = [[Words; PANEL_VECTORS]; LANES];

pub(super) const SIZES: Sizes = Sizes {
    kept: Kept::Band,
    band_rows: BAND_TILES * TILE_ROWS,
    panel_columns: PANEL_COLUMNS,
    block_columns: 16 * PANEL_COLUMNS,
    panel_bytes: DECODED_LINES * size_of::<Line>() + MOST_RUNS * size_of::<ColumnRun>(),
    band_bytes: BAND_TILES * MOST_RUNS * size_of::<RowRun>(),
};

/// Multiplies in bf16 and adds in f32, with the instruction of `D`.
#[derive(Clone, Copy)]
pub(super) struct Bf16Kernel<D>(pub D);

#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    runs: &'a [RowRun],
    runs_per_tile: usize,
}

impl<D: Bf16Dot> Kernel for Bf16Kernel<D> {
    type BandElement = RowRun;
    type Band<'a> = Band<'a>;

    const SIZES: Sizes = SIZES;

    fn pack_panel(self, rhs: Matrix<'_>, panel: &mut [Line], spare: &mut Spare) {
        let s = self.0.simd();
        let (decoded, runs) = Decoded::new(s, rhs, panel, spare);
        let vectors = rhs.dim().1.div_ceil(LANES);
        s.enable(
            #[inline(always)]
            || round_columns(s, decoded, vectors, bytemuck::cast_slice_mut(runs)),
        );
    }

    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, runs: &'a mut [RowRun], spare: &mut Spare) -> Band<'a> {
        let s = self.0.simd();
        let runs_per_tile = lhs.ncols().div_ceil(RUN);
        s.enable(
            #[inline(always)]
            || {
                for_each_row(
                    s,
                    lhs,
                    spare,
                    #[inline(always)]
                    |row, values| round_row(s, values, row % TILE_ROWS, &mut runs[row / TILE_ROWS * runs_per_tile..]),
                );
            },
        );
        Band { runs, runs_per_tile }
    }

    fn multiply_band(self, band: Band<'_>, panel: &[Line], out: ArrayViewMut2<'_, f32>, epilogue: Epilogue) {
        let dot = self.0;
        let columns = bytemuck::cast_slice(&panel[DECODED_LINES..]);
        dot.enable(
            #[inline(always)]
            || {
                if const { D::Simd::TILE_VECTORS == PANEL_VECTORS } {
                    multiply_tiles::<D, PANEL_VECTORS>(dot, band, columns, out, epilogue);
                } else {
                    multiply_tiles::<D, 1>(dot, band, columns, out, epilogue);
                }
            },
        );
    }
}

/// Rounds two vectors to bf16, and puts them in the halves of each lane.
#[inline(always)]
fn pair<S: Simd>(lower: Floats<S>, upper: Floats<S>) -> Ints<S> {
    (lower.nearest_bf16().bits() >> 16) ^ upper.nearest_bf16().bits()
}

#[inline(always)]
fn round_columns<S: Simd>(s: S, decoded: Decoded<'_>, vectors: usize, runs: &mut [ColumnRun]) {
    for (index, run) in runs[..decoded.depth.div_ceil(RUN)].iter_mut().enumerate() {
        for (word, across) in run.iter_mut().enumerate() {
            let k = index * RUN + word;
            for (vector, words) in across[..vectors].iter_mut().enumerate() {
                *words = pair(decoded.at_or_zero(s, k, vector), decoded.at_or_zero(s, k + LANES, vector)).to_array();
            }
        }
    }
}

/// Rounds `values` into one `row` of a tile's `runs`.
#[inline(always)]
fn round_row<S: Simd>(s: S, values: &[f32], row: usize, runs: &mut [RowRun]) {
    for (values, run) in values.chunks(RUN).zip(runs) {
        let [lower, upper]: [Line; 2] = bytemuck::must_cast(padded::<f32, RUN>(values, 0.0));
        run[row] = pair(s.load(&lower), s.load(&upper)).to_array();
    }
}

#[inline(always)]
fn multiply_tiles<D: Bf16Dot, const VECTORS: usize>(
    dot: D,
    band: Band<'_>,
    columns: &[ColumnRun],
    mut out: ArrayViewMut2<'_, f32>,
    epilogue: Epilogue,
) {
    let s = dot.simd();
    let tiles = band.runs.chunks(band.runs_per_tile);
    for (mut out, rows) in out.axis_chunks_iter_mut(Axis(0), TILE_ROWS).zip(tiles) {
        for first_vector in (0..out.ncols().div_ceil(LANES)).step_by(VECTORS) {
            prefetch_tile::<_, TILE_ROWS>(s, &out, first_vector * LANES, VECTORS);
            let sums = sum_tile::<D, VECTORS>(dot, rows, columns, first_vector);
            store_tile(s, sums, &mut out, first_vector * LANES, epilogue);
        }
    }
}

/// The inner loop: `[TILE_ROWS, depth] · [depth, 16 · VECTORS]`.
#[inline(always)]
fn sum_tile<D: Bf16Dot, const VECTORS: usize>(
    dot: D,
    rows: &[RowRun],
    columns: &[ColumnRun],
    first_vector: usize,
) -> [[Floats<D::Simd>; VECTORS]; TILE_ROWS] {
    let s = dot.simd();
    let mut sums = [[s.splat(0.0); VECTORS]; TILE_ROWS];
    for (rows, columns) in rows.iter().zip(columns) {
        for (word, across) in columns.iter().enumerate() {
            let mut rhs = [s.splat_int(0); VECTORS];
            for vector in 0..VECTORS {
                rhs[vector] = s.load_ints(&across[(first_vector + vector) % PANEL_VECTORS]);
            }
            for row in 0..TILE_ROWS {
                let lhs = s.splat_int(rows[row][word]);
                for vector in 0..VECTORS {
                    sums[row][vector] = dot.add_products(sums[row][vector], lhs, rhs[vector]);
                }
            }
        }
    }
    sums
}
