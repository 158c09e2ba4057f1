//! The logits, the softmax and their gradients, for one chunk of the vocabulary.

use std::ops::Range;

use tightfit_quant_core::internal::simd::Simd;
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2};
use tightfit_quant_core::{Matrix, Output, Product};

use super::arena::Workspace;
use super::rows::flat;
use super::softmax::{self, exponentiate};
use crate::Error;
use crate::ops::STATISTICS;

const PHASE: &str = "Head and softmax";

/// Writes `hidden · head_rowsᵀ` to `out`, which is `[tokens, chunk]`.
pub(super) fn logits(
    hidden: ArrayView2<'_, f32>,
    head_rows: Matrix<'_>,
    out: ArrayViewMut2<'_, f32>,
    workspace: &mut Workspace<'_>,
) -> Result<(), Error> {
    Ok(workspace.multiply(Product::new(hidden, head_rows.t()), Output::Set(out))?)
}

/// The matrices of [`Targets`](crate::Targets), with logits as wide as one chunk.
pub(super) struct TargetMatrices<'a> {
    pub labels: &'a [u32],
    pub hidden: ArrayViewMut2<'a, f32>,
    pub logits: ArrayViewMut2<'a, f32>,
    pub statistics: ArrayViewMut2<'a, f32>,
}

impl TargetMatrices<'_> {
    /// Brings the statistics and any weighted sum up to date with the chunk whose rows are `head_rows`.
    pub fn softmax_chunk(
        mut self,
        head_rows: Matrix<'_>,
        chunk: Range<usize>,
        mut weighted_sum: Option<ArrayViewMut2<'_, f32>>,
        mut workspace: Workspace<'_>,
    ) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        logits(self.hidden.view(), head_rows, self.logits.view_mut(), &mut workspace)?; // [targets, chunk]
        let (statistics, _) = flat(&mut self.statistics).as_chunks_mut::<STATISTICS>();
        for (target, column) in labels_in(self.labels, chunk.clone()) {
            let [_, _, label_logit] = &mut statistics[target];
            *label_logit = self.logits[[target, column]];
        }

        let targets_per_task = parallel::rows_per_task(self.logits.dim());
        let logit_tasks = flat(&mut self.logits).chunks_mut(targets_per_task * chunk.len());
        let tasks = logit_tasks.zip(statistics.chunks_mut(targets_per_task));
        let Some(weighted_sum) = &mut weighted_sum else {
            parallel::for_each(tasks, |(logits, statistics)| dispatch!(absorb_chunk(logits, statistics, None)));
            return Ok(());
        };
        let sum_tasks = flat(weighted_sum).chunks_mut(targets_per_task * self.hidden.ncols());
        parallel::for_each(tasks.zip(sum_tasks), |((logits, statistics), weighted_sums)| {
            dispatch!(absorb_chunk(logits, statistics, Some(weighted_sums)));
        });
        // The logits are exponentials by now: [targets, chunk] · [chunk, hidden]
        Ok(workspace.multiply(Product::new(self.logits.view(), head_rows), Output::Add(weighted_sum.view_mut()))?)
    }

    /// Adds the gradient of `scale` times the cross-entropy to `d_head_rows`, which is `[chunk, hidden]`.
    pub fn weight_backward(
        mut self,
        head_rows: Matrix<'_>,
        chunk: Range<usize>,
        scale: f32,
        d_head_rows: ArrayViewMut2<'_, f32>,
        mut workspace: Workspace<'_>,
    ) -> Result<(), Error> {
        let _phase = recorder::phase(PHASE);
        // A logit's gradient is its probability, less one for the label.
        let mut d_logits = self.logits;
        logits(self.hidden.view(), head_rows, d_logits.view_mut(), &mut workspace)?; // [targets, chunk]
        let (statistics, _) = flat(&mut self.statistics).as_chunks::<STATISTICS>();
        let tasks = flat(&mut d_logits).chunks_mut(chunk.len()).zip(statistics);
        parallel::for_each(tasks, |(logits, &[largest, sum, _])| {
            dispatch!(exponentiate(logits, largest + sum.ln()));
        });
        for (target, column) in labels_in(self.labels, chunk) {
            d_logits[[target, column]] -= 1.0;
        }
        // [chunk, targets] · [targets, hidden]
        let product = Product::new(d_logits.t(), self.hidden.view()).scaled(scale);
        Ok(workspace.multiply(product, Output::Add(d_head_rows))?)
    }
}

/// Turns one target's finished weighted sum of the head's rows into the gradient of its hidden state.
pub(super) fn input_backward(weighted_sum: &mut [f32], sum_of_exponentials: f32, label_row: &[f32], scale: f32) {
    for (value, label_value) in weighted_sum.iter_mut().zip(label_row) {
        *value = (*value / sum_of_exponentials - label_value) * scale;
    }
}

/// Each target whose label is in `chunk`, with the label's column in the chunk's logits.
fn labels_in(labels: &[u32], chunk: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    labels.iter().enumerate().filter_map(move |(target, &label)| {
        let label = label as usize;
        if chunk.contains(&label) { Some((target, label - chunk.start)) } else { None }
    })
}

/// Replaces some targets' logits with `exp(logit − largest)`, where `largest` now counts this chunk too. What was summed
/// against a lower maximum shrinks to match.
#[inline(always)]
fn absorb_chunk<S: Simd>(
    s: S,
    logits: &mut [f32],
    statistics: &mut [[f32; STATISTICS]],
    mut weighted_sums: Option<&mut [f32]>,
) {
    let targets = statistics.len();
    let chunk_len = logits.len() / targets;
    for (target, (logits, [largest, sum, _])) in logits.chunks_mut(chunk_len).zip(statistics).enumerate() {
        let new_largest = softmax::largest(s, logits).max(*largest);
        let shrink = (*largest - new_largest).exp();
        *largest = new_largest;
        *sum = *sum * shrink + exponentiate(s, logits, new_largest);
        if let Some(weighted_sums) = &mut weighted_sums
            && shrink != 1.0
        {
            let width = weighted_sums.len() / targets;
            softmax::scale(s, &mut weighted_sums[target * width..][..width], shrink);
        }
    }
}
