//! The arguments of `export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use tightfit_model::internal::GgufType;
use tightfit_trainer::internal::parse_size;
use tightfit_trainer::options::{ExportFormat, ExportOptions};

use super::base::QuantArgs;
use super::model::ModelArgs;
use super::reading::PromptingArgs;
use super::resources::ThreadArgs;
use super::values::choice;

#[derive(Args)]
pub struct ExportArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// The folder or the file to write
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// Replace what is at --out
    #[arg(long)]
    overwrite: bool,
    /// What to write [default: gguf if --out ends in .gguf, else merged]
    #[arg(long)]
    to: Option<FormatName>,
    /// The type of the matrices that are written [default: f16 for gguf, else f32]
    #[arg(long, visible_alias = "outtype", ignore_case = true, value_parser = choice::<GgufType>())]
    dtype: Option<GgufType>,
    /// With --to gguf, write nothing for Ollama
    #[arg(long)]
    no_modelfile: bool,
    /// With --to gguf, write the base with the adapter's prompt but not its weights, for llama.cpp's --lora
    #[arg(long)]
    no_merge: bool,
    /// The system prompt for conversations that have none [default: as in training]
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    #[command(flatten)]
    prompting: PromptingArgs,
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    budget: Option<usize>,
    #[command(flatten)]
    threads: ThreadArgs,
    #[command(flatten, next_help_heading = "The base before merging [default: as in training]")]
    base: QuantArgs,
}

impl From<ExportArgs> for ExportOptions {
    fn from(args: ExportArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model.into();
        options.out = args.out;
        options.overwrite = args.overwrite;
        options.to = args.to.map(ExportFormat::from);
        options.dtype = args.dtype;
        options.no_modelfile = args.no_modelfile;
        options.no_merge = args.no_merge;
        options.system = args.system;
        options.prompting = args.prompting.into();
        options.budget = args.budget;
        options.threads = args.threads.count();
        options.base = args.base.into();
        options
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum FormatName {
    /// A Hugging Face folder
    Merged,
    /// A file for llama.cpp, and a Modelfile for Ollama
    Gguf,
    /// The adapter alone, for llama.cpp's --lora
    GgufAdapter,
}

impl From<FormatName> for ExportFormat {
    fn from(name: FormatName) -> Self {
        match name {
            FormatName::Merged => Self::Merged,
            FormatName::Gguf => Self::Gguf,
            FormatName::GgufAdapter => Self::GgufAdapter,
        }
    }
}
