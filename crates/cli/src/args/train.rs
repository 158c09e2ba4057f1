//! The arguments of `train`, apart from those of its job.

use std::path::PathBuf;

use clap::Args;
use tightfit_planner::Precision;
use tightfit_trainer::Schedule;
use tightfit_trainer::internal::parse_share_or_rows;
use tightfit_trainer::options::{SavingOptions, SettingsOptions, TrainOptions};

use super::accuracy::AccuracyArgs;
use super::job::JobArgs;
use super::model::HubArgs;
use super::reading::ReadingArgs;
use super::resources::DeviceArgs;
use super::values::{choice, parse_minutes, parse_non_zero};

#[derive(Args)]
pub struct TrainArgs {
    /// A Hugging Face id or a model's folder; or an adapter's folder, to train it further
    #[arg(required_unless_present = "model_option")]
    model: Option<String>,
    /// The same, from a file of settings
    #[arg(long = "model", value_name = "MODEL", hide = true)]
    model_option: Option<String>,
    /// Take options from this TOML file, such as a run's train.toml. Those given here come first
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Train this PEFT adapter further. It decides the targets, ranks and alphas
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Train the adapter further even on other weights than it was trained on
    #[arg(long)]
    allow_other_base: bool,
    /// Training data: JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, a folder, or a Hugging Face id. May be repeated
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<PathBuf>,
    /// The folder for the adapter, or with --method full for the model
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    out: Option<PathBuf>,
    /// Write into --out even if it is not empty
    #[arg(long)]
    overwrite: bool,
    /// Show the plan and an estimate of the time, and stop. No weights are downloaded
    #[arg(long)]
    dry_run: bool,
    /// Held-out data, evaluated before and after training
    #[arg(long, value_name = "FILE")]
    eval_data: Vec<PathBuf>,
    /// Evaluate only the first N rows of it
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    eval_rows: Option<usize>,
    /// Instead, hold out this share of --data (0.1 or 10%), or this many rows
    #[arg(long, value_name = "AMOUNT", value_parser = parse_share_or_rows, conflicts_with_all = ["eval_data", "eval_rows"])]
    eval_split: Option<f64>,
    /// The arithmetic of evaluation, which takes the same names as --precision [default: f32]
    #[arg(long, value_name = "PRECISION")]
    eval_precision: Option<Precision>,
    /// Write the evaluation rows to this JSONL, JSON, CSV or TSV file, with the result's answers
    #[arg(long, value_name = "FILE")]
    predictions: Option<PathBuf>,
    /// Train even if the model cannot learn to stop, as when --seq-len cuts the end off most rows
    #[arg(long)]
    allow_no_stop: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    saving: SavingArgs,
    #[command(flatten)]
    answers: AccuracyArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    settings: SettingsArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl From<TrainArgs> for TrainOptions {
    fn from(args: TrainArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model.or(args.model_option).unwrap_or_default();
        options.config = args.config;
        options.adapter = args.adapter;
        options.allow_other_base = args.allow_other_base;
        options.data = args.data;
        options.out = args.out;
        options.overwrite = args.overwrite;
        options.dry_run = args.dry_run;
        options.eval_data = args.eval_data;
        options.eval_rows = args.eval_rows;
        options.eval_split = args.eval_split;
        options.eval_precision = args.eval_precision;
        options.predictions = args.predictions;
        options.answers = args.answers.into();
        options.allow_no_stop = args.allow_no_stop;
        options.device = args.device.device;
        options.revision = args.hub.revision;
        options.saving = args.saving.into();
        options.reading = args.reading.into();
        options.settings = args.settings.into();
        options.job = args.job.into();
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Along the way")]
pub struct SavingArgs {
    /// Also evaluate every N steps
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    eval_every: Option<usize>,
    /// Keep the output with the lowest evaluation loss, not the last
    #[arg(long, requires = "eval_every")]
    keep_best: bool,
    /// Save a checkpoint every N steps
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    save_every: Option<usize>,
    /// Save one after this many minutes without
    #[arg(long, value_name = "MINUTES", default_value_t = SavingOptions::default().save_minutes, value_parser = parse_minutes)]
    save_minutes: f64,
    /// Save none, not even at the end
    #[arg(long, conflicts_with_all = ["save_every", "save_minutes", "resume"])]
    no_checkpoints: bool,
    /// Go on from the checkpoint in --out, or start afresh if there is none
    #[arg(long)]
    resume: bool,
}

impl From<SavingArgs> for SavingOptions {
    fn from(args: SavingArgs) -> Self {
        let mut options = Self::default();
        options.eval_every = args.eval_every;
        options.keep_best = args.keep_best;
        options.save_every = args.save_every;
        options.save_minutes = args.save_minutes;
        options.no_checkpoints = args.no_checkpoints;
        options.resume = args.resume;
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Training options")]
pub struct SettingsArgs {
    /// Make this many updates
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<f64>,
    /// The highest learning rate [default: 0.8 / the model's width, from 1e-4 to 1e-3; a tenth of that for full, and for
    /// preference tuning]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// LoRA+: train the adapters' B matrices at this many times the rate [default: 1]
    #[arg(long, value_name = "RATIO", allow_negative_numbers = true)]
    lora_plus: Option<f64>,
    /// How the rate falls [default: linear]
    #[arg(long, value_parser = choice::<Schedule>())]
    schedule: Option<Schedule>,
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

impl From<SettingsArgs> for SettingsOptions {
    fn from(args: SettingsArgs) -> Self {
        let mut options = Self::default();
        options.steps = args.steps;
        options.epochs = args.epochs;
        options.lr = args.lr;
        options.lora_plus = args.lora_plus;
        options.schedule = args.schedule;
        options.warmup_steps = args.warmup_steps;
        options.weight_decay = args.weight_decay;
        options.max_grad_norm = args.max_grad_norm;
        options.seed = args.seed;
        options.no_shuffle = args.no_shuffle;
        options
    }
}
