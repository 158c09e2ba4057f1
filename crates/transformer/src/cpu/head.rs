//! The logits, the softmax and their gradients, for one chunk of the vocabulary.

use std::ops::Range;

use tightfit_quant_core::internal::simd::Simd;
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis};
use tightfit_quant_core::{Matrix, Output, Product};

use super::arena::Workspace;
use super::rows::{flat, flat_tasks_mut, rows, rows_mut, tasks, tasks_mut};
use super::softmax::{self, exponentiate_capped, soft_cap};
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
    pub cap: Option<f32>,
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
        self.compute_logits(head_rows, &mut workspace)?;
        let cap = self.cap;
        let (statistics, _) = flat(&mut self.statistics).as_chunks_mut::<STATISTICS>();
        for (target, column) in labels_in(self.labels, chunk.clone()) {
            let [_, _, label_logit] = &mut statistics[target];
            *label_logit = self.logits[[target, column]];
        }

        let targets_per_task = parallel::rows_per_task(self.logits.dim());
        let logit_tasks = flat(&mut self.logits).chunks_mut(targets_per_task * chunk.len());
        let tasks = logit_tasks.zip(statistics.chunks_mut(targets_per_task));
        let Some(weighted_sum) = &mut weighted_sum else {
            parallel::for_each(tasks, |(logits, statistics)| dispatch!(absorb_chunk(logits, statistics, None, cap)));
            return Ok(());
        };
        let sum_tasks = flat(weighted_sum).chunks_mut(targets_per_task * self.hidden.ncols());
        parallel::for_each(tasks.zip(sum_tasks), |((logits, statistics), weighted_sums)| {
            dispatch!(absorb_chunk(logits, statistics, Some(weighted_sums), cap));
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
        // A logit's gradient is its probability, less one for the label, times the slope of any cap.
        self.compute_logits(head_rows, &mut workspace)?;
        let mut d_logits = self.logits;
        let (statistics, _) = flat(&mut self.statistics).as_chunks::<STATISTICS>();
        let tasks = flat(&mut d_logits).chunks_mut(chunk.len()).zip(statistics);
        parallel::for_each(tasks, |(logits, &[largest, sum, _])| {
            dispatch!(exponentiate_capped(logits, largest + sum.ln(), self.cap));
        });
        for (target, column) in labels_in(self.labels, chunk) {
            let [_, _, label_logit] = statistics[target];
            d_logits[[target, column]] -= slope_at(label_logit, self.cap);
        }
        // [chunk, targets] · [targets, hidden]
        let product = Product::new(d_logits.t(), self.hidden.view()).scaled(scale);
        Ok(workspace.multiply(product, Output::Add(d_head_rows))?)
    }

    fn compute_logits(&mut self, head_rows: Matrix<'_>, workspace: &mut Workspace<'_>) -> Result<(), Error> {
        logits(self.hidden.view(), head_rows, self.logits.view_mut(), workspace)?; // [targets, chunk]
        if let Some(cap) = self.cap {
            parallel::for_each(flat_tasks_mut(&mut self.logits), |logits| dispatch!(soft_cap(logits, cap)));
        }
        Ok(())
    }
}

/// The slope of any cap where it has given this logit.
fn slope_at(logit: f32, cap: Option<f32>) -> f32 {
    cap.map_or(1.0, |cap| 1.0 - (logit / cap).powi(2))
}

/// Turns each target's finished weighted sum of the head's rows into the gradient of its hidden state.
pub(super) fn input_backward(
    statistics: &ArrayRef2<f32>,
    label_rows: &ArrayRef2<f32>,
    cap: Option<f32>,
    scale: f32,
    weighted_sums: &mut ArrayRef2<f32>,
) {
    let _phase = recorder::phase(PHASE);
    let statistics = statistics.axis_chunks_iter(Axis(0), parallel::rows_per_task(label_rows.dim()));
    parallel::for_each(
        tasks_mut(weighted_sums).zip(tasks(label_rows)).zip(statistics),
        |((mut sums, labels), statistics)| {
            for ((sum, label_row), statistics) in rows_mut(&mut sums).zip(rows(&labels)).zip(rows(&statistics)) {
                let (sum_of_exponentials, label_slope) = (statistics[1], slope_at(statistics[2], cap));
                for (value, label_value) in sum.iter_mut().zip(label_row) {
                    *value = (*value / sum_of_exponentials - label_slope * label_value) * scale;
                }
            }
        },
    );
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
    cap: Option<f32>,
) {
    let targets = statistics.len();
    let chunk_len = logits.len() / targets;
    for (target, (logits, [largest, sum, _])) in logits.chunks_mut(chunk_len).zip(statistics).enumerate() {
        let new_largest = softmax::largest(s, logits).max(*largest);
        let shrink = (*largest - new_largest).exp();
        *largest = new_largest;
        *sum = *sum * shrink + exponentiate_capped(s, logits, new_largest, cap);
        if let Some(weighted_sums) = &mut weighted_sums
            && shrink != 1.0
        {
            let width = weighted_sums.len() / targets;
            softmax::scale(s, &mut weighted_sums[target * width..][..width], shrink);
        }
    }
}
