//! The options of `quantize`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tightfit_planner::Job;

use super::HubOptions;
use super::job::{BaseOptions, Threads, size};
use super::reading::ReadingOptions;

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
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub budget: Option<usize>,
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
    pub hub: HubOptions,
    #[command(flatten)]
    pub base: BaseOptions,
    #[command(flatten)]
    pub threads: Threads,
    #[command(flatten)]
    pub reading: ReadingOptions,
}
