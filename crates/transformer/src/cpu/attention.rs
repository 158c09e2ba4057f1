//! Causal attention, with one head of one row to a task.
//!
//! Scores exist for one band of queries at a time, so memory is linear in the row's length. The backward pass computes
//! them again. A token's queries, keys and values lie side by side, as do the keys and values of a cached token.

use std::ops::Range;

use tightfit_quant_core::internal::simd::{LANES, Line, Simd};
use tightfit_quant_core::internal::{Worker, dispatch, parallel};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};
use tightfit_quant_core::{Output, Precision, Product, Scratch};

use super::arena::Workspace;
use super::rows::{flat, rows, rows_mut};
use super::softmax;
use crate::{Attention, Row};

/// The number of queries in a band.
pub(super) const BAND: usize = 48;

/// The number of values in the scores of one band.
pub(super) fn scores_len(longest_row: usize) -> usize {
    BAND * longest_row.max(1).next_multiple_of(LANES)
}

/// The matrices of a [`Cache`](crate::Cache), as the backward pass uses them.
pub(super) struct CacheMatrices<'a> {
    pub keys_and_values: ArrayView2<'a, f32>,
    pub gradient: ArrayViewMut2<'a, f32>,
}

/// Writes attention's `[tokens, queries]` result to `out`, and adds the tokens that the batch caches to `cached`.
pub(super) fn forward(
    attention: Attention<'_>,
    qkv: &ArrayRef2<f32>,
    cached: &mut ArrayRef2<f32>,
    out: &mut ArrayRef2<f32>,
    workspace: Workspace<'_>,
) {
    let (queries, keys_and_values) = qkv.view().split_at(Axis(1), out.ncols());
    // The other rows need the new tokens at once.
    let new_tokens = keys_and_values.slice(s![..attention.tokens_to_cache, ..]);
    cached.slice_mut(s![attention.positions_to_cache(), ..]).assign(&new_tokens);
    let tasks = split_by_head(attention, out, Row::tokens);
    let precision = precision_of_attention(workspace.precision);
    for_each_head(workspace.scratch, workspace.scores, precision, tasks, |worker, scores, (head, mut out)| {
        let queries = head.part_of(&queries); // [row's tokens, head_size]
        let [keys, values] = head.keys_and_values(cached, &keys_and_values);
        for Band { tokens, visible } in bands(attention, head.row) {
            let queries = queries.slice(s![tokens.clone(), ..]); // [band, head_size]
            let weights = attention_weights(attention, worker, queries, keys.at(&visible), scores); // [band, visible]
            values.at(&visible).weighted_sums(worker, weights.view(), out.slice_mut(s![tokens, ..]));
        }
    });
}

