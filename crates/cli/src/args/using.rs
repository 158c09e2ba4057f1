//! The options of the commands that use a model: `eval` and `generate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tightfit_transformer::Sampling;

use super::HubOptions;
use super::job::{BaseOptions, Resources};
use super::reading::ReadingOptions;

#[derive(Args)]
pub struct ModelOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run
    pub model: String,
    /// A PEFT adapter's folder. If tightfit trained it, the base is stored as it was in training
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Use the adapter even on other weights than it was trained on
    #[arg(long)]
    pub allow_other_base: bool,
    #[command(flatten)]
    pub hub: HubOptions,
}

impl ModelOptions {
    /// A model, or a run's output, with no other adapter.
    pub fn new(model: &str, hub: &HubOptions) -> Self {
        Self { model: model.into(), adapter: None, allow_other_base: false, hub: hub.clone() }
    }
}

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub base: BaseOptions,
    #[command(flatten)]
    pub resources: Resources,
}

#[derive(Args)]
pub struct EvalOptions {
    #[command(flatten)]
    pub model: ModelOptions,
    /// JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, or a folder. May be repeated
    /// [default: the rows that the run held out with --eval-split]
    #[arg(long, value_name = "FILE")]
    pub data: Vec<PathBuf>,
    /// Take only those held-out rows from --data, which is the training data in another place
    #[arg(long)]
    pub held_out: bool,
    /// Write the held-out rows to this JSONL, JSON, CSV or TSV file
    #[arg(long, value_name = "FILE")]
    pub save_rows: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "save_rows")]
    pub overwrite: bool,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N")]
    pub eval_rows: Option<NonZeroUsize>,
    /// The most tokens in a row [default: rows stay whole]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    /// Do not generate answers to measure exact match
    #[arg(long)]
    pub no_accuracy: bool,
    #[command(flatten)]
    pub run: RunOptions,
    #[command(flatten)]
    pub reading: ReadingOptions,
}

#[derive(Args)]
pub struct GenerateOptions {
    #[command(flatten)]
    pub model: ModelOptions,
    /// What to say to the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "data", conflicts_with_all = ["data", "out"])]
    pub prompt: Option<String>,
    /// Answer every row of this file instead
    #[arg(long, value_name = "FILE", requires = "out")]
    pub data: Vec<PathBuf>,
    /// The JSONL, JSON, CSV or TSV file for those rows, each with its `prediction`
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Replace --out if it exists
    #[arg(long)]
    pub overwrite: bool,
    /// Continue the prompt as plain text [default for a model that has no chat template and was not trained to chat]
    #[arg(long, conflicts_with_all = ["chat", "system"])]
    pub raw: bool,
    /// Make the prompt a turn of a conversation [default for any other]
    #[arg(long)]
    pub chat: bool,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value = "256")]
    pub max_tokens: NonZeroUsize,
    /// 0 takes the likeliest token; more draws at random
    #[arg(long, value_name = "T", allow_negative_numbers = true, default_value_t = Sampling::default().temperature)]
    temperature: f32,
    /// Draw from only the N likeliest tokens; 0 for all
    #[arg(long, value_name = "N", default_value_t = Sampling::default().top_k)]
    top_k: usize,
    /// Draw from only the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = Sampling::default().seed)]
    seed: u64,
    #[command(flatten)]
    pub run: RunOptions,
    #[command(flatten)]
    pub reading: ReadingOptions,
}

impl GenerateOptions {
    pub fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_k, sampling.top_p) = (self.temperature, self.top_k, self.top_p);
        sampling.seed = self.seed;
        sampling
    }
}
