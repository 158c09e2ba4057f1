//! Checks our files and results against transformers, PEFT, llama.cpp and Ollama, with the scripts in `tools/`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use tightfit_model::Checkpoint;
use tightfit_model::internal::Storage;
use tightfit_trainer::Record;
use tightfit_trainer::internal::{load_adapters, stored_table_changes};
use tightfit_transformer::internal::{AdapterRoom, Adapters, Batch, Capacity, Cpu, Decoder, NO_TARGET, Outputs};

use crate::peers;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the checks whose names contain this
    filter: Option<String>,
    /// Leave out the slow checks, which train or quantize a real model
    #[arg(long)]
    quick: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let mut command = peers::python("check_interop.py")?;
    command.arg("--xtask").arg(std::env::current_exe()?);
    command.arg("--llama-cpp").arg(peers::llama_cpp()?).arg("--ollama").arg(peers::ollama()?).args(&options.filter);
    command.args(options.quick.then_some("--quick"));
    ensure!(command.status()?.success(), "a check failed");
    Ok(())
}

#[derive(clap::Args)]
pub struct LogitsOptions {
    /// The model's folder, or its GGUF file
    model: PathBuf,
    /// The folder of an adapter to apply
    #[arg(long)]
    adapter: Option<PathBuf>,
    /// The token ids of one row
    #[arg(long, value_delimiter = ',')]
    tokens: Vec<u32>,
}

/// Prints each position's logits as JSON.
pub fn print_logits(options: &LogitsOptions) -> Result<()> {
    let mut checkpoint = Checkpoint::open(&options.model)?;
    if let Some(folder) = &options.adapter {
        let changes = stored_table_changes(folder, checkpoint.architecture())?;
        checkpoint = checkpoint.with_tables(&changes)?;
    }
    let architecture = checkpoint.architecture();
    let mut adapters = Adapters::new(architecture);
    let mut storage = Storage::default();
    if let Some(folder) = &options.adapter {
        adapters = load_adapters(folder, architecture)?;
        // The base is loaded in the formats that the adapter was trained on.
        if let Some(record) = Record::read(folder)? {
            storage = record.storage();
        }
    }
    let weights = checkpoint.load(&storage)?;

    let len = options.tokens.len();
    let mut batch = Batch::default();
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
