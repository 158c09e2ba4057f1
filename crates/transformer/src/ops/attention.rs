//! Causal attention, a head of a row to a task. Scores exist for one band of queries at a time, so memory is linear in
//! the row's length. The backward pass computes them again.
//!
//! A token's queries, keys and values lie side by side, as do the keys and values of a cached one.

use std::ops::Range;

use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{Output, Product, Scratch, Worker, dispatch, parallel};

use super::{Cpu, rows, rows_mut, runs_mut, softmax};
use crate::batch::Row;

/// Queries in a band.
const BAND: usize = 48;

/// Floats in the scores of one band.
pub(crate) fn scores_len(longest_row: usize) -> usize {
    BAND * longest_row.max(1).next_multiple_of(LANES)
}

/// How tokens are divided into rows, and columns into heads.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub rows: &'a [Row],
    /// Tokens at the start of the first row that go into the cache.
    pub remembered: usize,
    pub head_size: usize,
    /// Query heads that share a key head.
    pub group: usize,
    pub scale: f32,
    /// The most keys that a query sees.
    pub window: usize,
}

/// One layer's cached keys and values, and the gradient that waits to go back through them.
pub(crate) struct Cache<'a> {
    pub values: ArrayViewMut2<'a, f32>,
    pub gradient: ArrayViewMut2<'a, f32>,
}

/// One head of one row.
struct Head {
    row: Row,
    tokens: Range<usize>,
    index: usize,
}

/// A head's keys or values: those in the cache, and the row's own.
#[derive(Clone, Copy)]
struct Sequence<'a> {
    ring: ArrayView2<'a, f32>,
    past: usize,
    own: ArrayView2<'a, f32>,
}

/// Consecutive keys or values, in the pieces that they lie in.
#[derive(Clone, Copy)]
struct Pieces<'a>([ArrayView2<'a, f32>; 3]);

/// Where some positions are in a cache with room for `room`, which holds each at its remainder.
fn ring_places(positions: Range<usize>, room: usize) -> [Range<usize>; 2] {
    let start = positions.start % room.max(1);
    [start..room.min(start + positions.len()), 0..(start + positions.len()).saturating_sub(room)]
}

impl<'a> Sequence<'a> {
    fn part(self, seen: &Range<usize>) -> Pieces<'a> {
        let Self { ring, past, own } = self;
        let [older, newer] =
            ring_places(seen.start.min(past)..past, ring.nrows()).map(|places| ring.slice_move(s![places, ..]));
        Pieces([older, newer, own.slice_move(s![seen.start.saturating_sub(past)..seen.end - past, ..])])
    }
}

impl Pieces<'_> {
    /// Writes `scale · lhs · selfᵀ`.
    fn project(self, worker: &mut Worker, lhs: ArrayView2<'_, f32>, scale: f32, mut rest: ArrayViewMut2<'_, f32>) {
        for piece in self.0.into_iter().filter(|piece| !piece.is_empty()) {
            let out;
            (out, rest) = rest.split_at(Axis(1), piece.nrows());
            multiply(worker, &[Product::new(lhs, piece.t()).scaled(scale)], Output::Set(out));
        }
    }

    /// Writes `weights · self`.
    fn mix(self, worker: &mut Worker, mut rest: ArrayView2<'_, f32>, out: ArrayViewMut2<'_, f32>) {
        let terms = self.0.map(|piece| {
            let weights;
            (weights, rest) = rest.split_at(Axis(1), piece.nrows());
            Product::new(weights, piece)
        });
        multiply(worker, &terms, Output::Set(out));
    }
}

