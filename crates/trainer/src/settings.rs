//! The settings of a run that do not affect its memory.

use std::f64::consts::PI;
use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Architecture;
use tightfit_planner::Method;

use crate::Error;

/// How long to train.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Length {
    /// This many updates.
    Steps(usize),
    /// This many passes over the data, rounded up to a whole update.
    Epochs(f64),
}

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Schedule {
    /// It does not.
    Constant,
    /// In a straight line, towards zero.
    Linear,
    /// Along half a cosine, towards zero.
    Cosine,
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// How a run trains. Start from [`Settings::for_model`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// How long.
    pub length: Length,
    /// The highest learning rate.
    pub learning_rate: f64,
    /// LoRA+: the adapters' `B` matrices learn at this many times the rate.
    pub lora_plus: f64,
    /// How the rate falls.
    pub schedule: Schedule,
    /// Updates over which it first rises; unset, a twentieth of the run.
    pub warmup_steps: Option<usize>,
    /// AdamW's weight decay. Norms and biases have none.
    pub weight_decay: f64,
    /// Gradients are scaled down to this norm; 0 leaves them alone.
    pub max_grad_norm: f64,
    /// Decides initialisation, order and rounding.
    pub seed: u64,
    /// Whether each epoch has a new order, rather than the file's.
    pub shuffle: bool,
}

impl Settings {
    /// The defaults. The rate falls with the model's width: 1e-3 up to 800, 2e-4 at 4,096, and never below 1e-4.
    /// For full fine-tuning it is a tenth of that.
    pub fn for_model(architecture: &Architecture, method: Method) -> Self {
        let rate = (0.8 / architecture.dimensions().hidden as f64).clamp(1e-4, 1e-3);
        Self {
            length: Length::Epochs(1.0),
            learning_rate: (rate * 1e4).round() / if method == Method::Full { 1e5 } else { 1e4 },
            lora_plus: 1.0,
            schedule: Schedule::Linear,
            warmup_steps: None,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            seed: 0,
            shuffle: true,
        }
    }

    /// Refuses a value that makes no sense, by its option's name.
    pub fn validate(&self) -> Result<(), Error> {
        let length = match self.length {
            Length::Steps(steps) => ("steps", steps as f64),
            Length::Epochs(epochs) => ("epochs", epochs),
        };
        let refuse = |option, value: f64, needed| Err(Error::Setting { option, value: value.to_string(), needed });
        for (option, value) in [length, ("lr", self.learning_rate), ("lora-plus", self.lora_plus)] {
            if !(value > 0.0 && value <= 1e9) {
                return refuse(option, value, "above 0 and at most 1e9");
            }
        }
        for (option, value) in [("weight-decay", self.weight_decay), ("max-grad-norm", self.max_grad_norm)] {
            if !(0.0..=1e9).contains(&value) {
                return refuse(option, value, "from 0 to 1e9");
            }
        }
        Ok(())
    }

    /// The updates of warm-up in a run of `steps`.
    pub fn warmup(&self, steps: usize) -> usize {
        self.warmup_steps.unwrap_or(steps / 20)
    }

    /// The rate of update `step`, counted from 0. No update has a rate of zero.
    pub(crate) fn rate(&self, step: usize, steps: usize) -> f64 {
        let warmup = self.warmup(steps);
        if step < warmup {
            return self.learning_rate * (step + 1) as f64 / (warmup as f64 + 1.0);
        }
        let progress = (step - warmup) as f64 / (steps - warmup) as f64;
        self.learning_rate
            * match self.schedule {
                Schedule::Constant => 1.0,
                Schedule::Linear => 1.0 - progress,
                Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
            }
    }
}
