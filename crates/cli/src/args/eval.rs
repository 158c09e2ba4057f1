//! The arguments of `eval`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::EvalOptions;

use super::model::{ModelArgs, RunArgs};
use super::reading::ReadingArgs;
use super::values::parse_non_zero;

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, or a folder. May be repeated
    /// [default: the rows that the run held out with --eval-split]
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Take only those held-out rows from --data, which is the training data in another place
    #[arg(long)]
    held_out: bool,
    /// Write the held-out rows to this JSONL, JSON, CSV or TSV file
    #[arg(long, value_name = "FILE")]
    save_rows: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long, requires = "save_rows")]
    overwrite: bool,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    eval_rows: Option<usize>,
    /// The most tokens in a row [default: rows stay whole]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// Do not generate answers to measure exact match
    #[arg(long)]
    no_accuracy: bool,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    reading: ReadingArgs,
}

impl From<EvalArgs> for EvalOptions {
    fn from(args: EvalArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model.into();
        options.data = args.data;
        options.held_out = args.held_out;
        options.save_rows = args.save_rows;
        options.overwrite = args.overwrite;
        options.eval_rows = args.eval_rows;
        options.seq_len = args.seq_len;
        options.no_accuracy = args.no_accuracy;
        options.run = args.run.into();
        options.reading = args.reading.into();
        options
    }
}
