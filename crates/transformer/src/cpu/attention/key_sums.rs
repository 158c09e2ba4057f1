//! The gradients of a group of key heads, while the bands add to them.

use std::ops::Range;

use tightfit_model::Dimensions;
use tightfit_quant_core::internal::parallel;
use tightfit_quant_core::internal::simd::LANES;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};

use super::bands::{Bands, placed_rows, split_by_row};
use crate::Row;
use crate::cpu::moves;

/// A group has enough key heads for this many positions a thread. More would only push the sums out of the cache.
const POSITIONS_FOR_A_THREAD: usize = 512;
/// The threads are given about this many blocks each, as the first positions have the most to add up.
const BLOCKS_FOR_A_THREAD: usize = 4;
/// Each block packs a band's queries again, which a narrower one would not repay.
const NARROWEST_BLOCK: usize = 2 * LANES;
const WIDEST_BLOCK: usize = 16 * LANES;

/// The number of values in the sums of any batch of up to `positions`.
pub(super) fn room(sizes: &Dimensions, positions: usize, threads: usize) -> usize {
    wanted_heads(sizes.kv_heads, positions, threads) * 2 * sizes.head_size * row_len(positions)
}

/// The number of key heads that the backward pass takes at a time, if the sums have `room` values.
pub(super) fn heads_in_a_group(all: Bands<'_>, room: usize, threads: usize) -> usize {
    let positions = positions(all.attention.rows);
    let fitting = room / (2 * all.attention.head_size * row_len(positions));
    let most = wanted_heads(all.key_heads, positions, threads).min(fitting);
    // The last group is not left with only a few heads.
    all.key_heads.div_ceil(all.key_heads.div_ceil(most))
}

fn wanted_heads(key_heads: usize, positions: usize, threads: usize) -> usize {
    (threads * POSITIONS_FOR_A_THREAD / positions.max(1)).clamp(1, key_heads)
}

fn positions(rows: &[Row]) -> usize {
    rows.iter().map(|row| row.tokens_with_past()).sum()
}

/// An odd number of cache lines, so that the rows do not compete for the same places in the cache.
fn row_len(positions: usize) -> usize {
    (positions.div_ceil(LANES) | 1) * LANES
}

/// Which half of a token's keys and values.
#[derive(Clone, Copy)]
pub(super) enum Half {
    Keys,
    Values,
}

/// Some positions of one head's sums.
pub(super) struct Block<'a> {
    pub half: Half,
    pub key_head: usize,
    /// Its positions among those of the whole batch.
    pub positions: Range<usize>,
    /// `[head_size, positions]`.
    pub sums: ArrayViewMut2<'a, f32>,
}

/// The gradients of the keys and then of the values, with a column for each position of each row.
///
/// Positions are columns because a product has the same bits however its columns are cut. So blocks may be as wide as
/// suits the threads.
pub(super) struct KeySums<'a> {
    heads: Bands<'a>,
    sums: ArrayViewMut2<'a, f32>,
}

impl<'a> KeySums<'a> {
    /// Zeros for the key heads of `heads`, in `memory`.
    pub fn zeros(heads: Bands<'a>, memory: &'a mut [f32]) -> Self {
        let shape = (2 * heads.key_heads * heads.attention.head_size, row_len(positions(heads.attention.rows)));
        let mut sums = ArrayViewMut2::from_shape(shape, memory).expect("the group was sized to fit");
        moves::fill(0.0, &mut sums);
        Self { heads, sums }
    }

    /// Cuts the sums at `positions` into tasks for `threads`.
    pub fn blocks(&mut self, positions: Range<usize>, threads: usize) -> impl Iterator<Item = Block<'_>> + Send {
        let Bands { attention, first_key_head, key_heads } = self.heads;
        let start = positions.start / LANES * LANES;
        let even_width = (2 * key_heads * positions.len()).div_ceil(BLOCKS_FOR_A_THREAD * threads);
        let width = even_width.next_multiple_of(LANES).clamp(NARROWEST_BLOCK, WIDEST_BLOCK);
        let strips = self.sums.slice_mut(s![.., start..positions.end]).into_axis_chunks_iter_mut(Axis(1), width);
        strips.zip((start..).step_by(width)).flat_map(move |(strip, first)| {
            strip.into_axis_chunks_iter_mut(Axis(0), attention.head_size).enumerate().map(move |(index, sums)| Block {
                half: if index < key_heads { Half::Keys } else { Half::Values },
                key_head: first_key_head + index % key_heads,
                positions: first..first + sums.ncols(),
                sums,
            })
        })
    }

    /// Writes the sums of the rows' own tokens to these heads' columns of a `[tokens, 2 · keys]` matrix.
    pub fn write_own(&self, d_own: &mut ArrayRef2<f32>) {
        let rows = self.heads.attention.rows;
        let tasks = self.halves(d_own).flat_map(|(sums, d_own)| {
            split_by_row(rows, d_own).flat_map(move |(place, of_row)| {
                let first = place.first_position + place.row.past();
                let own = sums.slice_move(s![first..first + place.row.tokens(), ..]);
                own.into_axis_chunks_iter(Axis(0), LANES).zip(of_row.into_axis_chunks_iter_mut(Axis(0), LANES))
            })
        });
        parallel::for_each(tasks, |(sums, mut out)| out.assign(&sums));
    }

    /// Adds the sums of every row's past to these heads' columns of the cache's `[cached, 2 · keys]` gradient.
    pub fn add_past(&self, d_cached: &mut ArrayRef2<f32>) {
        let rows = self.heads.attention.rows;
        let longest_past = rows.iter().map(|row| row.past()).max().unwrap_or(0);
        if longest_past == 0 {
            return;
        }
        let tasks = self.halves(d_cached).flat_map(|(sums, d_cached)| {
            let parts = d_cached.slice_move(s![..longest_past, ..]).into_axis_chunks_iter_mut(Axis(0), LANES);
            parts.zip((0..).step_by(LANES)).map(move |(out, first)| (sums, first, out))
        });
        parallel::for_each(tasks, |(sums, first, mut out)| {
            for place in placed_rows(rows).filter(|place| place.row.past() > first) {
                let len = out.nrows().min(place.row.past() - first);
                let start = place.first_position + first;
                let mut out = out.slice_mut(s![..len, ..]);
                out += &sums.slice(s![start..start + len, ..]);
            }
        });
    }

    /// The `[positions, these heads]` sums of the keys and of the values, each with its columns of `matrix`.
    fn halves<'m>(
        &'m self,
        matrix: &'m mut ArrayRef2<f32>,
    ) -> impl Iterator<Item = (ArrayView2<'m, f32>, ArrayViewMut2<'m, f32>)> + Send {
        let columns = self.heads.columns(self.heads.attention.head_size);
        let (key_sums, value_sums) = self.sums.t().split_at(Axis(1), columns.len());
        let key_width = matrix.ncols() / 2;
        let (keys, values) = matrix.view_mut().split_at(Axis(1), key_width);
        let halves = [(key_sums, keys), (value_sums, values)];
        halves.map(|(sums, half)| (sums, half.slice_move(s![.., columns.clone()]))).into_iter()
    }
}