/// Replaces `qkv` with its gradient, and exchanges the gradients of cached tokens with `cache`.
pub(super) fn backward(
    attention: Attention<'_>,
    qkv: &mut ArrayRef2<f32>,
    mut cache: CacheMatrices<'_>,
    d_out: &ArrayRef2<f32>,
    workspace: Workspace<'_>,
) {
    let (mut queries, mut keys_and_values) = qkv.view_mut().split_at(Axis(1), d_out.ncols());

    // Each query head writes its own share of its key head's gradient, so that no two tasks add to the same values.
    let positions: usize = attention.rows.iter().map(|row| row.tokens_with_past()).sum();
    let shape = (positions, d_out.ncols());
    let mut d_keys = ArrayViewMut2::from_shape(shape, workspace.d_keys).expect("the batch's length was checked");
    let mut d_values = ArrayViewMut2::from_shape(shape, workspace.d_values).expect("the batch's length was checked");
    let tasks = split_by_head(attention, &mut queries, Row::tokens)
        .zip(split_by_head(attention, &mut d_keys, Row::tokens_with_past))
        .zip(split_by_head(attention, &mut d_values, Row::tokens_with_past));

    let precision = precision_of_attention(workspace.precision);
    for_each_head(workspace.scratch, workspace.scores, precision, tasks, |worker, scores, task| {
        let (((head, mut queries), (_, mut d_keys)), (_, mut d_values)) = task;
        let [keys, values] = head.keys_and_values(&cache.keys_and_values, &keys_and_values);
        let d_out = head.part_of(d_out); // [row's tokens, head_size]
        let (scores, d_scores) = scores.split_at_mut(scores.len() / 2);
        d_keys.fill(0.0);
        d_values.fill(0.0);
        for Band { tokens, visible } in bands(attention, head.row) {
            let queries = queries.slice_mut(s![tokens.clone(), ..]); // [band, head_size]
            let d_out = d_out.slice(s![tokens, ..]); // [band, head_size]
            let keys = keys.at(&visible);
            let weights = attention_weights(attention, worker, queries.view(), keys, scores); // [band, visible]
            let d_values = d_values.slice_mut(s![visible.clone(), ..]); // [visible, head_size]
            worker.multiply([Product::new(weights.t(), d_out)], Output::Add(d_values));

            let mut padded_d_scores = padded_rows(d_scores, weights.dim());
            values.at(&visible).dot_products(worker, d_out, 1.0, padded_d_scores.slice_mut(s![.., ..visible.len()]));
            dispatch!(softmax_backward(weights.view(), &mut padded_d_scores, attention.scale));
            let d_scores = padded_d_scores.slice(s![.., ..visible.len()]); // [band, visible]

            let d_keys = d_keys.slice_mut(s![visible, ..]); // [visible, head_size]
            worker.multiply([Product::new(d_scores.t(), queries.view())], Output::Add(d_keys));
            // The band's queries are no longer needed, so their gradient replaces them.
            keys.weighted_sums(worker, d_scores, queries);
        }
    });

    let mut first_position = 0;
    let mut first_token = 0;
    for row in attention.rows {
        let past = first_position..first_position + row.past();
        let own = past.end..past.end + row.tokens();
        let d_cached = cache.gradient.slice_mut(s![..row.past(), ..]); // [past, 2 · keys]
        sum_shares(attention, [&d_keys, &d_values], past, Output::Add(d_cached));
        let d_own = keys_and_values.slice_mut(s![first_token..first_token + row.tokens(), ..]); // [tokens, 2 · keys]
        sum_shares(attention, [&d_keys, &d_values], own, Output::Set(d_own));
        first_position += row.tokens_with_past();
        first_token += row.tokens();
    }

    // The tokens that this batch caches take over the gradient that other rows have left for them.
    let mut waiting = cache.gradient.slice_mut(s![attention.positions_to_cache(), ..]);
    keys_and_values.slice_mut(s![..attention.tokens_to_cache, ..]).scaled_add(1.0, &waiting);
    waiting.fill(0.0);
}

/// One query head of one row.
pub(super) struct Head {
    pub row: Row,
    /// The row's tokens among those of the batch.
    pub tokens: Range<usize>,
    /// The head's number, and that of its key head.
    query_head: usize,
    pub key_head: usize,
    size: usize,
}

impl Head {
    /// Its part of a `[tokens, queries]` matrix.
    pub fn part_of<'a>(&self, matrix: &'a ArrayRef2<f32>) -> ArrayView2<'a, f32> {
        matrix.slice(s![self.tokens.clone(), head_columns(self.query_head, self.size)])
    }

    /// Its keys and its values, from the cache's and the batch's `[tokens, 2 · keys]` matrices.
    fn keys_and_values<'a>(&self, cached: &'a ArrayRef2<f32>, own: &'a ArrayRef2<f32>) -> [Vectors<'a>; 2] {
        let key_heads = own.ncols() / self.size / 2;
        [self.key_head, key_heads + self.key_head].map(|head| {
            let columns = head_columns(head, self.size);
            Vectors {
                past: cached.slice(s![..self.row.past(), columns.clone()]),
                own: own.slice(s![self.tokens.clone(), columns]),
            }
        })
    }
}

pub(super) fn head_columns(head: usize, head_size: usize) -> Range<usize> {
    head * head_size..(head + 1) * head_size
}

/// Each head of each row, with its part of `matrix`, in which a row of the batch takes `height` rows.
pub(super) fn split_by_head<'a>(
    attention: Attention<'a>,
    matrix: &'a mut ArrayRef2<f32>,
    height: fn(Row) -> usize,
) -> impl Iterator<Item = (Head, ArrayViewMut2<'a, f32>)> + Send {
    let Attention { rows, head_size, group, .. } = attention;
    let mut remaining = Some(matrix.view_mut());
    let mut first_token = 0;
    rows.iter().flat_map(move |&row| {
        let (of_row, rest) = remaining.take().expect("it is put back below").split_at(Axis(0), height(row));
        remaining = Some(rest);
        let tokens = first_token..first_token + row.tokens();
        first_token = tokens.end;
        of_row.into_axis_chunks_iter_mut(Axis(1), head_size).enumerate().map(move |(query_head, part)| {
            let head = Head { row, tokens: tokens.clone(), query_head, key_head: query_head / group, size: head_size };
            (head, part)
        })
    })
}

