//! The loss on held-out data.

use tightfit_lora::Adapter;
use tightfit_model::{Architecture, Weights};
use tightfit_planner::Shape;
use tightfit_transformer::{Adapters, Batch, Capacity, Decoder};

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

/// Evaluates every row of `data`. `progress` is told how many rows are done.
pub fn evaluate(
    architecture: &Architecture,
    weights: &Weights,
    adapters: &Adapters,
    data: &Dataset,
    progress: &mut dyn FnMut(usize),
) -> Result<Evaluation, Error> {
    let (longest, total) = data.input_extent();
    let shape = Shape::for_evaluation(longest, total, usize::MAX);
    let ranks = adapters.layers().iter().map(|layer| layer.values().map(Adapter::rank).sum()).max().unwrap_or(0);
    let capacity = Capacity::new(shape.tokens, shape.longest_row, rayon::current_num_threads()).with_adapters(ranks);
    Passes::new(architecture, capacity)?.evaluate(weights, adapters, data, progress)
}

/// A decoder and a batch of the same capacity.
#[derive(Debug)]
pub(crate) struct Passes<'a> {
    pub decoder: Decoder<'a>,
    pub batch: Batch,
    tokens: usize,
}

impl<'a> Passes<'a> {
    pub fn new(architecture: &'a Architecture, capacity: Capacity) -> Result<Self, Error> {
        let tokens = capacity.tokens();
        Ok(Self { decoder: Decoder::new(architecture, capacity)?, batch: Batch::with_capacity(tokens), tokens })
    }

    pub fn evaluate(
        &mut self,
        mut weights: &Weights,
        adapters: &Adapters,
        data: &Dataset,
        progress: &mut dyn FnMut(usize),
    ) -> Result<Evaluation, Error> {
        let mut total = 0.0;
        for row in 0..data.rows() {
            data.add_to(&mut self.batch, row);
            if row + 1 == data.rows() || self.batch.tokens() + data.inputs(row + 1) > self.tokens {
                total += self.decoder.loss(&mut weights, adapters, &self.batch)?;
                self.batch.clear();
                progress(row + 1);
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
