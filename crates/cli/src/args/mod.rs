//! The command line.

pub mod config;
mod data;
mod export;
mod job;
mod plan;
mod prompting;
mod quantize;
mod reading;
pub mod saved_config;
pub mod spellings;
mod training;
mod using;

use clap::{Args, Parser, Subcommand};

pub use data::DataOptions;
pub use export::{ExportOptions, Target};
pub use plan::PlanOptions;
pub use quantize::QuantizeOptions;
pub use training::{SavingOptions, TrainOptions};
pub use using::{EvalOptions, GenerateOptions, ModelOptions, RunOptions};

/// Fine-tunes language models in the memory you have, and tells you the number before you start.
#[derive(Parser)]
#[command(
    name = "tightfit",
    version,
    args_override_self = true,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 will not fit."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say how much memory a run needs at most, and whether it fits
    Plan(Box<PlanOptions>),
    /// Show which tokens of a data file are trained, and how long its rows are
    Data(DataOptions),
    /// Fine-tune a model and write a PEFT adapter or a whole model
    Train(Box<TrainOptions>),
    /// Measure a model's loss on a data file, and its accuracy if the answers are short
    Eval(Box<EvalOptions>),
    /// Answer a prompt, or every row of a file
    Generate(Box<GenerateOptions>),
    /// Write a fine-tuned model for transformers, llama.cpp or Ollama
    Export(ExportOptions),
    /// Write a quantized copy of a model, by default in NF4 as bitsandbytes stores it
    Quantize(QuantizeOptions),
    /// Print the script that completes commands and options in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args, Clone, Default)]
pub struct HubOptions {
    /// The branch, tag or commit of a Hugging Face id [default: as in training, or main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
}
