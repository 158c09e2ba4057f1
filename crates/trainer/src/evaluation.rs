//! The loss and the accuracy on held-out data.

use std::ops::ControlFlow;

use tightfit_planner::{Extent, Workload};
use tightfit_transformer::internal::{Batch, Capacity};

use crate::accuracy::Answers;
use crate::engine::Engine;
use crate::preference::{Loss, Passes, Score};
use crate::{AccuracyTest, Dataset, Error, PreferenceSettings, Preferences};

/// The result of an evaluation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over target tokens, in nats. For ranked rows, it is their objective's loss.
    pub loss: f64,
    /// The number of tokens in all rows.
    pub tokens: usize,
    /// The number of tokens that the loss is over.
    pub target_tokens: usize,
    /// How the model ranks the answers, if the rows rank them.
    pub preferences: Option<Preferences>,
}

/// A plan for a bare data set is a plan to evaluate it.
impl Workload for Dataset {
    fn most_tokens(&self, rows: usize) -> usize {
        rows.saturating_mul((0..self.rows()).map(|row| self.inputs(row)).max().unwrap_or(0))
    }

    fn evaluation(&self) -> Option<Extent> {
        Some(self.extent())
    }
}

/// Evaluates every row of `data` in batches of `capacity`, and then frees their memory. `progress` is told how many
/// rows are done.
pub(crate) fn mean_loss(
    engine: &mut dyn Engine,
    capacity: Capacity,
    data: &Dataset,
    progress: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Evaluation, Error> {
    engine.allocate(capacity)?;
    let cross_entropy = summed_cross_entropy(engine, capacity, data, progress);
    engine.release();
    let cross_entropy = cross_entropy?;
    let target_tokens = data.target_tokens();
    if target_tokens == 0 {
        return Err(Error::NoTargets);
    }
    Ok(Evaluation {
        loss: cross_entropy / target_tokens as f64,
        tokens: data.tokens(),
        target_tokens,
        preferences: None,
    })
}

fn summed_cross_entropy(
    engine: &mut dyn Engine,
    capacity: Capacity,
    data: &Dataset,
    progress: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<f64, Error> {
    // The first row puts the prefix that all rows share into the cache, and the others continue from there.
    let prefix = capacity.context();
    let mut batch = Batch::with_capacity(capacity.tokens());
    batch.cache_first(prefix);
    let mut total = 0.0;
    for row in 0..data.rows() {
        let cached = if row == 0 { 0 } else { prefix };
        data.add_to(&mut batch, row, cached)?;
        let next = row + 1;
        let next_fits = next < data.rows() && batch.tokens() + data.inputs(next) - prefix <= capacity.tokens();
        if !next_fits {
            total += engine.cross_entropy(std::slice::from_ref(&batch), &mut |_, _| {})?;
            batch.clear();
            progress(next)?;
        }
    }
    Ok(total)
}

/// The bytes that evaluating `data` takes beside the model's. A ranked row has its number, two scores and two rewards.
pub(crate) fn working_bytes(data: &Dataset) -> usize {
    if data.is_ranked() { data.rows() * size_of::<(usize, [Score; 2], [f64; 2])>() } else { 0 }
}

/// Like [`mean_loss`], for ranked rows, of which it returns the scores.
pub(crate) fn scores(
    engine: &mut dyn Engine,
    capacity: Capacity,
    data: &Dataset,
    settings: PreferenceSettings,
    progress: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Vec<Score>, Error> {
    engine.allocate(capacity)?;
    let rows = Vec::from_iter(0..data.rows());
    let mut scores = vec![Score::default(); rows.len()];
    let batches = &mut [Batch::with_capacity(capacity.tokens())];
    let mut passes = Passes {
        engine,
        capacity,
        batches,
        parts_per_batch: usize::MAX,
        data,
        objective: settings.objective,
        dropout: None,
    };
    let mut rows_done = 0;
    let mut reported = Ok(());
    let scored = passes.score(&rows, &mut scores, &mut |done, total| {
        let now_done = rows.len() * done / total;
        if std::mem::replace(&mut rows_done, now_done) < now_done {
            reported = progress(now_done);
        }
        if reported.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    engine.release();
    scored.and(reported).map(|()| scores)
}

/// The evaluation of ranked rows that have these `scores`, and these of any `reference`.
pub(crate) fn of_scores(
    data: &Dataset,
    settings: PreferenceSettings,
    scores: &[Score],
    reference: &[Score],
) -> Evaluation {
    let rows = Vec::from_iter(0..data.rows());
    let (loss, preferences) = Loss::new(settings, data, reference, &rows, scores).of(scores);
    Evaluation { loss, tokens: data.tokens(), target_tokens: data.target_tokens(), preferences: Some(preferences) }
}

/// Answers the test's questions greedily, and then frees the memory of generation. `progress` is told how many rows are done.
pub(crate) fn answers<'t>(
    engine: &mut dyn Engine,
    capacity: Capacity,
    test: &'t AccuracyTest<'t>,
    progress: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Answers<'t>, Error> {
    let answers = Answers::ask(test, |requests| engine.generate(capacity, requests), progress);
    engine.release();
    answers
}