impl Attention<'_> {
    pub fn forward(self, qkv: &ArrayRef2<f32>, cache: &mut Cache<'_>, out: &mut ArrayRef2<f32>, cpu: &mut Cpu<'_>) {
        let (queries, own) = qkv.view().split_at(Axis(1), out.ncols());
        // Other rows need the new tokens at once, but a ring that is full would lose tokens that this row needs.
        let wraps = self.cached_places().end > cache.values.nrows();
        if !wraps {
            self.remember(&own, cache);
        }
        let (cached, heads) = (cache.values.view(), self.heads(out, |row| row.len));
        for_each_head(cpu.scratch, cpu.scores, heads, |worker, scores, (head, mut out)| {
            let (query, [keys, values]) = (self.own(&queries, &head), self.keys_and_values(&cached, &own, &head));
            for (band, seen) in self.bands(head.row) {
                let weights = self.weights(worker, query.slice(s![band.clone(), ..]), keys.part(&seen), scores);
                values.part(&seen).mix(worker, weights.view(), out.slice_mut(s![band, ..]));
            }
        });
        if wraps {
            self.remember(&own, cache);
        }
    }

    fn remember(self, own: &ArrayRef2<f32>, cache: &mut Cache<'_>) {
        let room = cache.values.nrows();
        for (position, token) in self.cached_places().zip(own.outer_iter()) {
            cache.values.row_mut(position % room).assign(&token);
        }
    }

    /// Replaces `qkv` with its gradient.
    pub fn backward(self, qkv: &mut ArrayRef2<f32>, cache: &mut Cache<'_>, d_out: &ArrayRef2<f32>, cpu: &mut Cpu<'_>) {
        let (mut queries, mut own) = qkv.view_mut().split_at(Axis(1), d_out.ncols());
        let (span, cached) = (|row: Row| row.past + row.len, cache.values.view());
        let shape = (self.rows.iter().copied().map(span).sum(), d_out.ncols());
        let [mut d_keys, mut d_values] =
            cpu.shares.each_mut().map(|memory| ArrayViewMut2::from_shape(shape, memory).expect("the span was checked"));
        let shares = self.heads(&mut d_keys, span).zip(self.heads(&mut d_values, span));
        let tasks = self.heads(&mut queries, |row| row.len).zip(shares);
        for_each_head(cpu.scratch, cpu.scores, tasks, |worker, scores, task| {
            let ((head, mut query), ((_, mut d_key), (_, mut d_value))) = task;
            let ([keys, values], d_out) = (self.keys_and_values(&cached, &own, &head), self.own(d_out, &head));
            let (scores, d_scores) = scores.split_at_mut(scores.len() / 2);
            d_key.fill(0.0);
            d_value.fill(0.0);
            for (band, seen) in self.bands(head.row) {
                let (query, d_out) = (query.slice_mut(s![band.clone(), ..]), d_out.slice(s![band, ..]));
                let (keys, values, seen) = (keys.part(&seen), values.part(&seen), s![seen, ..]);
                let weights = self.weights(worker, query.view(), keys, scores);
                multiply(worker, &[Product::new(weights.t(), d_out)], Output::Add(d_value.slice_mut(seen)));

                let (mut d_scores, visible) = (padded_rows(d_scores, weights.dim()), s![.., ..weights.ncols()]);
                values.project(worker, d_out, 1.0, d_scores.slice_mut(visible));
                dispatch!(softmax_backward(weights.view(), &mut d_scores, self.scale));
                let d_scores = d_scores.slice(visible);
                multiply(worker, &[Product::new(d_scores.t(), query.view())], Output::Add(d_key.slice_mut(seen)));
                keys.mix(worker, d_scores, query);
            }
        });

        let (mut from, mut to) = (0, 0);
        for &Row { past, len } in self.rows {
            let shares = |tokens: Range<usize>| [&d_keys, &d_values].map(|all| all.slice(s![tokens.clone(), ..]));
            self.sum_groups(shares(from..from + past), true, cache.gradient.slice_mut(s![..past, ..]));
            self.sum_groups(shares(from + past..from + past + len), false, own.slice_mut(s![to..to + len, ..]));
            (from, to) = (from + past + len, to + len);
        }
        let mut waiting = cache.gradient.slice_mut(s![self.cached_places(), ..]);
        own.slice_mut(s![..self.remembered, ..]).scaled_add(1.0, &waiting);
        waiting.fill(0.0);
    }

    fn cached_places(self) -> Range<usize> {
        self.rows[0].past..self.rows[0].past + self.remembered
    }

    /// Each band of a row's queries, with the positions that it can see.
    fn bands(self, Row { past, len }: Row) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let band = move |start| (start, len.min(start + BAND));
        let with_seen = move |(start, end): (usize, usize)| {
            (start..end, (past + start + 1).saturating_sub(self.window)..past + end)
        };
        (0..len).step_by(BAND).map(band).map(with_seen)
    }

    /// The attention weights of `queries`, the last of which is at the last of `keys`.
    fn weights<'s>(
        self,
        worker: &mut Worker,
        queries: ArrayView2<'_, f32>,
        keys: Pieces<'_>,
        scores: &'s mut [f32],
    ) -> ArrayViewMut2<'s, f32> {
        let len = keys.0.iter().map(|piece| piece.nrows()).sum();
        let (mut scores, visible) = (padded_rows(scores, (queries.nrows(), len)), s![.., ..len]);
        keys.project(worker, queries, self.scale, scores.slice_mut(visible));
        dispatch!(causal_softmax(&mut scores, len - queries.nrows() + 1, self.window));
        scores.slice_move(visible)
    }

    /// Each head of each row of a buffer in which a row takes `height` tokens.
    fn heads(
        self,
        buffer: &mut ArrayRef2<f32>,
        height: fn(Row) -> usize,
    ) -> impl Iterator<Item = (Head, ArrayViewMut2<'_, f32>)> + Send {
        let (mut rest, mut start) = (Some(buffer.view_mut()), 0);
        self.rows.iter().flat_map(move |&row| {
            let (own, tail) = rest.take().expect("put back below").split_at(Axis(0), height(row));
            let tokens = start..start + row.len;
            (rest, start) = (Some(tail), tokens.end);
            let heads = own.into_axis_chunks_iter_mut(Axis(1), self.head_size).enumerate();
            heads.map(move |(index, view)| (Head { row, tokens: tokens.clone(), index }, view))
        })
    }

    fn columns(self, head: usize) -> Range<usize> {
        head * self.head_size..(head + 1) * self.head_size
    }

    fn own<'b>(self, buffer: &'b ArrayRef2<f32>, head: &Head) -> ArrayView2<'b, f32> {
        buffer.slice(s![head.tokens.clone(), self.columns(head.index)])
    }

    fn keys_and_values<'b>(
        self,
        cached: &'b ArrayRef2<f32>,
        own: &'b ArrayRef2<f32>,
        head: &Head,
    ) -> [Sequence<'b>; 2] {
        [0, own.ncols() / self.head_size / 2].map(|first| {
            let columns = self.columns(first + head.index / self.group);
            let (ring, own) = (cached.slice(s![.., columns.clone()]), own.slice(s![head.tokens.clone(), columns]));
            Sequence { ring, past: head.row.past, own }
        })
    }

    /// Writes or adds, for the keys and the values, the sum over each group of query heads.
    fn sum_groups(self, shares: [ArrayView2<'_, f32>; 2], adds: bool, sums: ArrayViewMut2<'_, f32>) {
        let half = sums.ncols() / 2;
        for (shares, mut sums) in shares.iter().zip(<[_; 2]>::from(sums.split_at(Axis(1), half))) {
            let tasks = shares.axis_chunks_iter(Axis(0), BAND).zip(sums.axis_chunks_iter_mut(Axis(0), BAND));
            parallel::for_each(tasks, |(shares, mut sums)| {
                for (shares, sums) in rows(&shares).zip(rows_mut(&mut sums)) {
                    sums.iter_mut().filter(|_| !adds).for_each(|sum| *sum = 0.0);
                    for (head, share) in shares.chunks(self.head_size).enumerate() {
                        sums[self.columns(head / self.group)]
                            .iter_mut()
                            .zip(share)
                            .for_each(|(sum, share)| *sum += share);
                    }
                }
            });
        }
    }
}

fn for_each_head<T>(
    scratch: &mut Scratch,
    scores: &mut [f32],
    heads: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut Worker, &mut [f32], T) + Sync,
) {
    let workers = scratch.workers();
    let scores = scores.chunks_mut(scores.len() / workers.len());
    parallel::for_each_task(workers.iter_mut().zip(scores), heads, |(worker, scores), head| work(worker, scores, head));
}

/// Rows that are a whole number of vectors long.
fn padded_rows(memory: &mut [f32], (rows, columns): (usize, usize)) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns.next_multiple_of(LANES)), memory).expect("sized for the longest row")
}

fn multiply(worker: &mut Worker, products: &[Product<'_>], out: Output<'_>) {
    worker.matmul(products, out).expect("the shapes come from one head");
}

/// The first row sees the `window` keys before `end`, and each later row those one further on. Others get zero.
#[inline(always)]
fn causal_softmax<S: Simd>(s: S, scores: &mut ArrayRef2<f32>, end: usize, window: usize) {
    for (row, end) in runs_mut(scores, 1).zip(end..) {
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
    for (weights, gradient) in rows(&weights).zip(runs_mut(gradient, 1)) {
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
