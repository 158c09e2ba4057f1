//! The options of training that do not affect its memory.

use clap::{Args, ValueEnum};
use tightfit_model::Architecture;
use tightfit_planner::Method;
use tightfit_trainer::{Length, Schedule, Settings};

#[derive(Args)]
#[command(next_help_heading = "Training options")]
pub struct SettingsOptions {
    /// Make this many updates
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<f64>,
    /// The highest learning rate [default: 0.8 / the model's width, from 1e-4 to 1e-3; a tenth of that for full]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// LoRA+: train the adapters' B matrices at this many times the rate [default: 1]
    #[arg(long, value_name = "RATIO", allow_negative_numbers = true)]
    lora_plus: Option<f64>,
    /// How the rate falls [default: linear]
    #[arg(long)]
    schedule: Option<ScheduleName>,
    /// Updates over which the rate first rises [default: a twentieth of them]
    #[arg(long, value_name = "N")]
    warmup_steps: Option<usize>,
    /// AdamW's weight decay [default: 0]
    #[arg(long, value_name = "RATE")]
    weight_decay: Option<f64>,
    /// Clip the gradient to this norm; 0 for no clipping [default: 1]
    #[arg(long, value_name = "NORM")]
    max_grad_norm: Option<f64>,
    /// Decides initialisation, order and rounding [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take the rows in the file's order
    #[arg(long)]
    no_shuffle: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

impl SettingsOptions {
    pub fn settings(&self, architecture: &Architecture, method: Method) -> Settings {
        let mut settings = Settings::for_model(architecture, method);
        settings.length = self.steps.map(Length::Steps).or(self.epochs.map(Length::Epochs)).unwrap_or(settings.length);
        settings.learning_rate = self.lr.unwrap_or(settings.learning_rate);
        settings.lora_plus = self.lora_plus.unwrap_or(settings.lora_plus);
        settings.schedule = self.schedule.map_or(settings.schedule, |name| match name {
            ScheduleName::Constant => Schedule::Constant,
            ScheduleName::Linear => Schedule::Linear,
            ScheduleName::Cosine => Schedule::Cosine,
        });
        settings.warmup_steps = self.warmup_steps;
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.max_grad_norm = self.max_grad_norm.unwrap_or(settings.max_grad_norm);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.shuffle = !self.no_shuffle;
        settings
    }
}
