//! The losses of DPO, ORPO, SimPO and KTO, with their derivatives.

use serde::{Deserialize, Serialize};
use tightfit_planner::Objective;

use super::{PreferenceSettings, Score};
use crate::Dataset;

/// ORPO's odds would be infinite for an answer that is certain.
const HIGHEST_MEAN_LOG_PROBABILITY: f64 = -1e-9;

/// How a model ranks some answers. A figure is `None` if KTO's rows lack the good or the bad answers that it needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Preferences {
    /// The share of pairs whose chosen answer has the higher reward, where a tie counts half. In KTO, every good answer makes a
    /// pair with every bad one.
    pub preference_accuracy: Option<f64>,
    /// The chosen answers' mean reward, less the rejected ones'.
    pub margin: Option<f64>,
    /// The mean reward of the chosen or good answers.
    pub chosen_reward: Option<f64>,
    /// The mean reward of the rejected or bad answers.
    pub rejected_reward: Option<f64>,
}

/// One row's part of a loss.
pub(super) struct Term {
    loss: f64,
    /// The rewards of the row's own answer and, in a pair, of the rejected one.
    rewards: [f64; 2],
    /// The loss's derivative with respect to each of the row's negative log-probabilities.
    pub weights: Score,
}

/// The mean loss over some rows.
#[derive(Clone, Copy)]
pub(crate) struct Loss<'a> {
    settings: PreferenceSettings,
    data: &'a Dataset,
    /// The reference's score for every row of the data, if the objective has one.
    reference: &'a [Score],
    rows: &'a [usize],
    /// The tokens that ORPO's supervised part is the mean over.
    supervised_tokens: f64,
    /// KTO's estimate of how far the model has moved from the reference, in nats.
    drift: f64,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `-ln(sigmoid(x))`, without overflow.
