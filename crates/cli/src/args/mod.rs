//! The command line.

pub mod config;
mod job;
mod reading;
mod training;
mod using;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use tightfit_planner::{Job, Runtime, Sharding};

use job::{BaseOptions, JobOptions, Threads};
use reading::ReadingOptions;
pub use training::{SavingOptions, TrainOptions};
pub use using::{EvalOptions, ExportOptions, GenerateOptions, ModelOptions, RunOptions, Target};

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
    Eval(EvalOptions),
    /// Answer a prompt, or every row of a file
    Generate(GenerateOptions),
    /// Write a fine-tuned model for transformers, llama.cpp or Ollama
    Export(ExportOptions),
    /// Write a quantized copy of a model, by default in NF4 as bitsandbytes stores it
    Quantize(QuantizeOptions),
    /// Print the script that completes commands and options in a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct PlanOptions {
    /// A Hugging Face id, a built-in name, a folder, a config.json or a .safetensors file; a size (7B), a count
    /// (params:1.7M), or linear layers as outputs by inputs with an optional count (8x4096x1024,512x4096)
    #[arg(required_unless_present_any = ["instead", "list_devices", "list_models"])]
    pub model: Option<String>,
    /// Plan this model instead
    #[arg(long = "model", value_name = "MODEL")]
    pub instead: Option<String>,
    /// Plan generation, with --seq-len as the context, instead of training
    #[arg(long)]
    pub inference: bool,
    /// tightfit, pytorch or mlx [default: tightfit; pytorch if --device is a GPU]
    #[arg(long)]
    pub runtime: Option<Runtime>,
    /// Plan for this device, such as rtx3060-12gb or mac-16gb, instead of this machine
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// For pytorch: how many GPUs train together. The plan and --batch-size are for one of them
    #[arg(long, value_name = "N", default_value_t = Job::default().gpus)]
    pub gpus: usize,
    /// What several GPUs share out: ddp (nothing), zero1, zero2, or zero3 or fsdp (everything)
    #[arg(long, default_value_t = Job::default().sharding)]
    pub sharding: Sharding,
    /// For pytorch: leave out the f32 upcast of prepare_model_for_kbit_training
    #[arg(long)]
    pub no_upcast: bool,
    /// For mlx: the bits in a quantized weight; --block-size is the group
    #[arg(long, value_name = "N")]
    pub bits: Option<usize>,
    /// List the devices that --device knows
    #[arg(long)]
    pub list_devices: bool,
    /// List the built-in models, and the families that a config may have
    #[arg(long, conflicts_with = "list_devices")]
    pub list_models: bool,
    #[command(flatten)]
    pub job: JobOptions,
}

#[derive(Args)]
pub struct DataOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run. No weights are downloaded
    pub model: String,
    /// JSONL, JSON, CSV, TSV, Parquet, or plain text in a .txt file
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// The most tokens in a row [default: as in training, or 512]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    /// How many rows to show
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub rows: usize,
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub reading: ReadingOptions,
}

#[derive(Args)]
pub struct QuantizeOptions {
    /// A Hugging Face id or a model's folder
    pub model: String,
    /// The folder for the quantized model
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write into --out even if it is not empty
    #[arg(long)]
    pub overwrite: bool,
    /// Choose codes and scales to keep the model's outputs close on this data
    #[arg(long, value_name = "FILE")]
    pub calibrate: Option<PathBuf>,
    /// Use about this many of its tokens, in rows spread over the file
    #[arg(long, value_name = "N", default_value = "16384", requires = "calibrate")]
    pub calibration_tokens: NonZeroUsize,
    /// The most tokens in one of its rows
    #[arg(long, value_name = "N", default_value_t = Job::default().seq_len, requires = "calibrate")]
    pub seq_len: usize,
    #[command(flatten)]
    pub base: BaseOptions,
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub reading: ReadingOptions,
}
