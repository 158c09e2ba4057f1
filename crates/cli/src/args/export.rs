//! The options of `export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tightfit_model::GgufType;

use super::ModelOptions;
use super::job::{QuantOptions, Threads, size};
use super::prompting::PromptingOptions;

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
    /// With --to gguf, write nothing for Ollama
    #[arg(long)]
    pub no_modelfile: bool,
    /// With --to gguf, write the base with the adapter's prompt but not its weights, for llama.cpp's --lora
    #[arg(long)]
    pub no_merge: bool,
    /// The system prompt for conversations that have none [default: as in training]
    #[arg(long, value_name = "TEXT")]
    pub system: Option<String>,
    #[command(flatten)]
    pub prompting: PromptingOptions,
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
