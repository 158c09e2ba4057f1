//! Causal attention, a head of a row to a task. Scores exist for one band of queries at a time, so memory is linear in
//! the row's length. The backward pass computes them again.

use std::ops::Range;

use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, Ix2, SliceInfo, SliceInfoElem, s};
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{Output, Product, Worker, dispatch, parallel};

use super::{Cpu, runs, runs_mut, softmax, task_rows};

/// Queries in a band.
const BAND: usize = 48;

type Rows = SliceInfo<[SliceInfoElem; 2], Ix2, Ix2>;

/// Floats in the scores of one band.
pub(crate) fn scores_len(longest_row: usize) -> usize {
    BAND * longest_row.max(1).next_multiple_of(LANES)
}

/// How tokens are divided into rows, and columns into heads.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub row_lengths: &'a [usize],
    pub head_size: usize,
    /// Query heads that share a key head.
    pub group: usize,
}

/// The buffers of the backward pass. The first three are replaced with their gradients.
pub(crate) struct Backward<'a> {
    pub query: &'a mut ArrayRef2<f32>,
    pub key: &'a mut ArrayRef2<f32>,
    pub value: &'a mut ArrayRef2<f32>,
    pub d_out: &'a ArrayRef2<f32>,
    /// Room for each query head's share of the gradients of `key` and `value`.
    pub shares: [&'a mut ArrayRef2<f32>; 2],
}

/// One head of one row.
struct Head {
    tokens: Range<usize>,
    index: usize,
}

impl Attention<'_> {
    pub fn forward(self, [query, key, value]: [&ArrayRef2<f32>; 3], out: &mut ArrayRef2<f32>, cpu: &mut Cpu<'_>) {
        cpu.for_each_head(self.heads(out), |worker, scores, (head, mut out)| {
            let (query, key, value) = (self.own(query, &head), self.shared(key, &head), self.shared(value, &head));
            for (band, seen) in bands(query.nrows()) {
                let weights = self.weights(worker, query.slice(band), key.slice(seen), scores);
                multiply(worker, Product::new(weights.view(), value.slice(seen)), Output::Set(out.slice_mut(band)));
            }
        });
    }

    pub fn backward(self, buffers: Backward<'_>, cpu: &mut Cpu<'_>) {
        let Backward { query, key, value, d_out, shares: [d_keys, d_values] } = buffers;
        let tasks = self.heads(query).zip(self.heads(d_keys).zip(self.heads(d_values)));
        cpu.for_each_head(tasks, |worker, scores, ((head, mut query), ((_, mut d_key), (_, mut d_value)))| {
            let (key, value, d_out) = (self.shared(key, &head), self.shared(value, &head), self.own(d_out, &head));
            let (scores, d_scores) = scores.split_at_mut(scores.len() / 2);
            d_key.fill(0.0);
            d_value.fill(0.0);
            for (band, seen) in bands(query.nrows()) {
                let (mut query, d_out) = (query.slice_mut(band), d_out.slice(band));
                let weights = self.weights(worker, query.view(), key.slice(seen), scores);
                multiply(worker, Product::new(weights.t(), d_out), Output::Add(d_value.slice_mut(seen)));

                let mut d_scores = padded_rows(d_scores, weights.dim());
                let visible = s![.., ..weights.ncols()];
                multiply(worker, Product::new(d_out, value.slice(seen).t()), Output::Set(d_scores.slice_mut(visible)));
                dispatch!(softmax_backward(weights.view(), &mut d_scores, self.scale()));
                let d_scores = d_scores.slice(visible);
                multiply(worker, Product::new(d_scores.t(), query.view()), Output::Add(d_key.slice_mut(seen)));
                multiply(worker, Product::new(d_scores, key.slice(seen)), Output::Set(query.view_mut()));
            }
        });
        self.sum_groups(d_keys, key);
        self.sum_groups(d_values, value);
    }

    fn scale(self) -> f32 {
        (self.head_size as f32).sqrt().recip()
    }

    /// The attention weights of `queries`, the last of which sees all of `keys`.
    fn weights<'s>(
        self,
        worker: &mut Worker,
        queries: ArrayView2<'_, f32>,
        keys: ArrayView2<'_, f32>,
        scores: &'s mut [f32],
    ) -> ArrayViewMut2<'s, f32> {
        let (mut scores, visible) = (padded_rows(scores, (queries.nrows(), keys.nrows())), s![.., ..keys.nrows()]);
        multiply(worker, Product::new(queries, keys.t()).scaled(self.scale()), Output::Set(scores.slice_mut(visible)));
        dispatch!(causal_softmax(&mut scores, keys.nrows() - queries.nrows() + 1));
        scores.slice_move(visible)
    }

    fn heads(self, buffer: &mut ArrayRef2<f32>) -> impl Iterator<Item = (Head, ArrayViewMut2<'_, f32>)> + Send {
        let (mut rest, mut start) = (Some(buffer.view_mut()), 0);
        self.row_lengths.iter().flat_map(move |&len| {
            let (row, tail) = rest.take().expect("put back below").split_at(Axis(0), len);
            let tokens = start..start + len;
            (rest, start) = (Some(tail), tokens.end);
            let heads = row.into_axis_chunks_iter_mut(Axis(1), self.head_size).enumerate();
            heads.map(move |(index, view)| (Head { tokens: tokens.clone(), index }, view))
        })
    }

    fn own<'b>(self, buffer: &'b ArrayRef2<f32>, head: &Head) -> ArrayView2<'b, f32> {
        buffer.slice(s![head.tokens.clone(), head.index * self.head_size..(head.index + 1) * self.head_size])
    }

    fn shared<'b>(self, buffer: &'b ArrayRef2<f32>, head: &Head) -> ArrayView2<'b, f32> {
        self.own(buffer, &Head { tokens: head.tokens.clone(), index: head.index / self.group })
    }

    fn sum_groups(self, shares: &ArrayRef2<f32>, sums: &mut ArrayRef2<f32>) {
        let rows = task_rows(shares.ncols());
        parallel::for_each(runs(shares, rows).zip(runs_mut(sums, rows)), |(shares, sums)| {
            for (group, sum) in shares.chunks(self.group * self.head_size).zip(sums.chunks_mut(self.head_size)) {
                sum.copy_from_slice(&group[..self.head_size]);
                for share in group.chunks(self.head_size).skip(1) {
                    sum.iter_mut().zip(share).for_each(|(sum, share)| *sum += share);
                }
            }
        });
    }
}

