//! The options of `data`.

use std::path::PathBuf;

use clap::Args;

use super::HubOptions;
use super::job::Threads;
use super::reading::ReadingOptions;

#[derive(Args)]
pub struct DataOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run. No weights are downloaded
    pub model: String,
    /// JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, or a folder. May be repeated
    #[arg(long, value_name = "FILE", required = true)]
    pub data: Vec<PathBuf>,
    /// The most tokens in a row [default: rows stay whole]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    /// How many rows to show
    #[arg(long, value_name = "N", default_value_t = 3)]
    pub rows: usize,
    #[command(flatten)]
    pub hub: HubOptions,
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub reading: ReadingOptions,
}
