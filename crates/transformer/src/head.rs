//! The loss over the vocabulary, a chunk of it at a time and for target positions only.
//!
//! The gradient of a row is the probability-weighted mean of the head's rows, less the target's row. That mean is
//! accumulated against a running maximum, so one pass gives both loss and gradient, and no whole row of logits exists.

use std::ops::Range;

use tightfit_model::{Slot, TABLE_ROWS, WeightSource};
use tightfit_quant_core::ndarray::{Array2, ArrayRef2, ArrayViewMut2, Axis};
use tightfit_quant_core::simd::Simd;
use tightfit_quant_core::{Matrix, Output, Product, Scratch, dispatch, matmul, parallel};

use crate::Error;
use crate::buffers::{Buffer, Work};
use crate::ops::{flat, rows_mut, softmax};

/// For each target: the largest logit so far, the sum of exponentials below it, and the target's logit.
pub(crate) const STATS: usize = 3;
const ROWS_PER_TASK: usize = 8;

pub(crate) struct Head<'a> {
    pub weights: &'a mut dyn WeightSource,
    pub slot: Slot,
    pub vocabulary: usize,
    pub labels: &'a [u32],
}

/// What the backward pass wants from the head.
pub(crate) struct Wanted<'a> {
    /// The factor on every target's loss.
    pub loss_scale: f32,
    pub d_weight: Option<&'a mut Array2<f32>>,
}

impl Head<'_> {
    /// The summed loss of `work.normed`, a row for each label, which is used up. If wanted, its gradient goes to
    /// `work.d_stream`.
    pub fn loss(
        &mut self,
        work: &mut Work<Buffer<'_>>,
        wanted: Option<Wanted<'_>>,
        scratch: &mut Scratch,
    ) -> Result<f64, Error> {
        if self.labels.is_empty() {
            return Ok(0.0);
        }
        let (hidden, width, stats) = (work.normed.view(), work.normed.ncols(), flat(&mut work.stats).as_chunks_mut().0);
        stats.fill([f32::NEG_INFINITY, 0.0, 0.0]);
        let mut mean = wanted.is_some().then(|| work.d_stream.view_mut());
        mean.iter_mut().for_each(|mean| mean.fill(0.0));

        for chunk in chunks(self.vocabulary) {
            let rows = self.weights.rows(self.slot, chunk.clone())?;
            let mut logits = chunk_logits(&hidden, rows, &mut work.logits, scratch)?;
            for (row, column) in targets_in(self.labels, chunk) {
                stats[row][2] = logits[[row, column]];
            }
            let means = mean.iter_mut().flat_map(|mean| flat(mean).chunks_mut(ROWS_PER_TASK * width));
            let tasks = flat(&mut logits).chunks_mut(ROWS_PER_TASK * rows.dim().0).zip(stats.chunks_mut(ROWS_PER_TASK));
            parallel::for_each(
                tasks.zip(means.map(Some).chain(std::iter::repeat_with(|| None))),
                |((logits, stats), means)| {
                    dispatch!(absorb_chunk(logits, stats, means));
                },
            );
            if let Some(mean) = &mut mean {
                matmul(&[Product::new(logits.view(), rows)], Output::Add(mean.view_mut()), scratch)?;
            }
        }
        let loss = stats.iter().map(|&[largest, sum, target]| f64::from(largest - target) + f64::from(sum).ln()).sum();

        let Some(Wanted { loss_scale, d_weight }) = wanted else { return Ok(loss) };
        if let Some(d_weight) = d_weight {
            self.add_weight_gradient(&hidden, stats, &mut work.logits, loss_scale, d_weight, scratch)?;
        }
        let target_row = &mut flat(&mut work.normed)[..width];
        for ((mean, [_, sum, _]), &label) in rows_mut(&mut work.d_stream).zip(stats).zip(self.labels) {
            self.weights.rows(self.slot, label as usize..label as usize + 1)?.read_row(0, target_row)?;
            mean.iter_mut().zip(&*target_row).for_each(|(mean, target)| *mean = (*mean / *sum - target) * loss_scale);
        }
        Ok(loss)
    }

    /// Needs the final statistics, and so the logits a second time.
    fn add_weight_gradient(
        &mut self,
        hidden: &ArrayRef2<f32>,
        stats: &[[f32; STATS]],
        memory: &mut ArrayRef2<f32>,
        loss_scale: f32,
        d_weight: &mut Array2<f32>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        tightfit_quant_core::Error::check_shape(
            "the head's gradient",
            d_weight.shape(),
            &[self.vocabulary, hidden.ncols()],
        )?;
        for (chunk, d_rows) in chunks(self.vocabulary).zip(d_weight.axis_chunks_iter_mut(Axis(0), TABLE_ROWS)) {
            let rows = self.weights.rows(self.slot, chunk.clone())?;
            let mut d_logits = chunk_logits(hidden, rows, memory, scratch)?;
            parallel::for_each(
                flat(&mut d_logits).chunks_mut(rows.dim().0).zip(stats),
                |(logits, &[largest, sum, _])| {
                    use softmax::exponentiate;
                    dispatch!(exponentiate(logits, largest + sum.ln()));
                },
            );
            targets_in(self.labels, chunk).for_each(|place| d_logits[place] -= 1.0);
            matmul(&[Product::new(d_logits.t(), hidden.view()).scaled(loss_scale)], Output::Add(d_rows), scratch)?;
        }
        Ok(())
    }
}

/// The vocabulary, in the pieces that the head is read in.
pub(crate) fn chunks(vocabulary: usize) -> impl Iterator<Item = Range<usize>> {
    (0..vocabulary).step_by(TABLE_ROWS).map(move |first| first..vocabulary.min(first + TABLE_ROWS))
}

/// The place in a chunk's logits of each target that falls in it.
fn targets_in(labels: &[u32], chunk: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let (labels, start) = (labels.iter().map(|&label| label as usize).enumerate(), chunk.start);
    labels.filter(move |(_, label)| chunk.contains(label)).map(move |(row, label)| (row, label - start))
}

fn chunk_logits<'a>(
    hidden: &ArrayRef2<f32>,
    rows: Matrix<'_>,
    memory: &'a mut ArrayRef2<f32>,
    scratch: &mut Scratch,
) -> Result<ArrayViewMut2<'a, f32>, Error> {
    let mut logits =
        ArrayViewMut2::from_shape((hidden.nrows(), rows.dim().0), flat(memory)).expect("sized for a chunk");
    matmul(&[Product::new(hidden.view(), rows.t())], Output::Set(logits.view_mut()), scratch)?;
    Ok(logits)
}

/// Turns logits into exponentials below each row's new maximum, and brings its running sums to that maximum.
#[inline(always)]
fn absorb_chunk<S: Simd>(s: S, logits: &mut [f32], stats: &mut [[f32; STATS]], means: Option<&mut [f32]>) {
    let rows = stats.len();
    let mut means = means.map(|means| means.chunks_mut(means.len() / rows));
    for (logits, [largest, sum, _]) in logits.chunks_mut(logits.len() / rows).zip(stats) {
        let raised = softmax::largest(s, logits).max(*largest);
        let shrink = (*largest - raised).exp();
        (*largest, *sum) = (raised, *sum * shrink + softmax::exponentiate(s, logits, raised));
        if let Some(mean) = means.as_mut().and_then(Iterator::next).filter(|_| shrink != 1.0) {
            softmax::scale(s, mean, shrink);
        }
    }
}