/// Attention has no frozen operand, so int8 leaves it in f32.
fn precision_of_attention(precision: Precision) -> Precision {
    if precision == Precision::Bf16 { Precision::Bf16 } else { Precision::F32 }
}

/// One thread's means of multiplying a head's matrices.
pub(super) struct HeadWorker<'a> {
    worker: &'a mut Worker,
    precision: Precision,
}

impl HeadWorker<'_> {
    /// The thread's scratch, which is free between products.
    pub fn lines_mut(&mut self) -> &mut [Line] {
        self.worker.lines_mut()
    }

    fn multiply<const N: usize>(&mut self, products: [Product<'_>; N], out: Output<'_>) {
        let products = products.map(|product| product.with_precision(self.precision));
        self.worker.matmul(&products, out).expect("the shapes come from one head, and the precision was checked");
    }
}

/// Runs `work` on every task. Each thread has a worker and a part of `scores` of its own.
pub(super) fn for_each_head<T>(
    scratch: &mut Scratch,
    scores: &mut [f32],
    precision: Precision,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut HeadWorker<'_>, &mut [f32], T) + Sync,
) {
    let workers = scratch.workers();
    let scores = scores.chunks_mut(scores.len() / workers.len());
    let workers = workers.iter_mut().map(|worker| HeadWorker { worker, precision });
    parallel::for_each_task(workers.zip(scores), tasks, |(worker, scores), task| work(worker, scores, task));
}

/// Consecutive queries of one row.
pub(super) struct Band {
    /// Their places among the row's own tokens.
    pub tokens: Range<usize>,
    /// The positions that any of them can see.
    pub visible: Range<usize>,
}

pub(super) fn bands(attention: Attention<'_>, row: Row) -> impl Iterator<Item = Band> + use<> {
    let window = attention.window;
    (0..row.tokens()).step_by(BAND).map(move |start| {
        let end = row.tokens().min(start + BAND);
        let first_visible = (row.past() + start + 1).saturating_sub(window);
        Band { tokens: start..end, visible: first_visible..row.past() + end }
    })
}

/// One head's keys or values: the `past` ones in the cache, and then the row's own.
#[derive(Clone, Copy)]
struct Vectors<'a> {
    past: ArrayView2<'a, f32>,
    own: ArrayView2<'a, f32>,
}

impl<'a> Vectors<'a> {
    /// The vectors at `positions`, which end among the row's own.
    fn at(self, positions: &Range<usize>) -> Pieces<'a, 2> {
        let past_len = self.past.nrows();
        let past = self.past.slice_move(s![positions.start.min(past_len).., ..]);
        let own = self.own.slice_move(s![positions.start.saturating_sub(past_len)..positions.end - past_len, ..]);
        Pieces([past, own])
    }
}

/// A `[positions, head_size]` matrix of keys or values, in the pieces that it lies in.
#[derive(Clone, Copy)]
pub(super) struct Pieces<'a, const N: usize>(pub [ArrayView2<'a, f32>; N]);

impl<const N: usize> Pieces<'_, N> {
    fn positions(self) -> usize {
        self.0.iter().map(|piece| piece.nrows()).sum()
    }

    /// Writes `scale · vectors · selfᵀ`, which is `[band, positions]`.
    pub fn dot_products(
        self,
        worker: &mut HeadWorker<'_>,
        vectors: ArrayView2<'_, f32>,
        scale: f32,
        out: ArrayViewMut2<'_, f32>,
    ) {
        let mut remaining = out;
        for piece in self.0.into_iter().filter(|piece| !piece.is_empty()) {
            let (out, rest) = remaining.split_at(Axis(1), piece.nrows());
            worker.multiply([Product::new(vectors, piece.t()).scaled(scale)], Output::Set(out));
            remaining = rest;
        }
    }

    /// Writes `weights · self`, which is `[band, head_size]`.
    fn weighted_sums(self, worker: &mut HeadWorker<'_>, weights: ArrayView2<'_, f32>, out: ArrayViewMut2<'_, f32>) {
        let mut remaining = weights;
        let terms = self.0.map(|piece| {
            let (weights, rest) = remaining.split_at(Axis(1), piece.nrows());
            remaining = rest;
            Product::new(weights, piece)
        });
        worker.multiply(terms, Output::Set(out));
    }
}

