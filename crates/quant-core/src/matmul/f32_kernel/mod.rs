//! The kernel for f32, on any instruction set.
//!
//! A panel holds decoded floats, in strips that are one tile wide. Within a strip, the vectors for each step along the
//! depth follow those of the step before, so a tile reads its strip from start to end. A band is read where it lies,
//! unless its rows are strided.

mod pack;
mod tiles;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::Matrix;
use super::kernel::{Kept, Kernel, PANEL_DEPTH, Sizes, Spare};
use super::store::Epilogue;
use crate::simd::{LANES, Line, Simd};

/// The columns of the widest strip, on any instruction set. A panel has whole strips.
pub(super) const WIDEST_STRIP: usize = 4 * LANES;
/// A band is transposed in whole squares of sixteen rows.
const BAND_ROWS: usize = 3 * LANES;
/// A panel of this width stays in the second-level cache.
const PANEL_COLUMNS: usize = 5 * WIDEST_STRIP;

pub(super) const SIZES: Sizes = Sizes {
    kept: Kept::Panel,
    band_rows: BAND_ROWS,
    panel_columns: PANEL_COLUMNS,
    block_columns: PANEL_COLUMNS,
    panel_bytes: PANEL_DEPTH * PANEL_COLUMNS * size_of::<f32>(),
    band_bytes: BAND_ROWS * PANEL_DEPTH * size_of::<f32>(),
};

/// Multiplies and adds in f32, with the instructions of `S`.
#[derive(Clone, Copy)]
pub(super) struct F32Kernel<S>(pub S);

impl<S: Simd> Kernel for F32Kernel<S> {
    type BandElement = Line;
    /// A view whose rows are contiguous.
    type Band<'a> = ArrayView2<'a, f32>;

    const SIZES: Sizes = SIZES;

    #[inline(never)]
    fn pack_panel(self, rhs: Matrix<'_>, panel: &mut [Line], spare: &mut Spare) {
        const { assert!(WIDEST_STRIP.is_multiple_of(S::TILE_VECTORS * LANES)) };
        let s = self.0;
        s.enable(
            #[inline(always)]
            || pack::pack_panel(s, rhs, panel, spare),
        );
    }

    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, buffer: &'a mut [Line], _: &mut Spare) -> ArrayView2<'a, f32> {
        self.with_contiguous_rows(lhs, buffer)
    }

    fn multiply_band(self, band: ArrayView2<'_, f32>, panel: &[Line], out: ArrayViewMut2<'_, f32>, epilogue: Epilogue) {
        let s = self.0;
        s.enable(
            #[inline(always)]
            || tiles::multiply_band(s, band, panel, out, epilogue),
        );
    }
}

impl<S: Simd> F32Kernel<S> {
    /// `lhs` itself if its rows are contiguous, or else a copy of it in `buffer`.
    #[inline(never)]
    pub fn with_contiguous_rows<'a>(self, lhs: ArrayView2<'a, f32>, buffer: &'a mut [Line]) -> ArrayView2<'a, f32> {
        if lhs.ncols() == 1 || lhs.stride_of(Axis(1)) == 1 {
            return lhs;
        }
        let s = self.0;
        s.enable(
            #[inline(always)]
            || pack::pack_band(s, lhs, buffer),
        )
    }
}

/// The index in a panel of the vector for step `k` along the depth and the sixteen columns from `16 · line`.
#[inline(always)]
pub(super) fn panel_index<S: Simd>(depth: usize, k: usize, line: usize) -> usize {
    let strip = line / S::TILE_VECTORS;
    (strip * depth + k) * S::TILE_VECTORS + line % S::TILE_VECTORS
}
