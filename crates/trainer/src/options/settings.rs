//! The options of training that do not affect its memory.

use tightfit_model::Architecture;
use tightfit_planner::Method;

use super::named::{Field, NamedOptions};
use crate::{Length, PreferenceSettings, Schedule, Settings};

/// How long and how fast a run learns. What is unset takes its value from [`Settings::for_model`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SettingsOptions {
    /// The number of updates. It takes the place of `epochs`.
    pub steps: Option<usize>,
    /// The number of passes over the data. The default is 1.
    pub epochs: Option<f64>,
    /// The highest learning rate. The default falls with the model's width, and is a tenth as high for preference tuning.
    pub lr: Option<f64>,
    /// LoRA+: the adapters' `B` matrices learn at this many times the rate. The default is 1.
    pub lora_plus: Option<f64>,
    /// How the rate falls. The default is linear.
    pub schedule: Option<Schedule>,
    /// The updates over which the rate first rises. The default is a twentieth of them.
    pub warmup_steps: Option<usize>,
    /// AdamW's weight decay. The default is 0.
    pub weight_decay: Option<f64>,
    /// The gradient is clipped to this norm, or not at all if it is 0. The default is 1.
    pub max_grad_norm: Option<f64>,
    /// The seed of initialisation, order and rounding. The default is 0.
    pub seed: Option<u64>,
    /// Takes the rows in the file's order.
    pub no_shuffle: bool,
}

impl SettingsOptions {
    /// The defaults for the model, the method and any `preference`, with these options applied.
    pub(crate) fn settings(
        &self,
        architecture: &Architecture,
        method: Method,
        preference: Option<PreferenceSettings>,
    ) -> Settings {
        let mut settings = Settings::for_model(architecture, method);
        if let Some(preference) = preference {
            settings = settings.with_preference(preference);
        }
        if let Some(steps) = self.steps {
            settings.length = Length::Steps(steps);
        } else if let Some(epochs) = self.epochs {
            settings.length = Length::Epochs(epochs);
        }
        settings.learning_rate = self.lr.unwrap_or(settings.learning_rate);
        settings.lora_plus = self.lora_plus.unwrap_or(settings.lora_plus);
        settings.schedule = self.schedule.unwrap_or(settings.schedule);
        settings.warmup_steps = self.warmup_steps;
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.max_grad_norm = self.max_grad_norm.unwrap_or(settings.max_grad_norm);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.shuffle = !self.no_shuffle;
        settings
    }
}

impl NamedOptions for SettingsOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("steps", &mut self.steps).conflicts_with(&["epochs"]),
            Field::new("epochs", &mut self.epochs),
            Field::new("lr", &mut self.lr),
            Field::new("lora_plus", &mut self.lora_plus),
            Field::new("schedule", &mut self.schedule),
            Field::new("warmup_steps", &mut self.warmup_steps),
            Field::new("weight_decay", &mut self.weight_decay),
            Field::new("max_grad_norm", &mut self.max_grad_norm),
            Field::new("seed", &mut self.seed),
            Field::new("no_shuffle", &mut self.no_shuffle),
        ]
    }
}
