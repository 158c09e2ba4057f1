//! The options of `train`, apart from those of its job.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tightfit_model::Architecture;
use tightfit_planner::Method;
use tightfit_trainer::{Length, Schedule, Settings};

use super::job::JobOptions;
use super::reading::ReadingOptions;
use super::{HubOptions, ModelOptions};

#[derive(Args)]
pub struct TrainOptions {
    /// A Hugging Face id or a model's folder; or an adapter's folder, to train it further
    #[arg(required_unless_present = "config_model")]
    model: Option<String>,
    /// The same, from a file of settings
    #[arg(long = "model", hide = true)]
    config_model: Option<String>,
    /// Take options from this TOML file, such as a run's train.toml. Those given here come first
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Train this PEFT adapter further. It decides the targets, ranks and alphas
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Train the adapter further even on other weights than it was trained on
    #[arg(long)]
    pub allow_other_base: bool,
    /// Training data: JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, or a folder. May be repeated
    #[arg(long, value_name = "FILE", required = true)]
    pub data: Vec<PathBuf>,
    /// The folder for the adapter, or with --method full for the model
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    pub out: Option<PathBuf>,
    /// Write into --out even if it is not empty
    #[arg(long)]
    pub overwrite: bool,
    /// Show the plan and an estimate of the time, and stop. No weights are downloaded
    #[arg(long)]
    pub dry_run: bool,
    /// Held-out data, evaluated before and after training
    #[arg(long, value_name = "FILE")]
    pub eval_data: Vec<PathBuf>,
    /// Evaluate only the first N rows of it
    #[arg(long, value_name = "N")]
    pub eval_rows: Option<NonZeroUsize>,
    /// Instead, hold out this share of --data (0.1 or 10%), or this many rows
    #[arg(long, value_name = "AMOUNT", value_parser = amount, conflicts_with_all = ["eval_data", "eval_rows"])]
    pub eval_split: Option<f64>,
    /// Do not generate answers to measure exact match
    #[arg(long)]
    pub no_accuracy: bool,
    /// Train even if the model cannot learn to stop, as when --seq-len cuts the end off most rows
    #[arg(long)]
    pub allow_no_stop: bool,
    #[command(flatten)]
    pub hub: HubOptions,
    #[command(flatten)]
    pub saving: SavingOptions,
    #[command(flatten)]
    pub reading: ReadingOptions,
    #[command(flatten)]
    pub settings: SettingsOptions,
    #[command(flatten)]
    pub job: JobOptions,
}

fn amount(text: &str) -> Result<f64, &'static str> {
    let Some(percent) = text.trim().strip_suffix('%') else {
        return text.trim().parse().map_err(|_| "give a share such as 0.1 or 10%, or a number of rows");
    };
    let share = percent.trim().parse::<f64>().map(|percent| percent / 100.0).ok();
    share.filter(|&share| share > 0.0 && share < 1.0).ok_or("give a percentage above 0 and below 100")
}

impl TrainOptions {
    pub fn model_options(&self) -> ModelOptions {
        ModelOptions {
            model: self.model().into(),
            adapter: self.adapter.clone(),
            allow_other_base: self.allow_other_base,
            hub: self.hub.clone(),
        }
    }

    pub fn model(&self) -> &str {
        self.model.as_deref().or(self.config_model.as_deref()).unwrap_or_default()
    }
}

#[derive(Args)]
#[command(next_help_heading = "Along the way")]
pub struct SavingOptions {
    /// Also evaluate every N steps
    #[arg(long, value_name = "N")]
    pub eval_every: Option<NonZeroUsize>,
    /// Keep the output with the lowest evaluation loss, not the last
    #[arg(long, requires = "eval_every")]
    pub keep_best: bool,
    /// Save a checkpoint every N steps
    #[arg(long, value_name = "N")]
    pub save_every: Option<NonZeroUsize>,
    /// Save one after this many minutes without
    #[arg(long, value_name = "MINUTES", default_value_t = 10.0, value_parser = minutes)]
    pub save_minutes: f64,
    /// Save none, not even at the end
    #[arg(long, conflicts_with_all = ["save_every", "save_minutes", "resume"])]
    pub no_checkpoints: bool,
    /// Go on from the checkpoint in --out, or start afresh if there is none
    #[arg(long)]
    pub resume: bool,
}

fn minutes(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&minutes| minutes >= 0.0).ok_or("give a number of minutes, such as 10 or 0.5")
}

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
