//! Collecting rows' log-probabilities as their batches come out of the model.

use bytemuck::{Pod, Zeroable};
use tightfit_transformer::internal::{LogProbabilities, Objective};

use super::Loss;
use crate::Dataset;

/// The log-probabilities of one row's parts, in nats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Score {
    /// Of its own answer, which in a pair is the chosen one.
    pub own: f32,
    /// Of the rejected answer or, in KTO, of another row's answer after this row's prompt.
    pub other: f32,
    /// Of its prompt, which only ORPO scores.
    pub prompt: f32,
}

impl Score {
    /// What a table has for a row that has not been scored.
    pub const MISSING: Self = Self { own: f32::NAN, other: f32::NAN, prompt: f32::NAN };

    pub fn new(own: f64, other: f64, prompt: f64) -> Self {
        Self { own: own as f32, other: other as f32, prompt: prompt as f32 }
    }

    pub fn is_missing(self) -> bool {
        self.prompt.is_nan()
    }
}

/// Which of a row's two answers a row of a batch is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Own,
    Other,
}

/// Takes in batches that have, for each of `rows` in turn, one row for each of `sides`.
pub(super) struct Scoring<'a> {
    pub data: &'a Dataset,
    pub rows: &'a [usize],
    /// A place for each of `rows`.
    pub scores: &'a mut [Score],
    pub sides: &'a [Side],
    pub scores_prompts: bool,
    /// What the backward pass is of, if there is one.
    pub loss: Option<Loss<'a>>,
    /// The numbers of the latest batch's rows among all that have been seen.
    pub latest: std::ops::Range<usize>,
}

impl Scoring<'_> {
    /// For a row of the latest batch, the index of its place in `scores`, and its side.
    fn place(&self, row: usize) -> (usize, Side) {
        let number = self.latest.start + row;
        (number / self.sides.len(), self.sides[number % self.sides.len()])
    }

    fn prompt_targets(&self, place: usize, side: Side) -> usize {
        if self.scores_prompts && side == Side::Own { self.data.prompt_len(self.rows[place]) - 1 } else { 0 }
    }

    fn weights(&self, place: usize) -> Score {
        self.loss.expect("a backward pass has a loss").term(self.rows[place], self.scores[place]).weights
    }
}

impl Objective for Scoring<'_> {
    fn observe(&mut self, log_probabilities: LogProbabilities<'_>) {
        self.latest.start = self.latest.end;
        for (row, of_targets) in log_probabilities.by_row().enumerate() {
            let (place, side) = self.place(row);
            let (prompt, answer) = of_targets.split_at(self.prompt_targets(place, side));
            let [prompt, answer] = [prompt, answer].map(|part| part.iter().sum::<f64>() as f32);
            let score = &mut self.scores[place];
            match side {
                Side::Own => *score = Score { own: answer, prompt, ..*score },
                Side::Other => score.other = answer,
            }
            self.latest.end += 1;
        }
    }

    fn row_weight(&self, row: usize) -> f32 {
        match self.place(row) {
            (place, Side::Own) => self.weights(place).own,
            (place, Side::Other) => self.weights(place).other,
        }
    }

    fn leading_targets(&self, row: usize) -> (usize, f32) {
        let (place, side) = self.place(row);
        (self.prompt_targets(place, side), self.weights(place).prompt)
    }
}
