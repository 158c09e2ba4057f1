//! The arguments of `generate`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::GenerateOptions;

use super::model::{ModelArgs, RunArgs};
use super::reading::ReadingArgs;
use super::values::parse_non_zero;

#[derive(Args)]
pub struct GenerateArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// What to say to the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "data", conflicts_with_all = ["data", "out"])]
    prompt: Option<String>,
    /// Answer every row of this file instead
    #[arg(long, value_name = "FILE", requires = "out")]
    data: Vec<PathBuf>,
    /// The JSONL, JSON, CSV or TSV file for those rows, each with its `prediction`
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// How many of those rows are answered at once. No answer depends on it [default: up to 24, as the memory allows]
    #[arg(long, value_name = "N", conflicts_with = "prompt", value_parser = parse_non_zero)]
    batch_size: Option<usize>,
    /// Replace --out if it exists
    #[arg(long)]
    overwrite: bool,
    /// Continue the prompt as plain text [default for a model that has no chat template and was not trained to chat]
    #[arg(long, conflicts_with_all = ["chat", "system"])]
    raw: bool,
    /// Make the prompt a turn of a conversation [default for any other]
    #[arg(long)]
    chat: bool,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().max_tokens, value_parser = parse_non_zero)]
    max_tokens: usize,
    /// 0 takes the likeliest token; more draws at random
    #[arg(long, value_name = "T", allow_negative_numbers = true, default_value_t = GenerateOptions::default().temperature)]
    temperature: f32,
    /// Draw from only the N likeliest tokens; 0 for all
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().top_k)]
    top_k: usize,
    /// Draw from only the fewest tokens that hold this share of the probability
    #[arg(long, value_name = "P", default_value_t = GenerateOptions::default().top_p)]
    top_p: f32,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = GenerateOptions::default().seed)]
    seed: u64,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl From<GenerateArgs> for GenerateOptions {
    fn from(args: GenerateArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model.into();
        options.prompt = args.prompt;
        options.data = args.data;
        options.out = args.out;
        options.batch_size = args.batch_size;
        options.overwrite = args.overwrite;
        options.raw = args.raw;
        options.chat = args.chat;
        options.max_tokens = args.max_tokens;
        options.temperature = args.temperature;
        options.top_k = args.top_k;
        options.top_p = args.top_p;
        options.seed = args.seed;
        options.run = args.run.into();
        options.reading = args.reading.into();
        options
    }
}
