//! The passes of preference tuning, and the reference's scores.

use std::ops::ControlFlow;

use tightfit_quant_core::Random;
use tightfit_transformer::internal::Capacity;

use super::{Accumulated, Trainer, never_stopping};
use crate::preference::{Loss, Passes, Score};
use crate::{Curriculum, Dataset, Error, Evaluation, PreferenceSettings, Reference, SavedRun, StopSignal, evaluation};

/// The scores that a run on ranked rows keeps. Any other run has none.
#[derive(Debug, Default)]
pub(super) struct Scores {
    /// The model's, for the rows of one update.
    update: Vec<Score>,
    /// The reference's, for every training row. Those that the run does not reach stay missing.
    pub reference: Vec<Score>,
    /// The number of updates, from the first, whose rows are known to have those.
    updates_with_reference: usize,
    /// The reference's, for the evaluation rows, once they have been computed.
    evaluation_reference: Option<Vec<Score>>,
}

impl Scores {
    pub fn new(curriculum: &Curriculum<'_>) -> Self {
        let Some(preference) = curriculum.settings.preference else { return Self::default() };
        let rows = curriculum.data.rows();
        let reference = if preference.objective.has_reference() { vec![Score::MISSING; rows] } else { Vec::new() };
        Self { update: Vec::with_capacity(curriculum.batch_size.min(rows)), reference, ..Self::default() }
    }
}

/// The rows of one update, with all that is needed to run this process's part of them.
struct Update<'a> {
    passes: Passes<'a>,
    curriculum: &'a Curriculum<'a>,
    rows: &'a [usize],
    scores: &'a mut [Score],
    reference: &'a mut [Score],
}

impl Update<'_> {
    /// Scores every row, on all processes together.
    fn score(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<(), Error> {
        let own = self.curriculum.own_range(self.rows.len());
        self.passes.score(&self.rows[own.clone()], &mut self.scores[own], &mut |done, total| {
            progress(done, total);
            ControlFlow::Continue(())
        })?;
        share_scores(self.curriculum, self.scores)
    }
}

/// Gives every process the scores that the others have computed for an update.
fn share_scores(curriculum: &Curriculum<'_>, scores: &mut [Score]) -> Result<(), Error> {
    let Some(peers) = curriculum.peers else { return Ok(()) };
    let own = curriculum.own_range(scores.len());
    scores[..own.start].fill(Score::default());
    scores[own.end..].fill(Score::default());
    peers.sum(&mut [bytemuck::cast_slice_mut(scores)]).map_err(Error::Peers)
}

/// `capacity` for passes of the reference.
fn for_reference(capacity: Capacity, preference: PreferenceSettings) -> Capacity {
    if preference.reference == Reference::Base { capacity.bypassing_adapters() } else { capacity }
}