/// The `[band, positions]` attention weights of `queries`, the last of which is at the last of `keys`.
fn attention_weights<'s>(
    attention: Attention<'_>,
    worker: &mut HeadWorker<'_>,
    queries: ArrayView2<'_, f32>,
    keys: Pieces<'_, 2>,
    scores: &'s mut [f32],
) -> ArrayViewMut2<'s, f32> {
    let positions = keys.positions();
    let mut scores = padded_rows(scores, (queries.nrows(), positions));
    keys.dot_products(worker, queries, attention.scale, scores.slice_mut(s![.., ..positions]));
    let first_end = positions - queries.nrows() + 1;
    dispatch!(causal_softmax(&mut scores, first_end.., attention.window));
    scores.slice_move(s![.., ..positions])
}

/// Sums the query heads' shares of the keys' and the values' gradients at `positions`, over each group of heads that
/// have one key head. The shares are `[all positions, queries]`, and `out` is `[positions, 2 · keys]`.
fn sum_shares(attention: Attention<'_>, shares: [&ArrayRef2<f32>; 2], positions: Range<usize>, mut out: Output<'_>) {
    let Attention { head_size, group, .. } = attention;
    let replaces = matches!(out, Output::Set(_));
    let out = out.view_mut();
    let key_width = out.ncols() / 2;
    let (d_keys, d_values) = out.split_at(Axis(1), key_width);
    for (shares, mut sums) in shares.into_iter().zip([d_keys, d_values]) {
        let shares = shares.slice(s![positions.clone(), ..]);
        let tasks = shares.axis_chunks_iter(Axis(0), BAND).zip(sums.axis_chunks_iter_mut(Axis(0), BAND));
        parallel::for_each(tasks, |(shares, mut sums)| {
            for (shares, sums) in rows(&shares).zip(rows_mut(&mut sums)) {
                if replaces {
                    sums.fill(0.0);
                }
                for (head, share) in shares.chunks(head_size).enumerate() {
                    for (sum, share) in sums[head_columns(head / group, head_size)].iter_mut().zip(share) {
                        *sum += share;
                    }
                }
            }
        });
    }
}

/// A matrix in `memory` whose rows are lengthened to a whole number of vectors.
pub(super) fn padded_rows(memory: &mut [f32], (rows, columns): (usize, usize)) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns.next_multiple_of(LANES)), memory).expect("it is sized for the longest row")
}

/// Replaces scores with their softmax. Each row sees the `window` keys before its entry in `ends`. All other keys get a
/// weight of zero.
#[inline(always)]
pub(super) fn causal_softmax<S: Simd>(
    s: S,
    scores: &mut ArrayRef2<f32>,
    ends: impl Iterator<Item = usize>,
    window: usize,
) {
    let width = scores.ncols();
    for (row, end) in flat(scores).chunks_mut(width).zip(ends) {
        let (lines, rest) = row.split_at_mut(end.next_multiple_of(LANES));
        lines[..end.saturating_sub(window)].fill(f32::NEG_INFINITY);
        lines[end..].fill(f32::NEG_INFINITY);
        let largest = softmax::largest(s, lines);
        let sum = softmax::exponentiate(s, lines, largest);
        softmax::scale(s, lines, sum.recip());
        rest.fill(0.0);
    }
}

/// Turns the gradient of the weights into that of the unscaled scores.
#[inline(always)]
fn softmax_backward<S: Simd>(s: S, weights: ArrayView2<'_, f32>, gradient: &mut ArrayRef2<f32>, scale: f32) {
    let width = gradient.ncols();
    for (weights, gradient) in rows(&weights).zip(flat(gradient).chunks_mut(width)) {
        gradient[weights.len()..].fill(0.0);
        let mut mean = s.splat(0.0);
        for (weights, gradient) in weights.chunks(LANES).zip(gradient.chunks(LANES)) {
            mean = s.read(weights).mul_add(s.read(gradient), mean);
        }
        let mean = mean.sum();
        for (weights, gradient) in weights.chunks(LANES).zip(gradient.chunks_mut(LANES)) {
            ((s.read(gradient) - mean) * s.read(weights) * scale).write(gradient);
        }
    }
}
