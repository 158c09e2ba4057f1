//! The passes of supervised training.

use std::ops::ControlFlow;

use tightfit_transformer::internal::NextTokenLoss;

use super::{Accumulated, Trainer};
use crate::{Error, StopSignal};

/// Those of an update's micro-batches that go through the model together.
#[derive(Clone, Copy)]
struct Sweep {
    /// The number of the first.
    first: usize,
    len: usize,
    /// The number of micro-batches in the update.
    in_update: usize,
}

impl Sweep {
    /// The sweeps of an update, each of `longest` micro-batches at most.
    fn all(in_update: usize, longest: usize) -> impl Iterator<Item = Self> {
        (0..in_update).step_by(longest).map(move |first| Self { first, len: longest.min(in_update - first), in_update })
    }

    /// Tells `progress` how far the update has got, when `done` of this sweep's `total` runs through a layer are.
    fn report(self, done: usize, total: usize, progress: &mut dyn FnMut(usize, usize)) {
        let runs_of_a_batch = total / self.len;
        progress(self.first * runs_of_a_batch + done, self.in_update * runs_of_a_batch);
    }
}

impl Trainer<'_> {
    /// Runs this process's rows of the next update, a micro-batch at a time. The loss is this process's part, and the
    /// tokens are those of the whole update. Returns `None` if it is told to stop.
    pub(super) fn accumulate_supervised(
        &mut self,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Option<Accumulated>, Error> {
        let micro_batch = self.micro_batch();
        let dropout = self.dropout();
        let data = self.curriculum.data;
        let all_rows = self.order.rows(self.steps_done);
        let mut tokens = 0;
        let mut targets = 0;
        for &row in all_rows {
            let (row_tokens, row_targets) = data.counts(row);
            tokens += row_tokens;
            targets += row_targets;
        }
        let mut objective = NextTokenLoss::new(targets);
        let prefix_tokens = self.recipe.training.context();

        let is_stopped = || self.curriculum.stop.is_some_and(StopSignal::is_stopped);
        let mut micro_batches = self.curriculum.own(all_rows).chunks(micro_batch).enumerate();
        let count = micro_batches.len();
        for sweep in Sweep::all(count, self.batches.len()) {
            if is_stopped() {
                return Ok(None);
            }
            let batches = &mut self.batches[..sweep.len];
            for (batch, (number, rows)) in batches.iter_mut().zip(&mut micro_batches) {
                // The first micro-batch caches the prefix that all rows share, and the last carries the other rows'
                // gradients back through it. In those two, the first row is run whole.
                let runs_prefix = number == 0 || number + 1 == count;
                batch.clear();
                if runs_prefix {
                    batch.cache_first(prefix_tokens);
                }
                for (index, &row) in rows.iter().enumerate() {
                    let cached_tokens = if runs_prefix && index == 0 { 0 } else { prefix_tokens };
                    data.add_to(batch, row, cached_tokens)?;
                    batch.apply_dropout(dropout.fork(row as u64));
                }
            }
            let mut after_layer = |done, total| {
                sweep.report(done, total, progress);
                if is_stopped() && done < total { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            if !self.engine.accumulate(batches, &mut objective, &mut after_layer)? {
                return Ok(None);
            }
        }
        self.engine.finish(&mut objective)?;
        Ok(Some(Accumulated { loss: objective.loss(), tokens, preferences: None }))
    }

    /// The mean loss on the rows of update `step`, counted from 0.
    pub(super) fn supervised_loss(
        &mut self,
        step: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<f64, Error> {
        let micro_batch = self.micro_batch();
        let data = self.curriculum.data;
        let all_rows = self.order.rows(step);
        let targets: usize = all_rows.iter().map(|&row| data.counts(row).1).sum();
        let mut cross_entropy = 0.0;
        let mut micro_batches = self.curriculum.own(all_rows).chunks(micro_batch);
        for sweep in Sweep::all(micro_batches.len(), self.batches.len()) {
            let batches = &mut self.batches[..sweep.len];
            for (batch, rows) in batches.iter_mut().zip(&mut micro_batches) {
                batch.clear();
                for &row in rows {
                    data.add_to(batch, row, 0)?;
                }
            }
            cross_entropy +=
                self.engine.cross_entropy(batches, &mut |done, total| sweep.report(done, total, progress))?;
        }
        let mut loss = [(cross_entropy / targets as f64) as f32];
        if let Some(peers) = self.curriculum.peers {
            peers.sum(&mut [&mut loss]).map_err(Error::Peers)?;
        }
        Ok(loss[0].into())
    }
}
