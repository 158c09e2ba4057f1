//! Dividing the output among threads.

use std::cmp::Reverse;

use ndarray::{ArrayViewMut2, Axis};

use super::kernel::{Kept, Sizes, TILE_ROWS};
use crate::simd::LANES;
use crate::tensor::NibbleBlocks;

/// The fewest rows for which another thread packs the same panel again.
const ROWS_PER_THREAD: usize = 8;
/// Blocks start at multiples of these rows and columns. 4-bit weights decode fastest from the start of a run.
const UNITS: (usize, usize) = (TILE_ROWS, NibbleBlocks::RUN);
/// Those of a dense product that is too narrow to give every thread its share in whole [`UNITS`].
const SMALL_UNITS: (usize, usize) = (2, LANES);

/// A rectangle of the output, which one thread computes.
pub(super) struct Block<'a> {
    pub first_row: usize,
    pub first_column: usize,
    pub out: ArrayViewMut2<'a, f32>,
}

/// How an output is cut into blocks of about one size.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    down: usize,
    across: usize,
    units: (usize, usize),
}

impl Grid {
    /// The grid on which `threads` should finish an output of this shape soonest, with a kernel of these `sizes`.
    ///
    /// Each block packs its own rows and columns, so square blocks waste the least.
    pub fn new((rows, columns): (usize, usize), threads: usize, sizes: Sizes, is_dense: bool) -> Self {
        let fewest_across = columns.div_ceil(sizes.block_columns).max(1);
        if threads == 1 {
            return Self { down: 1, across: fewest_across, units: UNITS };
        }
        let is_narrow = rows.div_ceil(UNITS.0) * columns.div_ceil(UNITS.1) < 2 * threads;
        let units = if is_dense && is_narrow { SMALL_UNITS } else { UNITS };
        let most_across = columns.div_ceil(units.1).max(1);
        let most_down = rows.div_ceil(ROWS_PER_THREAD).clamp(1, threads);
        let grids = (1..=most_down).map(|down| {
            let whole_rounds = (down * fewest_across).next_multiple_of(threads);
            Self { down, across: (whole_rounds / down).min(most_across), units }
        });
        // Among equals, the one with the most blocks gives the most threads something to do.
        let rank = |grid: &Self| (grid.time((rows, columns), threads, sizes.kept), Reverse(grid.down * grid.across));
        grids.min_by_key(rank).expect("there is at least one")
    }

    /// The time until the last of `threads` is done, where that of one value of the output is 1.
    fn time(self, (rows, columns): (usize, usize), threads: usize, kept: Kept) -> usize {
        // Packing a row or a column takes about as long as this many values do. Rounding makes it slower.
        let packing = match kept {
            Kept::Panel => 8,
            Kept::Band => 48,
        };
        let height = rows.div_ceil(self.down).next_multiple_of(self.units.0);
        let width = columns.div_ceil(self.across).next_multiple_of(self.units.1);
        let rounds = (self.down * self.across).div_ceil(threads);
        rounds * (height + packing) * (width + packing)
    }

    pub fn blocks(self, out: ArrayViewMut2<'_, f32>) -> impl Iterator<Item = Block<'_>> + Send {
        let Self { down, across, units: (row_unit, column_unit) } = self;
        split_evenly(out, Axis(1), across, column_unit).flat_map(move |(first_column, strip)| {
            let pieces = split_evenly(strip, Axis(0), down, row_unit);
            pieces.map(move |(first_row, out)| Block { first_row, first_column, out })
        })
    }
}

/// Splits `view` along `axis` into at most `pieces` views that are not empty. Each comes with the index at which it
/// starts, which is a multiple of `unit`.
fn split_evenly(
    view: ArrayViewMut2<'_, f32>,
    axis: Axis,
    pieces: usize,
    unit: usize,
) -> impl Iterator<Item = (usize, ArrayViewMut2<'_, f32>)> + Send {
    let whole_len = view.len_of(axis);
    let mut remainder = Some(view);
    (1..=pieces).rev().map_while(move |pieces_left| {
        let view = remainder.take()?;
        if view.is_empty() {
            return None;
        }
        let len = view.len_of(axis);
        let units = len.div_ceil(unit).div_ceil(pieces_left);
        let (piece, rest) = view.split_at(axis, len.min(units * unit));
        remainder = Some(rest);
        Some((whole_len - len, piece))
    })
}
