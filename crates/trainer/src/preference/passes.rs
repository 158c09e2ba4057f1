//! Running ranked rows through the model, in as many batches as the memory needs.

use std::ops::ControlFlow;

use tightfit_planner::Objective;
use tightfit_quant_core::Random;
use tightfit_transformer::internal::{Batch, Capacity, OnProgress};

use super::scoring::{Scoring, Side};
use super::{Loss, Score};
use crate::data::Part;
use crate::engine::Engine;
use crate::{Dataset, Error};

const BOTH_SIDES: &[Side] = &[Side::Own, Side::Other];

/// An engine that has the memory of `capacity`, and the data that goes through it.
///
/// Each method takes some of the data's `rows` with a place in `scores` for each, and returns false if `progress` ended the work.
pub(crate) struct Passes<'a> {
    pub engine: &'a mut dyn Engine,
    pub capacity: Capacity,
    /// The memory of one sweep's batches.
    pub batches: &'a mut [Batch],
    /// The most whole pairs, or single answers, in a batch.
    pub parts_per_batch: usize,
    pub data: &'a Dataset,
    pub objective: Objective,
    /// What decides the adapters' dropout masks, if they are applied.
    pub dropout: Option<Random>,
}

impl Passes<'_> {
    /// Scores both answers of each row, in the batches that training would make of them.
    pub fn score(
        &mut self,
        rows: &[usize],
        scores: &mut [Score],
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        if self.data.has_pairs() {
            return self.run(rows, scores, BOTH_SIDES, None, progress);
        }
        Ok(self.run(rows, scores, &[Side::Other], None, &mut |done, total| progress(done, 2 * total))?
            && self.run(rows, scores, &[Side::Own], None, &mut |done, total| progress(total + done, 2 * total))?)
    }

    /// Scores what [`accumulate`](Self::accumulate) must know beforehand. An answer's weight depends on the other answer, so that
    /// is scored first unless both are in one batch.
    pub fn score_ahead(
        &mut self,
        rows: &[usize],
        scores: &mut [Score],
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        Ok(self.capacity.has_branches() || self.run(rows, scores, &[Side::Other], None, progress)?)
    }

    /// Scores the rest, and adds the gradient of these rows' part of `loss`.
    pub fn accumulate(
        &mut self,
        rows: &[usize],
        scores: &mut [Score],
        loss: Loss<'_>,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        let sides = if self.data.has_pairs() { BOTH_SIDES } else { &[Side::Own] };
        self.run(rows, scores, sides, Some(loss), progress)
    }

    fn run(
        &mut self,
        rows: &[usize],
        scores: &mut [Score],
        sides: &[Side],
        loss: Option<Loss<'_>>,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error> {
        let data = self.data;
        let has_whole_pairs = self.capacity.has_branches();
        let parts_of_a_row = if has_whole_pairs { 1 } else { sides.len() };
        let part = |number: usize| {
            let row = rows[number / parts_of_a_row];
            match sides[number % parts_of_a_row] {
                _ if has_whole_pairs => Part::Pair(row),
                Side::Own => Part::Own(row),
                Side::Other if data.has_pairs() => Part::Rejected(row),
                Side::Other => Part::Mismatched(row),
            }
        };
        let scores_prompts = self.objective == Objective::Orpo;
        let mut scoring = Scoring { data, rows, scores, sides, scores_prompts, loss, latest: 0..0 };

        let all_parts = rows.len() * parts_of_a_row;
        let mut parts_done = 0;
        while parts_done < all_parts {
            let (batches, parts) = self.fill_sweep((parts_done..all_parts).map(part), scores_prompts)?;
            let mut after_layer = |done: usize, total: usize| -> ControlFlow<()> {
                let runs_of_a_batch = total / batches;
                progress(parts_done * runs_of_a_batch + done * parts / batches, all_parts * runs_of_a_batch)
            };
            let batches = &self.batches[..batches];
            let is_done = match loss {
                Some(_) => self.engine.accumulate(batches, &mut scoring, &mut after_layer)?,
                None => self.engine.observe(batches, &mut scoring, &mut after_layer)?,
            };
            if !is_done {
                return Ok(false);
            }
            parts_done += parts;
        }
        Ok(true)
    }

    /// Fills batches with as many of `parts` as one sweep holds. Returns the number of batches, and of parts.
    fn fill_sweep(&mut self, parts: impl Iterator<Item = Part>, scores_prompts: bool) -> Result<(usize, usize), Error> {
        let Self { data, capacity, .. } = *self;
        let mut parts = parts.peekable();
        let mut room_in_sweep = capacity.sweep_tokens();
        let mut parts_taken = 0;
        for (number, batch) in self.batches.iter_mut().enumerate() {
            batch.clear();
            for _ in 0..self.parts_per_batch {
                let room = room_in_sweep.min(capacity.tokens()).saturating_sub(batch.tokens());
                // A part that is too large even alone is the decoder's to refuse.
                let fits = |&part: &Part| parts_taken == 0 || data.part_inputs(part, capacity.context()) <= room;
                let Some(part) = parts.next_if(fits) else { break };
                data.add_part(batch, part, capacity.context(), scores_prompts)?;
                if let Some(dropout) = self.dropout {
                    batch.apply_dropout(dropout.fork(part.row() as u64));
                }
                parts_taken += 1;
            }
            if batch.tokens() == 0 {
                return Ok((number, parts_taken));
            }
            room_in_sweep = room_in_sweep.saturating_sub(batch.tokens());
        }
        Ok((self.batches.len(), parts_taken))
    }
}
