//! The loss and the accuracy on held-out data.

use tightfit_planner::{Extent, Workload};
use tightfit_transformer::internal::{Batch, Capacity};

use crate::engine::Engine;
use crate::{Accuracy, AccuracyTest, Dataset, Error};

/// The result of an evaluation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over target tokens, in nats.
    pub loss: f64,
    /// The number of tokens in all rows.
    pub tokens: usize,
    /// The number of tokens that the loss is over.
    pub target_tokens: usize,
}

/// A plan for a bare data set is a plan to evaluate it.
impl Workload for Dataset {
    fn most_tokens(&self, rows: usize) -> usize {
        rows.saturating_mul(self.extent().longest_row)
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
    Ok(Evaluation { loss: cross_entropy / target_tokens as f64, tokens: data.tokens(), target_tokens })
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

/// Scores the greedy answers to the test's questions, and then frees the memory of generation. `progress` is told how
/// many rows are done.
pub(crate) fn accuracy(
    engine: &mut dyn Engine,
    capacity: Capacity,
    test: &AccuracyTest<'_>,
    progress: &mut dyn FnMut(usize) -> Result<(), Error>,
) -> Result<Accuracy, Error> {
    let accuracy = test.score(|requests| engine.generate(capacity, requests), progress);
    engine.release();
    accuracy
}
