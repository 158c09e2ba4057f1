//! What training minimises.

use crate::Batch;

/// Turns the log-probabilities of a batch's rows into a loss and its gradient.
///
/// After the forward pass, the decoder calls [`observe`](Self::observe) for each batch in turn, and then asks for each
/// [`row_weight`](Self::row_weight) of that batch. The backward pass runs with those weights.
pub trait Objective {
    /// Takes in the result of a batch's forward pass.
    fn observe(&mut self, log_probabilities: LogProbabilities<'_>);

    /// The derivative of the loss with respect to the negative log-probability of a row of the last batch observed.
    fn row_weight(&self, row: usize) -> f32;

    /// How many of that row's first targets have a weight of their own, and what that is.
    fn leading_targets(&self, _row: usize) -> (usize, f32) {
        (0, 0.0)
    }

    /// The cross-entropy so far, if observing a batch does nothing but add to it. A device may then sum it on its own, and
    /// it is added here when the decoder [finishes](crate::Decoder::finish).
    fn summed_cross_entropy(&mut self) -> Option<&mut f64> {
        None
    }
}

/// The log-probabilities that the model gives a batch's labels, in nats.
#[derive(Clone, Copy, Debug)]
pub struct LogProbabilities<'a> {
    pub(crate) batch: &'a Batch,
    pub(crate) of_targets: &'a [f64],
}

impl LogProbabilities<'_> {
    /// Each row's log-probability, which is the sum over its targets.
    pub fn of_rows(&self) -> impl Iterator<Item = f64> {
        self.by_row().map(|targets| targets.iter().sum())
    }

    /// Those of each row's targets.
    pub fn by_row(&self) -> impl Iterator<Item = &[f64]> {
        self.batch.target_ranges().map(|targets| &self.of_targets[targets])
    }

    /// The cross-entropy, summed over all targets of the batch.
    pub fn cross_entropy(&self) -> f64 {
        -self.of_targets.iter().sum::<f64>()
    }
}

/// The mean cross-entropy over the target tokens of an update.
#[derive(Clone, Copy, Debug)]
pub struct NextTokenLoss {
    /// The weight of each target in the mean.
    scale: f64,
    cross_entropy: f64,
}

impl NextTokenLoss {
    /// The loss of an update that has this many targets in all its batches, on all processes.
    pub fn new(targets: usize) -> Self {
        Self { scale: 1.0 / targets as f64, cross_entropy: 0.0 }
    }

    /// The part of the loss that comes from the batches observed so far.
    pub fn loss(&self) -> f64 {
        self.cross_entropy * self.scale
    }
}

impl Objective for NextTokenLoss {
    fn observe(&mut self, log_probabilities: LogProbabilities<'_>) {
        self.cross_entropy += log_probabilities.cross_entropy();
    }

    fn row_weight(&self, _row: usize) -> f32 {
        self.scale as f32
    }

    fn summed_cross_entropy(&mut self) -> Option<&mut f64> {
        Some(&mut self.cross_entropy)
    }
}
