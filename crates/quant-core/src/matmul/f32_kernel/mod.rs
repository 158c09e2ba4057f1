//! The kernel for f32, on any instruction set.
//!
//! A panel holds decoded floats, in strips that are one tile wide. Within a strip, the vectors for each step along the
//! depth follow those of the step before, so a tile reads its strip from start to end. A band is read where it lies,
//! unless its rows are strided.

mod few_rows;
mod pack;
mod tiles;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::Matrix;
use super::kernel::{Buffers, Epilogue, FewRows, Footprint, Kernel, Shape, Sizes};
use crate::simd::{LANES, Line, Simd};

const TILE_ROWS: usize = 6;
/// The most vectors across a tile, on any instruction set.
const MOST_TILE_VECTORS: usize = 4;
const BAND_ROWS: usize = 48;
// A panel of this size stays in the second-level cache.
const PANEL_DEPTH: usize = 256;
const PANEL_COLUMNS: usize = 320;

/// The most rows for which a panel costs more than it saves.
const FEW_ROWS: usize = 8;
/// How many of those rows share one decoding of the weights.
const FEW_ROWS_AT_ONCE: usize = 4;
/// The floats of those rows that stay in the first-level cache.
const CACHED_FLOATS: usize = 4096;

/// Multiplies and adds in f32, with the instructions of `S`.
#[derive(Clone, Copy)]
pub(super) struct F32Kernel<S>(pub S);

impl<S: Simd> Kernel for F32Kernel<S> {
    type PanelElement = Line;
    type BandElement = Line;
    /// A view whose rows are contiguous.
    type Band<'a> = ArrayView2<'a, f32>;

    const SIZES: Sizes = Sizes {
        tile_rows: TILE_ROWS,
        tile_columns: LANES,
        band_rows: BAND_ROWS,
        panel_depth: PANEL_DEPTH,
        panel_columns: PANEL_COLUMNS,
        few_rows: FewRows {
            limit: FEW_ROWS,
            rows: FEW_ROWS_AT_ONCE,
            depth: CACHED_FLOATS / FEW_ROWS_AT_ONCE,
            single_row_depth: CACHED_FLOATS,
        },
    };

    fn footprint(shape: Shape) -> Footprint {
        const { assert!(MOST_TILE_VECTORS.is_multiple_of(S::TILE_VECTORS)) };
        footprint(shape)
    }

    fn pack_panel(self, rhs: Matrix<'_>, buffers: &mut Buffers<'_, Self>) {
        let s = self.0;
        s.enable(
            #[inline(always)]
            || pack::pack_panel(s, rhs, buffers.panel, buffers.band),
        );
    }

    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, buffer: &'a mut [Line]) -> ArrayView2<'a, f32> {
        if lhs.ncols() == 1 || lhs.stride_of(Axis(1)) == 1 {
            return lhs;
        }
        let s = self.0;
        s.enable(
            #[inline(always)]
            || pack::pack_band(s, lhs, buffer),
        )
    }

    fn multiply_band(self, band: ArrayView2<'_, f32>, panel: &[Line], out: ArrayViewMut2<'_, f32>, epilogue: Epilogue) {
        let s = self.0;
        s.enable(
            #[inline(always)]
            || tiles::multiply_band(s, band, panel, out, epilogue),
        );
    }

    fn multiply_few_rows(
        self,
        lhs: ArrayView2<'_, f32>,
        rhs: Matrix<'_>,
        out: ArrayViewMut2<'_, f32>,
        epilogue: Epilogue,
        buffers: &mut Buffers<'_, Self>,
    ) {
        let s = self.0;
        s.enable(
            #[inline(always)]
            || few_rows::multiply(s, lhs, rhs, out, epilogue, buffers.panel),
        );
    }
}

/// The kernel's footprint. It is the same on every instruction set, so that a plan holds on any machine.
pub(super) const fn footprint(shape: Shape) -> Footprint {
    const fn min(a: usize, b: usize) -> usize {
        if a < b { a } else { b }
    }
    const FLOAT_BYTES: usize = size_of::<f32>();
    if shape.rows <= FEW_ROWS {
        // The buffer holds either a piece of the left operand, or the rows' sums and one decoded row.
        const { assert!((FEW_ROWS_AT_ONCE + 1) * PANEL_COLUMNS <= CACHED_FLOATS) };
        return Footprint { panel_bytes: CACHED_FLOATS * FLOAT_BYTES, band_bytes: 0 };
    }
    // A panel has whole strips, and a band is transposed in whole squares of `LANES` rows.
    let panel_columns = min(shape.columns, PANEL_COLUMNS).next_multiple_of(MOST_TILE_VECTORS * LANES);
    let band_rows = min(shape.rows, BAND_ROWS).next_multiple_of(LANES);
    Footprint {
        panel_bytes: min(shape.depth, PANEL_DEPTH) * panel_columns * FLOAT_BYTES,
        band_bytes: band_rows * PANEL_DEPTH * FLOAT_BYTES,
    }
}

/// The index in a panel of the vector for step `k` along the depth and the sixteen columns from `16 · line`.
#[inline(always)]
fn panel_index<S: Simd>(depth: usize, k: usize, line: usize) -> usize {
    let strip = line / S::TILE_VECTORS;
    (strip * depth + k) * S::TILE_VECTORS + line % S::TILE_VECTORS
}
