//! Cutting a batch's queries into bands.
//!
//! A band is some consecutive tokens of one row, in all the query heads that share a key head. Those queries are
//! stacked into one matrix, so that they read the keys once. The cut depends on nothing but the shapes.

use std::ops::Range;

use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::LANES;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};

use super::scores::{HeadWorker, Pieces, capped_softmax_and_backward, causal_softmax, padded_rows, softmax_backward};
use crate::cpu::moves;
use crate::cpu::rows::flat;
use crate::{Attention, Row};

/// The most query vectors in a band, unless one token alone has more.
pub(in crate::cpu) const BAND: usize = 48;

/// The columns of one of several heads that lie side by side.
pub(in crate::cpu) fn head_columns(head: usize, head_size: usize) -> Range<usize> {
    head * head_size..(head + 1) * head_size
}

/// The positions that any of a row's `tokens` can see. Tokens count from the row's first own one.
pub(in crate::cpu) fn visible_positions(row: Row, tokens: &Range<usize>, window: usize) -> Range<usize> {
    (row.past() + tokens.start + 1).saturating_sub(window)..row.past() + tokens.end
}

/// Where a row of the batch starts.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct PlacedRow {
    pub row: Row,
    /// The number of tokens in the rows before it.
    pub first_token: usize,
    /// The same, with each row's past counted too.
    pub first_position: usize,
}

pub(super) fn placed_rows(rows: &[Row]) -> impl Iterator<Item = PlacedRow> + Clone + Send + Sync {
    rows.iter().scan((0, 0), |(tokens, positions), &row| {
        let placed = PlacedRow { row, first_token: *tokens, first_position: *positions };
        *tokens += row.tokens();
        *positions += row.tokens_with_past();
        Some(placed)
    })
}

/// Each row of the batch, with its part of a matrix that has a row for each token.
pub(in crate::cpu) fn split_by_row<'a>(
    rows: &'a [Row],
    matrix: ArrayViewMut2<'a, f32>,
) -> impl Iterator<Item = (PlacedRow, ArrayViewMut2<'a, f32>)> + Send {
    let mut remaining = Some(matrix);
    placed_rows(rows).map(move |placed| {
        let (of_row, rest) = remaining.take().expect("it is put back below").split_at(Axis(0), placed.row.tokens());
        remaining = Some(rest);
        (placed, of_row)
    })
}

/// All bands of some consecutive key heads.
#[derive(Clone, Copy)]
pub(super) struct Bands<'a> {
    pub attention: Attention<'a>,
    pub first_key_head: usize,
    pub key_heads: usize,
}

impl<'a> Bands<'a> {
    /// The bands of every head, where a token's queries are `query_width` wide.
    pub fn new(attention: Attention<'a>, query_width: usize) -> Self {
        Self { attention, first_key_head: 0, key_heads: query_width / (attention.group * attention.head_size) }
    }

    /// Cuts the key heads into groups of at most `size`.
    pub fn in_groups(self, size: usize) -> impl Iterator<Item = Self> {
        let end = self.first_key_head + self.key_heads;
        let group = move |first: usize| Self { first_key_head: first, key_heads: size.min(end - first), ..self };
        (self.first_key_head..end).step_by(size).map(group)
    }

    /// The columns of these key heads, in a matrix where each takes `width`.
    pub fn columns(self, width: usize) -> Range<usize> {
        self.first_key_head * width..(self.first_key_head + self.key_heads) * width
    }

    /// The bands, row by row. A row's last tokens see the most and come first, so that the threads end on short tasks.
    pub fn iter(self) -> impl Iterator<Item = Band<'a>> + Clone + Send + Sync {
        let Self { attention, first_key_head, key_heads } = self;
        let height = self.tokens_in_a_band();
        placed_rows(attention.rows).flat_map(move |place| {
            (0..place.row.tokens()).step_by(height).rev().flat_map(move |start| {
                let tokens = start..place.row.tokens().min(start + height);
                let visible = visible_positions(place.row, &tokens, attention.window);
                (first_key_head..first_key_head + key_heads).map(move |key_head| Band {
                    attention,
                    place,
                    key_head,
                    tokens: tokens.clone(),
                    visible: visible.clone(),
                })
            })
        })
    }

    /// Each band's part of a `[tokens, queries]` matrix, in the order of [`iter`](Self::iter).
    pub fn split<'m>(self, matrix: &'m mut ArrayRef2<f32>) -> impl Iterator<Item = ArrayViewMut2<'m, f32>> + Send
    where
        'a: 'm,
    {
        let width = self.attention.group * self.attention.head_size;
        let height = self.tokens_in_a_band();
        split_by_row(self.attention.rows, matrix.slice_mut(s![.., self.columns(width)]))
            .flat_map(move |(_, of_row)| of_row.into_axis_chunks_iter_mut(Axis(0), height).rev())
            .flat_map(move |of_tokens| of_tokens.into_axis_chunks_iter_mut(Axis(1), width))
    }

    fn tokens_in_a_band(self) -> usize {
        (BAND / self.attention.group).max(1)
    }
}

/// Consecutive tokens of one row, in the query heads of one key head.
#[derive(Clone)]
pub(super) struct Band<'a> {
    attention: Attention<'a>,
    place: PlacedRow,
    pub key_head: usize,
    /// Their places among the row's own tokens.
    tokens: Range<usize>,
    /// The positions that any of them can see.
    pub visible: Range<usize>,
}

