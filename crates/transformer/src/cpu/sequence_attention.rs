//! Causal attention in generation, where each row goes on from a cached sequence of its own.
//!
//! A token's result is the same to the bit wherever its keys and values lie, and whatever queries are beside it. Each
//! score is a sum of its own, the softmax's lanes follow the keys' positions, and the values are added up one position
//! after another.

use std::ops::Range;

use tightfit_quant_core::Precision;
use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::LANES;
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};

use super::arena::Workspace;
use super::attention::{
    BAND, HeadWorker, Pieces, causal_softmax, for_each_with_scores, head_columns, padded_rows, split_by_row,
    visible_positions,
};
use super::rows::flat;
use super::weighted_sums::weighted_sums;
use crate::{Attention, Row, SequencePlaces};

/// Writes attention's `[tokens, queries]` result to `out`, and adds every token to its sequence in `cached`.
pub(super) fn forward(
    attention: Attention<'_>,
    places: SequencePlaces,
    qkv: &ArrayRef2<f32>,
    cached: &mut ArrayRef2<f32>,
    out: &mut ArrayRef2<f32>,
    workspace: Workspace<'_>,
) {
    let (queries, own) = qkv.view().split_at(Axis(1), out.ncols());
    let context = Context { attention, places, cached: cached.view(), own: own.view() };
    let Workspace { scratch, scores, .. } = workspace;
    if attention.rows.iter().all(|row| row.tokens() == 1) {
        // The query heads that share a key head go together, so that its keys and values are read only once.
        let by_key_head = Attention { head_size: attention.group * attention.head_size, group: 1, ..attention };
        let tasks = split_by_head(by_key_head, out);
        for_each_with_scores(scratch, scores, Precision::F32, tasks, |worker, scores, (head, mut out)| {
            let shape = (attention.group, attention.head_size);
            let queries = head.part_of(&queries).to_slice().expect("it is a part of one row");
            let queries = ArrayView2::from_shape(shape, queries).expect("it has these heads");
            let mut out = ArrayViewMut2::from_shape(shape, flat(&mut out)).expect("it has these heads");
            let end = head.row.tokens_with_past();
            let visible = end.saturating_sub(attention.window)..end;
            let bands = queries.axis_chunks_iter(Axis(0), BAND).zip(out.axis_chunks_iter_mut(Axis(0), BAND));
            for (queries, out) in bands {
                let band = Queries { vectors: queries, visible: visible.clone(), ends: std::iter::repeat(end) };
                context.attend(worker, scores, &head, band, out);
            }
        });
    } else {
        let tasks = split_by_head(attention, out);
        for_each_with_scores(scratch, scores, Precision::F32, tasks, |worker, scores, (head, mut out)| {
            let queries = head.part_of(&queries); // [row's tokens, head_size]
            for start in (0..head.row.tokens()).step_by(BAND) {
                let tokens = start..head.row.tokens().min(start + BAND);
                let visible = visible_positions(head.row, &tokens, attention.window);
                let ends = head.row.past() + tokens.start + 1..;
                let band = Queries { vectors: queries.slice(s![tokens.clone(), ..]), visible, ends };
                context.attend(worker, scores, &head, band, out.slice_mut(s![tokens, ..]));
            }
        });
    }

    // This comes last, since in a ring the new tokens replace some that the row needed.
    let mut tokens = own.outer_iter();
    for row in attention.rows {
        for (position, token) in (row.past()..row.tokens_with_past()).zip(&mut tokens) {
            cached.row_mut(places.row(row.sequence(), position)).assign(&token);
        }
    }
}

/// One query head of one row.
struct Head {
    row: Row,
    /// The row's tokens among those of the batch.
    tokens: Range<usize>,
    /// The head's columns among the queries.
    columns: Range<usize>,
    key_head: usize,
}

impl Head {
    /// Its part of a `[tokens, queries]` matrix.
    fn part_of<'a>(&self, matrix: &'a ArrayRef2<f32>) -> ArrayView2<'a, f32> {
        matrix.slice(s![self.tokens.clone(), self.columns.clone()])
    }
}

/// Each head of each row, with its part of a `[tokens, queries]` matrix.
fn split_by_head<'a>(
    attention: Attention<'a>,
    matrix: &'a mut ArrayRef2<f32>,
) -> impl Iterator<Item = (Head, ArrayViewMut2<'a, f32>)> + Send {
    let Attention { rows, head_size, group, .. } = attention;
    split_by_row(rows, matrix.view_mut()).flat_map(move |(place, of_row)| {
        of_row.into_axis_chunks_iter_mut(Axis(1), head_size).enumerate().map(move |(head, part)| {
            let tokens = place.first_token..place.first_token + place.row.tokens();
            (Head { row: place.row, tokens, columns: head_columns(head, head_size), key_head: head / group }, part)
        })
    })
}

/// Some queries of one row that have the same key head.
struct Queries<'a, E> {
    /// `[queries, head_size]`.
    vectors: ArrayView2<'a, f32>,
    /// The positions that any of them can see.
    visible: Range<usize>,
    /// For each, the position after its own.
    ends: E,
}

/// The keys and values that a batch's queries can see. Both matrices are `[tokens, 2 · keys]`.
struct Context<'a> {
    attention: Attention<'a>,
    places: SequencePlaces,
    cached: ArrayView2<'a, f32>,
    own: ArrayView2<'a, f32>,
}

impl Context<'_> {
    fn attend(
        &self,
        worker: &mut HeadWorker<'_>,
        scores: &mut [f32],
        head: &Head,
        queries: Queries<'_, impl Iterator<Item = usize>>,
        mut out: ArrayViewMut2<'_, f32>,
    ) {
        let Queries { vectors, visible, ends } = queries;
        let key_heads = self.own.ncols() / self.attention.head_size / 2;
        let keys = self.vectors(head, head.key_head, &visible);
        let values = self.vectors(head, key_heads + head.key_head, &visible);

        // The scores start at a whole vector of positions, so that a key has the same lane in any band.
        let origin = visible.start / LANES * LANES;
        let columns = visible.start - origin..visible.end - origin;
        let mut scores = padded_rows(scores, (vectors.nrows(), columns.end));
        keys.dot_products(worker, vectors, self.attention.scale, scores.slice_mut(s![.., columns.clone()]));
        dispatch!(causal_softmax(&mut scores, ends.map(|end| end - origin), &self.attention));
        dispatch!(weighted_sums(scores.slice(s![.., columns]), values, &mut out, worker.lines_mut()));
    }

    /// One head's keys or values at `positions`, which end among the row's own. `index` counts the value heads after
    /// the key heads.
    fn vectors(&self, head: &Head, index: usize, positions: &Range<usize>) -> Pieces<'_, 4> {
        let columns = head_columns(index, self.attention.head_size);
        let past = head.row.past();
        let cached_rows = self.places.rows(head.row.sequence(), positions.start.min(past)..past);
        let [shared, before_wrap, after_wrap] = cached_rows.map(|rows| self.cached.slice(s![rows, columns.clone()]));
        let first = head.tokens.start;
        let own_rows = first + positions.start.saturating_sub(past)..first + positions.end - past;
        Pieces([shared, before_wrap, after_wrap, self.own.slice(s![own_rows, columns])])
    }
}
