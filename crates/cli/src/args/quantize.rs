//! The arguments of `quantize`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::internal::parse_size;
use tightfit_trainer::options::QuantizeOptions;

use super::base::BaseArgs;
use super::model::HubArgs;
use super::reading::ReadingArgs;
use super::resources::ThreadArgs;
use super::values::parse_non_zero;

#[derive(Args)]
pub struct QuantizeArgs {
    /// A Hugging Face id or a model's folder
    model: String,
    /// The folder for the quantized model
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Write into --out even if it is not empty
    #[arg(long)]
    overwrite: bool,
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    budget: Option<usize>,
    /// Choose codes and scales to keep the model's outputs close on this data
    #[arg(long, value_name = "FILE")]
    calibrate: Option<PathBuf>,
    /// Use about this many of its tokens, in rows spread over the file
    #[arg(long, value_name = "N", default_value_t = QuantizeOptions::default().calibration_tokens, requires = "calibrate", value_parser = parse_non_zero)]
    calibration_tokens: usize,
    /// The most tokens in one of its rows
    #[arg(long, value_name = "N", default_value_t = QuantizeOptions::default().seq_len, requires = "calibrate")]
    seq_len: usize,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    base: BaseArgs,
    #[command(flatten)]
    threads: ThreadArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl From<QuantizeArgs> for QuantizeOptions {
    fn from(args: QuantizeArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model;
        options.out = args.out;
        options.overwrite = args.overwrite;
        options.budget = args.budget;
        options.calibrate = args.calibrate;
        options.calibration_tokens = args.calibration_tokens;
        options.seq_len = args.seq_len;
        options.revision = args.hub.revision;
        options.base = args.base.into();
        options.threads = args.threads.count();
        options.reading = args.reading.into();
        options
    }
}
