//! The options of the commands that use a model: `eval`, `generate` and `export`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tightfit_model::GgufType;
use tightfit_transformer::Sampling;

use super::job::{BaseOptions, QuantOptions, Resources, Threads, size};
use super::reading::ReadingOptions;

#[derive(Args)]
pub struct ModelOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run
    pub model: String,
    /// A PEFT adapter's folder. If tightfit trained it, the base is stored as it was in training
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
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
    /// JSONL, JSON, CSV, TSV, Parquet, or plain text in a .txt file
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N")]
    pub eval_rows: Option<NonZeroUsize>,
    /// The most tokens in a row [default: as in training, or 512]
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
    pub data: Option<PathBuf>,
    /// Where those rows go, as JSONL, each with its `prediction`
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

#[derive(Clone, Copy, ValueEnum)]
pub enum Target {
    /// A Hugging Face folder
    Merged,
    /// A file for llama.cpp, and a Modelfile for Ollama
    Gguf,
    /// The adapter alone, for llama.cpp's --lora
    GgufAdapter,
}

#[derive(Clone, Copy, ValueEnum)]
enum OutputType {
    F32,
    F16,
    Bf16,
    #[value(name = "q8_0")]
    Q8,
}

#[derive(Args)]
pub struct ExportOptions {
    #[command(flatten)]
    pub model: ModelOptions,
    /// The folder or the file to write
    #[arg(long, value_name = "PATH")]
    pub out: PathBuf,
    /// Replace what is at --out
    #[arg(long)]
    pub overwrite: bool,
    /// What to write [default: gguf if --out ends in .gguf, else merged]
    #[arg(long)]
    to: Option<Target>,
    /// The type of the matrices that are written [default: f16 for gguf, else f32]
    #[arg(long, visible_alias = "outtype", ignore_case = true)]
    dtype: Option<OutputType>,
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub budget: Option<usize>,
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten, next_help_heading = "The base before merging [default: as in training]")]
    pub base: QuantOptions,
}

impl ExportOptions {
    pub fn target(&self) -> Target {
        let is_gguf = self.out.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
        self.to.unwrap_or(if is_gguf { Target::Gguf } else { Target::Merged })
    }

    pub fn output_type(&self, default: GgufType) -> GgufType {
        self.dtype.map_or(default, |dtype| match dtype {
            OutputType::F32 => GgufType::F32,
            OutputType::F16 => GgufType::F16,
            OutputType::Bf16 => GgufType::Bf16,
            OutputType::Q8 => GgufType::Q8_0,
        })
    }
}
