use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Error, Precision};

/// Hyperparameters. The defaults are PyTorch's for AdamW, but with no weight decay and with 4-bit moments.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub(crate) learning_rate: f64,
    pub(crate) betas: (f64, f64),
    pub(crate) epsilon: f64,
    pub(crate) weight_decay: f64,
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
            precision: Precision::BITS_4,
            seed: 0,
        }
    }
}

impl Settings {
    /// Sets the learning rate.
    pub fn with_learning_rate(self, learning_rate: f64) -> Self {
        Self { learning_rate, ..self }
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

    /// Sets how the moments are stored.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Sets the seed of stochastic rounding.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        for (name, value) in [("the learning rate", self.learning_rate), ("the weight decay", self.weight_decay)] {
            require(value >= 0.0 && (value as f32).is_finite(), name, value, "finite and not negative")?;
        }
        for (name, value) in [("beta1", self.betas.0), ("beta2", self.betas.1)] {
            require((0.0..1.0).contains(&value), name, value, "at least 0 and below 1")?;
        }
        require(
            self.epsilon > 0.0 && (self.epsilon as f32).is_normal(),
            "epsilon",
            self.epsilon,
            "finite and above 0",
        )?;
        self.precision.validate()
    }
}
