//! Dividing the output among threads.

use ndarray::{ArrayViewMut2, Axis};

use super::kernel::TILE_ROWS;
use crate::tensor::NibbleBlocks;

/// The fewest rows for which another thread packs the same panel again.
const ROWS_PER_THREAD: usize = 16;

/// A rectangle of the output, which one thread computes.
pub(super) struct Block<'a> {
    pub first_row: usize,
    pub first_column: usize,
    pub out: ArrayViewMut2<'a, f32>,
}

/// Cuts `out` into blocks of about one size, for `threads`, with at most `most_columns` in each.
///
/// Rows are cut only if there are too few columns for every thread, since blocks in the same columns each pack the
/// same panels.
pub(super) fn blocks(
    out: ArrayViewMut2<'_, f32>,
    threads: usize,
    most_columns: usize,
) -> impl Iterator<Item = Block<'_>> + Send {
    let (rows, columns) = out.dim();
    // 4-bit weights decode fastest from the start of a run.
    let column_unit = NibbleBlocks::RUN;
    let most_across = columns.div_ceil(2 * column_unit);
    let across = columns.div_ceil(most_columns).next_multiple_of(threads).min(most_across);
    let most_down = rows.div_ceil(ROWS_PER_THREAD);
    let down = threads.div_ceil(across.max(1)).min(most_down);

    split_evenly(out, Axis(1), across, column_unit).flat_map(move |(first_column, strip)| {
        let pieces = split_evenly(strip, Axis(0), down, TILE_ROWS);
        pieces.map(move |(first_row, out)| Block { first_row, first_column, out })
    })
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