fn logistic_loss(x: f64) -> f64 {
    (-x).max(0.0) + (-x.abs()).exp().ln_1p()
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

/// The share of `others` that are below `reward`, where an equal one counts half. They are sorted.
fn share_below(reward: f64, others: &[f64]) -> f64 {
    let below = others.partition_point(|&other| other < reward);
    let not_above = others.partition_point(|&other| other <= reward);
    (below + not_above) as f64 / (2 * others.len()) as f64
}

impl<'a> Loss<'a> {
    /// `scores` are those of `rows`. Only KTO reads any here, and only those of the mismatched answers.
    pub fn new(
        settings: PreferenceSettings,
        data: &'a Dataset,
        reference: &'a [Score],
        rows: &'a [usize],
        scores: &[Score],
    ) -> Self {
        let supervised_tokens =
            rows.iter().map(|&row| data.prompt_len(row) - 1 + data.side_targets(row)[0]).sum::<usize>() as f64;
        let mut drift = 0.0;
        if settings.objective == Objective::Kto {
            let gains =
                rows.iter().zip(scores).map(|(&row, score)| f64::from(score.other) - f64::from(reference[row].other));
            drift = (gains.sum::<f64>() / rows.len() as f64).clamp(0.0, f64::INFINITY);
        }
        Self { settings, data, reference, rows, supervised_tokens, drift }
    }

    /// The loss of the rows that have these `scores`, and how they are ranked.
    pub fn of(&self, scores: &[Score]) -> (f64, Preferences) {
        let mut loss = 0.0;
        let (mut chosen, mut rejected) = (Vec::with_capacity(scores.len()), Vec::with_capacity(scores.len()));
        for (&row, &score) in self.rows.iter().zip(scores) {
            let term = self.term(row, score);
            loss += term.loss;
            let [own, other] = term.rewards;
            if self.data.is_desirable(row) {
                chosen.push(own)
            } else {
                rejected.push(own)
            }
            if self.data.has_pairs() {
                rejected.push(other);
            }
        }

        let (chosen_reward, rejected_reward) = (mean(&chosen), mean(&rejected));
        let margin = chosen_reward.zip(rejected_reward).map(|(chosen, rejected)| chosen - rejected);
        let wins: f64 = if self.data.has_pairs() {
            chosen.iter().zip(&rejected).map(|(&chosen, &rejected)| share_below(chosen, &[rejected])).sum()
        } else {
            rejected.sort_unstable_by(f64::total_cmp);
            chosen.iter().map(|&good| share_below(good, &rejected)).sum()
        };
        let preference_accuracy = margin.map(|_| wins / chosen.len() as f64);
        (loss, Preferences { preference_accuracy, margin, chosen_reward, rejected_reward })
    }

    pub(super) fn term(&self, row: usize, score: Score) -> Term {
        let beta = self.settings.beta;
        let lengths = self.data.side_targets(row).map(|targets| targets as f64);
        let means = || [f64::from(score.own) / lengths[0], f64::from(score.other) / lengths[1]];
        let gains = || {
            let reference = self.reference[row];
            [f64::from(score.own) - f64::from(reference.own), f64::from(score.other) - f64::from(reference.other)]
        };
        match self.settings.objective {
            Objective::Dpo => self.logistic(gains().map(|gain| beta * gain), [beta; 2], 0.0),
            Objective::Simpo => {
                self.logistic(means().map(|mean| beta * mean), lengths.map(|len| beta / len), self.settings.simpo_gamma)
            }
            Objective::Orpo => self.odds_ratio(score, means(), lengths),
            _ => self.kahneman_tversky(gains()[0], self.data.is_desirable(row)),
        }
    }

    /// The weight of one row in the mean.
    fn share(&self) -> f64 {
        1.0 / self.rows.len() as f64
    }

    /// The cross-entropy of the ranking, if the chosen side should lead by `target_margin`. `slopes` are the rewards' derivatives
    /// with respect to their log-probabilities.
    fn logistic(&self, rewards: [f64; 2], slopes: [f64; 2], target_margin: f64) -> Term {
        let doubt = self.settings.label_smoothing;
        let lead = rewards[0] - rewards[1] - target_margin;
        let loss = (1.0 - doubt) * logistic_loss(lead) + doubt * logistic_loss(-lead);
        let pull = self.share() * (sigmoid(-lead) - doubt);
        Term { loss: self.share() * loss, rewards, weights: Score::new(pull * slopes[0], -pull * slopes[1], 0.0) }
    }

    /// The supervised loss of the chosen side with its prompt, plus `beta` times the logistic loss of the ratio of the sides' odds.
    fn odds_ratio(&self, score: Score, means: [f64; 2], lengths: [f64; 2]) -> Term {
        let beta = self.settings.beta;
        let complements = means.map(|mean| -mean.min(HIGHEST_MEAN_LOG_PROBABILITY).exp_m1());
        let log_odds_ratio = (means[0] - complements[0].ln()) - (means[1] - complements[1].ln());
        let per_token = 1.0 / self.supervised_tokens;
        let supervised = -per_token * (f64::from(score.own) + f64::from(score.prompt));
        let pull = self.share() * beta * sigmoid(-log_odds_ratio);
        let pulls = [0, 1].map(|side| pull / (complements[side] * lengths[side]));
        Term {
            loss: supervised + self.share() * beta * logistic_loss(log_odds_ratio),
            rewards: means.map(|mean| beta * mean),
            weights: Score::new(per_token + pulls[0], -pulls[1], per_token),
        }
    }

    /// A good answer should gain more than any answer does by the drift alone, and a bad one less.
    fn kahneman_tversky(&self, gain: f64, is_desirable: bool) -> Term {
        let PreferenceSettings { beta, desirable_weight, undesirable_weight, .. } = self.settings;
        let (slope, weight) = if is_desirable { (beta, desirable_weight) } else { (-beta, undesirable_weight) };
        let value = slope * (gain - self.drift);
        let loss = self.share() * weight * sigmoid(-value);
        Term { loss, rewards: [beta * gain, 0.0], weights: Score::new(loss * sigmoid(value) * slope, 0.0, 0.0) }
    }
}
