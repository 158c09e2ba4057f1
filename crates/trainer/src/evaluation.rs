//! The loss on held-out data.

use tightfit_model::{Architecture, WeightSource};
use tightfit_planner::{Extent, Shape, Workload};
use tightfit_transformer::{AdapterRoom, Adapters, Batch, Capacity, Decoder};

use crate::{Dataset, Error};

/// The result of an evaluation.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy over target tokens, in nats.
    pub loss: f64,
    /// All tokens of the rows.
    pub tokens: usize,
    /// Those that the loss is over.
    pub target_tokens: usize,
}

/// Data that is only evaluated.
impl Workload for Dataset {
    fn most_tokens(&self, rows: usize) -> usize {
        rows.saturating_mul(self.extent().longest_row)
    }

    fn evaluation(&self) -> Option<Extent> {
        Some(self.extent())
    }
}

/// Evaluates every row of `data`, in the passes that a plan with this `seq_len` counts. `progress` is told how
/// many rows are done.
pub fn evaluate(
    architecture: &Architecture,
    weights: &mut dyn WeightSource,
    adapters: &Adapters,
    data: &Dataset,
    seq_len: usize,
    progress: &mut dyn FnMut(usize),
) -> Result<Evaluation, Error> {
    let extent = data.extent();
    let shape = Shape::for_evaluation(architecture.as_ref(), extent, seq_len.max(extent.longest_row));
    let capacity = shape.capacity(rayon::current_num_threads()).with_adapters(AdapterRoom::of(adapters));
    Passes::new(architecture, capacity)?.evaluate(weights, adapters, data, &mut |rows| {
        progress(rows);
        Ok(())
    })
}

/// A decoder and a batch of the same capacity.
#[derive(Debug)]
pub(crate) struct Passes<'a> {
    pub decoder: Decoder<'a>,
    pub batch: Batch,
    capacity: Capacity,
}

impl<'a> Passes<'a> {
    pub fn new(architecture: &'a Architecture, capacity: Capacity) -> Result<Self, Error> {
        Ok(Self {
            decoder: Decoder::new(architecture, capacity)?,
            batch: Batch::with_capacity(capacity.tokens()),
            capacity,
        })
    }

    pub fn evaluate(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        data: &Dataset,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Evaluation, Error> {
        let (mut total, prefix) = (0.0, self.capacity.context());
        self.batch.remember(prefix);
        for row in 0..data.rows() {
            data.add_to(&mut self.batch, row, if row == 0 { 0 } else { prefix })?;
            if row + 1 == data.rows() || self.batch.tokens() + data.inputs(row + 1) - prefix > self.capacity.tokens() {
                total += self.decoder.loss(weights, adapters, &self.batch)?;
                self.batch.clear();
                progress(row + 1)?;
            }
        }
        match data.target_tokens() {
            0 => Err(Error::NoTargets),
            target_tokens => {
                Ok(Evaluation { loss: total / target_tokens as f64, tokens: data.tokens(), target_tokens })
            }
        }
    }
}
