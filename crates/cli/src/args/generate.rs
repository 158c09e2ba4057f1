//! The arguments of `generate`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::GenerateOptions;

use super::model::{ModelArgs, RunArgs};
use super::reading::ReadingArgs;
use super::sampling::SamplingArgs;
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
    #[command(flatten)]
    sampling: SamplingArgs,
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
        options.sampling = args.sampling.into();
        options.run = args.run.into();
        options.reading = args.reading.into();
        options
    }
}
