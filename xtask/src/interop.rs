//! Our files and results against transformers, PEFT, llama.cpp and Ollama. The checks are in `tools/`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tightfit_model::Checkpoint;
use tightfit_trainer::{Record, load_adapters};
use tightfit_transformer::{AdapterRoom, Adapters, Batch, Capacity, Cpu, Decoder, NO_TARGET, Outputs};

use crate::peers;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the checks whose names contain this
    filter: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut command = peers::python("check_interop.py")?;
    command.arg("--xtask").arg(std::env::current_exe()?);
    command.arg("--llama-cpp").arg(peers::llama_cpp()?).arg("--ollama").arg(peers::ollama()?).args(&options.filter);
    ensure!(command.status()?.success(), "a check failed");
    Ok(())
}

#[derive(clap::Args)]
pub struct LogitsOptions {
    model: PathBuf,
    #[arg(long)]
    adapter: Option<PathBuf>,
    #[arg(long, value_delimiter = ',')]
    tokens: Vec<u32>,
}

/// Prints each position's logits as JSON.
pub fn print_logits(options: &LogitsOptions) -> Result<()> {
    let (checkpoint, len) = (Checkpoint::open(&options.model)?, options.tokens.len());
    let (architecture, mut batch) = (checkpoint.architecture(), Batch::default());
    let (adapters, record) = match &options.adapter {
        Some(folder) => (load_adapters(folder, architecture)?, Record::read(folder)?),
        None => (Adapters::new(architecture), None),
    };
    let weights = checkpoint.load(&record.map(|record| record.storage()).unwrap_or_default())?;
    batch.push_row(options.tokens.iter().map(|&token| (token, NO_TARGET)));
    let capacity = Capacity::new(len, len, 1).with_adapters(AdapterRoom::of(&adapters));
    let mut decoder = Decoder::new(architecture, Cpu::new(&weights, adapters));
    decoder.allocate(capacity)?;
    let vocabulary = architecture.dimensions().vocabulary;
    let mut logits = vec![0.0; len * vocabulary];
    decoder.logits(&batch, Outputs::AllTokens, &mut logits)?;
    println!("{}", serde_json::Value::from_iter(logits.chunks(vocabulary)));
    Ok(())
}