impl Trainer<'_> {
    /// Update `step`, counted from 0, with scores of zero.
    fn update(&mut self, preference: PreferenceSettings, step: usize, dropout: Option<Random>) -> Update<'_> {
        let capacity = self.recipe.training;
        let runs_sides_apart = preference.objective.has_pairs() && !capacity.has_branches();
        let parts_per_batch = if runs_sides_apart { 1 } else { self.micro_batch() };
        let rows = self.order.rows(step);
        let Scores { update: scores, reference, .. } = &mut self.scores;
        scores.clear();
        scores.resize(rows.len(), Score::default());
        let (engine, batches, data) = (&mut *self.engine, &mut self.batches, self.curriculum.data);
        let passes =
            Passes { engine, capacity, batches, parts_per_batch, data, objective: preference.objective, dropout };
        Update { passes, curriculum: &self.curriculum, rows, scores, reference }
    }

    /// Runs this process's rows of the next update. The loss is that of the whole update. Returns `None` if it is told to stop.
    pub(super) fn accumulate_ranked(
        &mut self,
        preference: PreferenceSettings,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Option<Accumulated>, Error> {
        let Update { mut passes, curriculum, rows, scores, reference } =
            self.update(preference, self.steps_done, Some(self.dropout()));
        let data = curriculum.data;
        let own = curriculum.own_range(rows.len());
        let is_stopped = || curriculum.stop.is_some_and(StopSignal::is_stopped);
        let mut after_layer = |done, total| {
            progress(done, total);
            if is_stopped() && done < total { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };

        // A process that stops still takes part in both exchanges, so that the others do not wait for it.
        let mut goes_on =
            !is_stopped() && passes.score_ahead(&rows[own.clone()], &mut scores[own.clone()], &mut after_layer)?;
        share_scores(curriculum, scores)?;
        let loss = Loss::new(preference, data, reference, rows, scores);
        goes_on = goes_on && passes.accumulate(&rows[own.clone()], &mut scores[own], loss, &mut after_layer)?;
        share_scores(curriculum, scores)?;

        let (loss, preferences) = loss.of(scores);
        let tokens = rows.iter().map(|&row| data.counts(row).0).sum();
        Ok(goes_on.then_some(Accumulated { loss, tokens, preferences: Some(preferences) }))
    }

    /// The loss on the rows of update `step`, counted from 0.
    pub(super) fn ranked_loss(
        &mut self,
        preference: PreferenceSettings,
        step: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<f64, Error> {
        let mut update = self.update(preference, step, None);
        update.score(progress)?;
        let (loss, _) = Loss::new(preference, update.curriculum.data, update.reference, update.rows, update.scores)
            .of(update.scores);
        Ok(loss)
    }

    /// How many updates have the reference's scores for their rows, and how many need them. Later epochs have the same rows.
    pub(crate) fn reference_progress(&mut self) -> (usize, usize) {
        let Scores { reference, updates_with_reference: done, .. } = &mut self.scores;
        let total =
            if reference.is_empty() { 0 } else { self.curriculum.steps().min(self.curriculum.steps_per_epoch()) };
        while *done < total && !self.order.rows(*done).iter().any(|&row| reference[row].is_missing()) {
            *done += 1;
        }
        (*done, total)
    }

    /// Has the reference score the rows of one more update, if any lack that. All processes call it together, before the weights
    /// change.
    ///
    /// The rows go in the batches of that update, so the first step finds the very same scores, and its rewards are exactly zero.
    pub(crate) fn extend_reference(&mut self) -> Result<(), Error> {
        let (done, total) = self.reference_progress();
        let Some(preference) = self.curriculum.settings.preference.filter(|_| done < total) else { return Ok(()) };
        self.allocate_for(for_reference(self.recipe.training, preference))?;
        let mut update = self.update(preference, done, None);
        update.score(&mut |_, _| {})?;
        for (&row, &score) in update.rows.iter().zip(&*update.scores) {
            update.reference[row] = score;
        }
        self.scores.updates_with_reference += 1;
        Ok(())
    }

    /// Computes whatever the training rows still lack of the reference.
    pub(super) fn complete_reference(&mut self) -> Result<(), Error> {
        let (done, total) = self.reference_progress();
        (done..total).try_for_each(|_| self.extend_reference())
    }

    /// Takes the reference's scores from a checkpoint. If that has other weights than the reference's, this is the last chance to
    /// score any rows that the run has not needed so far. All processes call it together.
    pub(crate) fn restore_reference(&mut self, saved: &SavedRun) -> Result<(), Error> {
        let (done, total) = self.reference_progress();
        if done < total {
            saved.read_reference(&mut self.scores.reference)?;
        }
        if saved.steps_done() > 0 { self.complete_reference() } else { Ok(()) }
    }

    /// Has the reference score any evaluation rows, unless it has. It must be called before the weights change.
    pub(crate) fn prepare_evaluation(&mut self, progress: &mut dyn FnMut(usize)) -> Result<(), Error> {
        let Some(preference) =
            self.curriculum.settings.preference.filter(|preference| preference.objective.has_reference())
        else {
            return Ok(());
        };
        let Some((data, capacity)) = self.curriculum.evaluation.zip(self.recipe.evaluation) else { return Ok(()) };
        if self.scores.evaluation_reference.is_none() {
            self.release();
            let capacity = for_reference(capacity, preference);
            self.scores.evaluation_reference =
                Some(evaluation::scores(&mut *self.engine, capacity, data, preference, &mut never_stopping(progress))?);
        }
        Ok(())
    }

    pub(super) fn evaluate_ranked(
        &mut self,
        preference: PreferenceSettings,
        data: &Dataset,
        capacity: Capacity,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Evaluation, Error> {
        let is_the_reference = self.scores.evaluation_reference.is_none() && preference.reference == Reference::Start;
        self.prepare_evaluation(progress)?;
        let reference = self.scores.evaluation_reference.as_deref();
        if let Some(scores) = reference.filter(|_| is_the_reference) {
            return Ok(evaluation::of_scores(data, preference, scores, scores));
        }
        let scores = evaluation::scores(&mut *self.engine, capacity, data, preference, &mut never_stopping(progress))?;
        Ok(evaluation::of_scores(data, preference, &scores, reference.unwrap_or_default()))
    }
}
