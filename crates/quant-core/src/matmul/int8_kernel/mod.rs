//! The kernel for int8.
//!
//! The depth is cut into *groups* of 64 steps. Each row and each column has a scale for each group, and a group's
//! products are summed exactly in integers. Two things set this rounding apart from the usual one:
//!
//! - **A row's largest value in each group is not rounded.** It is multiplied in f32, by the decoded weights. Models
//!   have a few channels that are far larger than the rest. Left in, they would set the scale for their whole group,
//!   and would magnify the rounding errors of the weights that they meet.
//! - **The scales also limit the length of each half of a group.** A dot product is at most the product of the two
//!   lengths, so no half can sum to more than an `i16` holds, whatever the values. That is what
//!   [`ByteDot`] needs where the CPU has no VNNI.
//!
//! Every instruction set rounds in this way, so what is measured of its accuracy on one holds for all.
//!
//! Word `t` of a group holds the bytes of its steps `t`, `t + 16`, `t + 32` and `t + 48`. Four vectors of floats thus
//! become one of words without moving any lane, and the halves are the first and the last 32 steps.

mod round;
#[cfg(test)]
mod tests;
mod tiles;

use bytemuck::{Pod, Zeroable};
use ndarray::{ArrayView2, ArrayViewMut2};

use super::Matrix;
use super::kernel::{Kept, Kernel, PANEL_DEPTH, Sizes, Spare, TILE_ROWS};
use super::staging::{DECODED_LINES, Decoded, PANEL_COLUMNS, PANEL_VECTORS, for_each_row};
use super::store::Epilogue;
use crate::simd::{ByteDot, LANES, Line, Words};

const GROUP: usize = 4 * LANES;
const MOST_GROUPS: usize = PANEL_DEPTH / GROUP;
const BAND_TILES: usize = 128;

/// One group of a tile's rows. A band is `[tiles, groups]` of these.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowGroup {
    /// Each row's bytes, plus the instruction's offset. Its outlier's byte stands for zero.
    words: [Words; TILE_ROWS],
    scales: [f32; TILE_ROWS],
    /// Each row's largest value.
    outliers: [f32; TILE_ROWS],
    /// The step along the panel's depth at which that lies.
    outlier_steps: [u32; TILE_ROWS],
}

/// One group of sixteen columns. A panel has `[groups, vectors]` of these after its floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ColumnGroup {
    /// The signed bytes, with a column in each lane.
    words: [Words; LANES],
    correction: Words,
    scales: Line,
}

/// One group of all of a panel's columns.
type PanelGroup = [ColumnGroup; PANEL_VECTORS];

pub(super) const SIZES: Sizes = Sizes {
    kept: Kept::Band,
    band_rows: BAND_TILES * TILE_ROWS,
    panel_columns: PANEL_COLUMNS,
    block_columns: 16 * PANEL_COLUMNS,
    panel_bytes: DECODED_LINES * size_of::<Line>() + MOST_GROUPS * size_of::<PanelGroup>(),
    band_bytes: BAND_TILES * MOST_GROUPS * size_of::<RowGroup>(),
};

/// Multiplies bytes, with the instructions of `D`.
#[derive(Clone, Copy)]
pub(super) struct Int8Kernel<D>(pub D);

#[derive(Clone, Copy)]
pub(super) struct Band<'a> {
    groups: &'a [RowGroup],
    depth: usize,
}

impl<D: ByteDot> Kernel for Int8Kernel<D> {
    type BandElement = RowGroup;
    type Band<'a> = Band<'a>;

    const SIZES: Sizes = SIZES;

    fn pack_panel(self, rhs: Matrix<'_>, panel: &mut [Line], spare: &mut Spare) {
        let dot = self.0;
        let (decoded, groups) = Decoded::new(dot.simd(), rhs, panel, spare);
        let vectors = rhs.dim().1.div_ceil(LANES);
        dot.enable(
            #[inline(always)]
            || round::round_columns(dot, decoded, vectors, bytemuck::cast_slice_mut(groups)),
        );
    }

    fn pack_band<'a>(self, lhs: ArrayView2<'a, f32>, groups: &'a mut [RowGroup], spare: &mut Spare) -> Band<'a> {
        let dot = self.0;
        let depth = lhs.ncols();
        let mut rest = Zeroable::zeroed();
        dot.enable(
            #[inline(always)]
            || {
                for_each_row(
                    dot.simd(),
                    lhs,
                    spare,
                    #[inline(always)]
                    |row, values| {
                        let tile = &mut groups[row / TILE_ROWS * depth.div_ceil(GROUP)..];
                        round::round_row(dot, values, row % TILE_ROWS, tile, &mut rest);
                    },
                );
            },
        );
        round::clear_missing_rows(lhs.dim(), groups);
        Band { groups, depth }
    }

    fn multiply_band(self, band: Band<'_>, panel: &[Line], out: ArrayViewMut2<'_, f32>, epilogue: Epilogue) {
        let dot = self.0;
        dot.enable(
            #[inline(always)]
            || {
                if const { D::TILE_VECTORS == 2 } {
                    tiles::multiply_band::<D, 2>(dot, band, panel, out, epilogue);
                } else {
                    tiles::multiply_band::<D, 1>(dot, band, panel, out, epilogue);
                }
            },
        );
    }
}
