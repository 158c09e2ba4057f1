//! The settings of a run that do not affect its memory.

use std::f64::consts::PI;

use serde::{Deserialize, Serialize};
use tightfit_model::Architecture;
use tightfit_planner::internal::Differences;
use tightfit_planner::{Difference, Effect, Method};

use crate::{Error, PreferenceSettings};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Schedule {
    /// It stays the same.
    Constant,
    /// It falls in a straight line, towards zero.
    Linear,
    /// It falls along half a cosine, towards zero.
    Cosine,
}

/// How a run trains. Start from [`Settings::for_model`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Settings {
    /// How long it lasts.
    pub length: Length,
    /// The highest learning rate.
    pub learning_rate: f64,
    /// LoRA+: the adapters' `B` matrices learn at this many times the rate.
    pub lora_plus: f64,
    /// How the rate falls.
    pub schedule: Schedule,
    /// The updates over which the rate first rises. The default is a twentieth of the run.
    pub warmup_steps: Option<usize>,
    /// AdamW's weight decay. Norms and biases have none.
    pub weight_decay: f64,
    /// Gradients are scaled down to this norm; 0 leaves them alone.
    pub max_grad_norm: f64,
    /// Decides initialisation, order and rounding.
    pub seed: u64,
    /// Whether each epoch has a new order, rather than the file's.
    pub shuffle: bool,
    /// How it learns from ranked answers. If that is unset, pairs take DPO's defaults, and marked answers KTO's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preference: Option<PreferenceSettings>,
}

/// The defaults for adapters on a model of width 4,096. A stored run that lacks a field takes it from here.
impl Default for Settings {
    fn default() -> Self {
        Self {
            length: Length::Epochs(1.0),
            learning_rate: 2e-4,
            lora_plus: 1.0,
            schedule: Schedule::Linear,
            warmup_steps: None,
            weight_decay: 0.0,
            max_grad_norm: 1.0,
            seed: 0,
            shuffle: true,
            preference: None,
        }
    }
}

impl Settings {
    /// The defaults. The rate falls with the model's width: 1e-3 up to 800, 2e-4 at 4,096, and never below 1e-4.
    /// For full fine-tuning it is a tenth of that.
    pub fn for_model(architecture: &Architecture, method: Method) -> Self {
        let rate = (0.8 / architecture.dimensions().hidden as f64).clamp(1e-4, 1e-3);
        // The rate is rounded to a multiple of 1e-4, so that it prints as a user would type it.
        let multiple = (rate * 1e4).round();
        let learning_rate = if method == Method::Full { multiple / 1e5 } else { multiple / 1e4 };
        Self { learning_rate, ..Self::default() }
    }

    /// These settings for preference tuning, at a tenth of their rate.
    pub fn with_preference(self, preference: PreferenceSettings) -> Self {
        // Dividing by ten would leave digits that no user would type.
        let learning_rate = (self.learning_rate * 1e12).round() / 1e13;
        Self { learning_rate, preference: Some(preference), ..self }
    }

    /// Checks that every value is in its range.
    ///
    /// # Errors
    /// [`Error::Setting`], for the first that is not.
    pub fn validate(&self) -> Result<(), Error> {
        match self.length {
            Length::Steps(steps) => check_positive("steps", steps as f64)?,
            Length::Epochs(epochs) => check_positive("epochs", epochs)?,
        }
        self.preference.iter().try_for_each(PreferenceSettings::validate)?;
        check_positive("lr", self.learning_rate)?;
        check_positive("lora_plus", self.lora_plus)?;
        check_not_negative("weight_decay", self.weight_decay)?;
        check_not_negative("max_grad_norm", self.max_grad_norm)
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
        let factor = match self.schedule {
            Schedule::Constant => 1.0,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
        };
        self.learning_rate * factor
    }

    /// The settings in which `now` differs from these, under the names that the options give them.
    // The pattern names every field, and each must be used, so a new field does not compile until it states its effect.
    #[deny(unused_variables)]
    pub(crate) fn differences(&self, now: &Self) -> Vec<Difference> {
        let Self {
            length,
            learning_rate,
            lora_plus,
            schedule,
            warmup_steps,
            weight_decay,
            max_grad_norm,
            seed,
            shuffle,
            preference,
        } = self;
        let length_name = if matches!(now.length, Length::Steps(_)) { "steps" } else { "epochs" };
        let mut differences = Differences::default();
        differences.compare(length_name, Effect::Schedule, length, &now.length);
        differences.compare("lr", Effect::Schedule, learning_rate, &now.learning_rate);
        differences.compare("lora_plus", Effect::Result, lora_plus, &now.lora_plus);
        differences.compare("schedule", Effect::Schedule, schedule, &now.schedule);
        differences.compare("warmup_steps", Effect::Schedule, warmup_steps, &now.warmup_steps);
        differences.compare("weight_decay", Effect::Result, weight_decay, &now.weight_decay);
        differences.compare("max_grad_norm", Effect::Result, max_grad_norm, &now.max_grad_norm);
        differences.compare("seed", Effect::Result, seed, &now.seed);
        differences.compare("no_shuffle", Effect::Result, &!shuffle, &!now.shuffle);
        if let (Some(before), Some(now)) = (preference, &now.preference) {
            before.compare(now, &mut differences);
        }
        differences.into_vec()
    }
}

pub(crate) fn check_positive(option: &'static str, value: f64) -> Result<(), Error> {
    if value > 0.0 && value <= 1e9 {
        return Ok(());
    }
    Err(Error::Setting { option, value: value.to_string(), needed: "above 0 and at most 1e9" })
}

pub(crate) fn check_not_negative(option: &'static str, value: f64) -> Result<(), Error> {
    if (0.0..=1e9).contains(&value) {
        return Ok(());
    }
    Err(Error::Setting { option, value: value.to_string(), needed: "from 0 to 1e9" })
}

#[test]
fn stored_settings_take_defaults_for_missing_fields() {
    let stored: Settings = serde_json::from_str(r#"{"length": {"steps": 7}, "seed": 3}"#).unwrap();
    assert_eq!((stored.length, stored.seed), (Length::Steps(7), 3));
    assert_eq!((stored.lora_plus, stored.max_grad_norm, stored.shuffle), (1.0, 1.0, true));
}
