//! The settings of a group of parameters.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Error, Precision};

/// The weight of the newest gradient in the statistics that adaptive precision keeps.
const ADAPTIVE_STATISTICS_RATE: f64 = 0.1;

/// Hyperparameters. The defaults are PyTorch's for AdamW, but with no weight decay and with 4-bit moments.
///
/// When stored settings are read, a missing field takes its default, so that a new option never breaks an old file. An
/// unknown field is refused, as it might change the steps.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(crate) learning_rate: f64,
    pub(crate) betas: (f64, f64),
    pub(crate) epsilon: f64,
    pub(crate) weight_decay: f64,
    pub(crate) l2_decay: f64,
    statistics_rate: Option<f64>,
    pub(crate) precision: Precision,
    pub(crate) seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            learning_rate: 1e-3,
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            weight_decay: 0.0,
            l2_decay: 0.0,
            statistics_rate: None,
            precision: Precision::default(),
            seed: 0,
        }
    }
}

impl Settings {
    /// Sets the learning rate.
    pub fn with_learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
    }

    /// The learning rate.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    /// Sets the decay rates of the first and second moment.
    pub fn with_betas(self, first: f64, second: f64) -> Self {
        Self { betas: (first, second), ..self }
    }

    /// Sets what is added to the root of the second moment.
    pub fn with_epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Sets AdamW's weight decay, which shrinks the weights directly.
    pub fn with_weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// Sets Adam's weight decay, which adds this times the weights to the gradient.
    pub fn with_l2_decay(self, l2_decay: f64) -> Self {
        Self { l2_decay, ..self }
    }

    /// Keeps a moving average of each tensor's [statistics](crate::Statistics), in which the newest gradient weighs
    /// `rate`. Without this they are kept only for adaptive precision, at a rate of 0.1.
    pub fn with_statistics(self, rate: f64) -> Self {
        Self { statistics_rate: Some(rate), ..self }
    }

    /// The rate at which statistics are kept, if they are kept at all.
    pub(crate) fn statistics_rate(&self) -> Option<f64> {
        match self.statistics_rate {
            None if self.precision.adaptive => Some(ADAPTIVE_STATISTICS_RATE),
            rate => rate,
        }
    }

    /// Sets how the moments are stored.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the seed of stochastic rounding.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        require_not_negative("the learning rate", self.learning_rate)?;
        require_not_negative("the weight decay", self.weight_decay)?;
        require_not_negative("the L2 decay", self.l2_decay)?;
        let (beta1, beta2) = self.betas;
        require_below_one("beta1", beta1)?;
        require_below_one("beta2", beta2)?;
        let epsilon = self.epsilon;
        require(epsilon > 0.0 && (epsilon as f32).is_normal(), "epsilon", epsilon, "finite and above 0")?;
        if let Some(rate) = self.statistics_rate {
            require(rate > 0.0 && rate <= 1.0, "the statistics' rate", rate, "above 0 and at most 1")?;
        }
        self.precision.validate()
    }
}

fn require_not_negative(name: &'static str, value: f64) -> Result<(), Error> {
    require(value >= 0.0 && (value as f32).is_finite(), name, value, "finite and not negative")
}

fn require_below_one(name: &'static str, value: f64) -> Result<(), Error> {
    require((0.0..1.0).contains(&value), name, value, "at least 0 and below 1")
}
