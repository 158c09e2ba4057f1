//! Writes a large model with random weights, so that measuring one takes no download.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tightfit_bench::internal::{write_model, write_rows};
use tightfit_model::Outline;

#[derive(clap::Args)]
pub struct Options {
    /// A built-in model, such as Llama-3.1-8B
    model: String,
    /// A new folder. It also gets `rows.jsonl`, whose first row has --tokens tokens
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The length of the longest row
    #[arg(long, default_value_t = 512)]
    tokens: u16,
}

pub fn run(options: &Options) -> Result<()> {
    let unknown = || format!("{} is not built in. See `tightfit plan --list-models`", options.model);
    let (id, config) = Outline::built_in_config(&options.model).with_context(unknown)?;
    // A model that tightfit cannot run is refused before anything is written.
    tightfit_model::Architecture::from_config(&config, id.as_ref())?;
    ensure!(!options.out.exists(), "{} already exists. Choose another --out", options.out.display());
    write_model(&options.out, &config.into(), 0)?;
    write_rows(&options.out.join("rows.jsonl"), 4, options.tokens.into())
}