impl Band<'_> {
    /// Its visible positions among those of the whole batch, where each row has its past before it.
    pub fn visible_in_batch(&self) -> Range<usize> {
        self.place.first_position + self.visible.start..self.place.first_position + self.visible.end
    }

    /// The shape of its stacked queries, which have a row for each head of each token.
    pub fn vectors_shape(&self) -> (usize, usize) {
        (self.tokens.len() * self.attention.group, self.attention.head_size)
    }

    /// The shape of its scores, whose rows are lengthened to a whole number of vectors.
    pub fn scores_shape(&self) -> (usize, usize) {
        (self.vectors_shape().0, self.visible.len().next_multiple_of(LANES))
    }

    /// Cuts a matrix like its stacked queries from the start of `room`.
    pub fn take_vectors<'r>(&self, room: &mut &'r mut [f32]) -> ArrayViewMut2<'r, f32> {
        let memory = room.split_off_mut(..matrix_len(self.vectors_shape())).expect("it is sized for any band");
        ArrayViewMut2::from_shape(self.vectors_shape(), memory).expect("it was cut to this size")
    }

    /// Cuts a matrix like its scores from the start of `room`.
    pub fn take_scores<'r>(&self, room: &mut &'r mut [f32]) -> ArrayViewMut2<'r, f32> {
        let memory = room.split_off_mut(..matrix_len(self.scores_shape())).expect("it is sized for any band");
        padded_rows(memory, self.scores_shape())
    }

    /// Its `[tokens, group · head_size]` part of a `[tokens, queries]` matrix.
    pub fn part_of<'m>(&self, matrix: &'m ArrayRef2<f32>) -> ArrayView2<'m, f32> {
        let first = self.place.first_token;
        let columns = head_columns(self.key_head, self.attention.group * self.attention.head_size);
        matrix.slice(s![first + self.tokens.start..first + self.tokens.end, columns])
    }

    /// Its visible keys and values, from the cache's and the batch's `[tokens, 2 · keys]` matrices.
    pub fn keys_and_values<'m>(&self, cached: &'m ArrayRef2<f32>, own: &'m ArrayRef2<f32>) -> [Pieces<'m, 2>; 2] {
        let head_size = self.attention.head_size;
        let key_heads = own.ncols() / head_size / 2;
        let past = self.place.row.past();
        let first = self.place.first_token;
        let cached_rows = self.visible.start.min(past)..past;
        let own_rows = first + self.visible.start.saturating_sub(past)..first + self.tokens.end;
        [self.key_head, key_heads + self.key_head].map(|head| {
            let columns = head_columns(head, head_size);
            Pieces([cached.slice(s![cached_rows.clone(), columns.clone()]), own.slice(s![own_rows.clone(), columns])])
        })
    }

    /// Writes the attention weights of its stacked `queries` to `weights`, which has the shape of its scores.
    pub fn attention_weights(
        &self,
        worker: &mut HeadWorker<'_>,
        queries: ArrayView2<'_, f32>,
        keys: Pieces<'_, 2>,
        weights: &mut ArrayRef2<f32>,
    ) {
        keys.dot_products(worker, queries, self.attention.scale, weights.slice_mut(s![.., ..self.visible.len()]));
        dispatch!(causal_softmax(weights, self.ends(), &self.attention));
    }

    /// Like [`attention_weights`](Self::attention_weights), and turns their `gradient` into that of the unscaled scores.
    pub fn attention_weights_backward(
        &self,
        worker: &mut HeadWorker<'_>,
        queries: ArrayView2<'_, f32>,
        keys: Pieces<'_, 2>,
        weights: &mut ArrayRef2<f32>,
        gradient: &mut ArrayRef2<f32>,
    ) {
        let Attention { scale, cap, .. } = self.attention;
        let Some(cap) = cap else {
            self.attention_weights(worker, queries, keys, weights);
            return dispatch!(softmax_backward(weights, gradient, self.visible.len(), scale));
        };
        keys.dot_products(worker, queries, scale, weights.slice_mut(s![.., ..self.visible.len()]));
        dispatch!(capped_softmax_and_backward(weights, gradient, self.ends(), &self.attention, cap));
    }

    /// For each of its stacked queries, the place after its own among the visible positions.
    fn ends(&self) -> impl Iterator<Item = usize> {
        let first_end = self.visible.len() - self.tokens.len() + 1;
        (first_end..).flat_map(|end| std::iter::repeat_n(end, self.attention.group))
    }
}

/// The number of values that a matrix takes, if the next is to start on a cache line.
pub(super) fn matrix_len((rows, columns): (usize, usize)) -> usize {
    (rows * columns).next_multiple_of(LANES)
}

/// Copies a band's part of a matrix to `stacked`, which has a row for each head of each token.
pub(super) fn stack(part: &ArrayRef2<f32>, stacked: &mut ArrayRef2<f32>) {
    moves::to_slice(part, flat(stacked));
}

/// The reverse of [`stack`].
pub(super) fn unstack(stacked: &ArrayRef2<f32>, part: &mut ArrayRef2<f32>) {
    moves::from_slice(stacked.as_slice().expect("it has no gaps"), part);
}
