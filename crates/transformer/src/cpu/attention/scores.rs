//! The products and the softmax of one band of queries, on one thread.

use tightfit_quant_core::internal::simd::{LANES, Line, Simd};
use tightfit_quant_core::internal::{Worker, parallel};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};
use tightfit_quant_core::{Output, Precision, Product, Scratch};

use crate::Attention;
use crate::cpu::rows::flat;
use crate::cpu::softmax;

/// One thread's means of multiplying a head's matrices.
pub(in crate::cpu) struct HeadWorker<'a> {
    worker: &'a mut Worker,
    precision: Precision,
}

impl HeadWorker<'_> {
    /// The thread's scratch, which is free between products.
    pub fn lines_mut(&mut self) -> &mut [Line] {
        self.worker.lines_mut()
    }

    pub(super) fn multiply<const N: usize>(&mut self, products: [Product<'_>; N], out: Output<'_>) {
        let products = products.map(|product| product.with_precision(self.precision));
        self.worker.matmul(&products, out).expect("the shapes come from one head, and the precision was checked");
    }
}

/// A worker for each thread.
pub(super) fn head_workers(
    scratch: &mut Scratch,
    precision: Precision,
) -> impl ExactSizeIterator<Item = HeadWorker<'_>> + Send {
    scratch.workers().iter_mut().map(move |worker| HeadWorker { worker, precision })
}

/// Runs `work` on every task. Each thread has a worker and a part of `scores` of its own.
pub(in crate::cpu) fn for_each_with_scores<T>(
    scratch: &mut Scratch,
    scores: &mut [f32],
    precision: Precision,
    tasks: impl Iterator<Item = T> + Send,
    work: impl Fn(&mut HeadWorker<'_>, &mut [f32], T) + Sync,
) {
    let workers = head_workers(scratch, precision);
    let scores = scores.chunks_mut(scores.len() / LANES / workers.len() * LANES);
    parallel::for_each_task(workers.zip(scores), tasks, |(worker, scores), task| work(worker, scores, task));
}

/// A `[positions, head_size]` matrix of keys or values, in the pieces that it lies in.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Pieces<'a, const N: usize>(pub [ArrayView2<'a, f32>; N]);

impl<const N: usize> Pieces<'_, N> {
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
    pub(super) fn weighted_sums(
        self,
        worker: &mut HeadWorker<'_>,
        weights: ArrayView2<'_, f32>,
        out: ArrayViewMut2<'_, f32>,
    ) {
        let mut remaining = weights;
        let terms = self.0.map(|piece| {
            let (weights, rest) = remaining.split_at(Axis(1), piece.nrows());
            remaining = rest;
            Product::new(weights, piece)
        });
        worker.multiply(terms, Output::Set(out));
    }
}

/// A matrix in `memory` whose rows are lengthened to a whole number of vectors.
pub(in crate::cpu) fn padded_rows(memory: &mut [f32], (rows, columns): (usize, usize)) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns.next_multiple_of(LANES)), memory).expect("it is sized for the longest row")
}

/// Caps one query's scores if need be, and masks all keys but the `window` before `end`. Returns the whole vectors that
/// may be seen, and the rest of the row.
#[inline(always)]
fn cap_and_mask<'r, S: Simd>(
    s: S,
    row: &'r mut [f32],
    end: usize,
    attention: &Attention<'_>,
) -> (&'r mut [f32], &'r mut [f32]) {
    let (lines, rest) = row.split_at_mut(end.next_multiple_of(LANES));
    if let Some(cap) = attention.cap {
        softmax::soft_cap(s, lines, cap);
    }
    lines[..end.saturating_sub(attention.window)].fill(f32::NEG_INFINITY);
    lines[end..].fill(f32::NEG_INFINITY);
    (lines, rest)
}

/// Replaces scores with their softmax. Each row sees the keys in the window before its entry in `ends`. All other keys get a
/// weight of zero.
#[inline(always)]
pub(in crate::cpu) fn causal_softmax<S: Simd>(
    s: S,
    scores: &mut ArrayRef2<f32>,
    ends: impl Iterator<Item = usize>,
    attention: &Attention<'_>,
) {
    let width = scores.ncols();
    for (row, end) in flat(scores).chunks_mut(width).zip(ends) {
        let (lines, rest) = cap_and_mask(s, row, end, attention);
        let largest = softmax::largest(s, lines);
        let sum = softmax::exponentiate(s, lines, largest);
        softmax::scale(s, lines, sum.recip());
        rest.fill(0.0);
    }
}

/// Does what [`causal_softmax`] and then [`softmax_backward`] do, where the scores have a `cap`. Its slope needs a score,
/// which the weight that replaces it no longer tells.
#[inline(always)]
pub(super) fn capped_softmax_and_backward<S: Simd>(
    s: S,
    scores: &mut ArrayRef2<f32>,
    gradient: &mut ArrayRef2<f32>,
    ends: impl Iterator<Item = usize>,
    attention: &Attention<'_>,
    cap: f32,
) {
    let width = scores.ncols();
    for ((row, gradient), end) in flat(scores).chunks_mut(width).zip(flat(gradient).chunks_mut(width)).zip(ends) {
        let (lines, rest) = cap_and_mask(s, row, end, attention);
        rest.fill(0.0);
        gradient[end..].fill(0.0);
        let largest = softmax::largest(s, lines);
        let mut sum = s.splat(0.0);
        let mut weighted_sum = s.splat(0.0);
        for (line, gradient) in lines.chunks(LANES).zip(gradient.chunks(LANES)) {
            let power = softmax::power(s, line, largest);
            sum = sum + power;
            weighted_sum = power.mul_add(s.read(gradient), weighted_sum);
        }
        let inverse_sum = sum.sum().recip();
        let mean = weighted_sum.sum() * inverse_sum;
        for (line, gradient) in lines.chunks_mut(LANES).zip(gradient.chunks_mut(LANES)) {
            let weights = softmax::power(s, line, largest) * inverse_sum;
            ((s.read(gradient) - mean) * weights * softmax::cap_slopes(s, line, cap) * attention.scale).write(gradient);
            weights.write(line);
        }
    }
}

/// Turns the gradient of the weights into that of the unscaled scores. Both matrices have padded rows, of which the
/// first `visible` values count.
#[inline(always)]
pub(super) fn softmax_backward<S: Simd>(
    s: S,
    weights: &ArrayRef2<f32>,
    gradient: &mut ArrayRef2<f32>,
    visible: usize,
    scale: f32,
) {
    let width = gradient.ncols();
    let weights = weights.as_slice().expect("it has no gaps");
    for (weights, gradient) in weights.chunks(width).zip(flat(gradient).chunks_mut(width)) {
        gradient[visible..].fill(0.0);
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