impl Cpu<'_> {
    fn for_each_head<T>(
        &mut self,
        heads: impl Iterator<Item = T> + Send,
        work: impl Fn(&mut Worker, &mut [f32], T) + Sync,
    ) {
        let workers = self.scratch.workers();
        let scores = self.scores.chunks_mut(self.scores.len() / workers.len());
        parallel::for_each_task(workers.iter_mut().zip(scores), heads, |(worker, scores), head| {
            work(worker, scores, head)
        });
    }
}

/// Each band of queries in a row, with the keys that it can see.
fn bands(len: usize) -> impl Iterator<Item = (Rows, Rows)> {
    (0..len).step_by(BAND).map(move |start| (s![start..len.min(start + BAND), ..], s![..len.min(start + BAND), ..]))
}

/// Rows that are a whole number of vectors long.
fn padded_rows(memory: &mut [f32], (rows, columns): (usize, usize)) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns.next_multiple_of(LANES)), memory).expect("sized for the longest row")
}

fn multiply(worker: &mut Worker, product: Product<'_>, out: Output<'_>) {
    worker.matmul(&[product], out).expect("the shapes come from one head");
}

/// The first row sees `visible` keys, and each later row one more. The others get weight zero.
#[inline(always)]
fn causal_softmax<S: Simd>(s: S, scores: &mut ArrayRef2<f32>, visible: usize) {
    for (row, visible) in runs_mut(scores, 1).zip(visible..) {
        let (lines, rest) = row.split_at_mut(visible.next_multiple_of(LANES));
        lines[visible..].fill(f32::NEG_INFINITY);
        let largest = softmax::largest(s, lines);
        let sum = softmax::exponentiate(s, lines, largest);
        softmax::scale(s, lines, sum.recip());
        rest.fill(0.0);
    }
}

/// Turns the gradient of the weights into that of the unscaled scores.
#[inline(always)]
fn softmax_backward<S: Simd>(s: S, weights: ArrayView2<'_, f32>, gradient: &mut ArrayRef2<f32>, scale: f32) {
    for (weights, gradient) in weights.rows().into_iter().zip(runs_mut(gradient, 1)) {
        let weights = weights.to_slice().expect("rows are contiguous");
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
