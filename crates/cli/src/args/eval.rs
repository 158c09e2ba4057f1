//! The arguments of `eval`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::EvalOptions;

use super::accuracy::AccuracyArgs;
use super::model::{ModelArgs, RunArgs};
use super::objective::ObjectiveArgs;
use super::reading::ReadingArgs;
use super::values::parse_non_zero;

#[derive(Args)]
pub struct EvalArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// More models to set beside it. `base` stands for the runs' base
    others: Vec<PathBuf>,
    /// JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, a folder, or a Hugging Face id. May be repeated
    /// [default: the rows that the run held out with --eval-split]
    #[arg(long, value_name = "FILE")]
    data: Vec<PathBuf>,
    /// Take only those held-out rows from --data, which is the training data in another place
    #[arg(long)]
    held_out: bool,
    /// Write the held-out rows to this JSONL, JSON, CSV or TSV file
    #[arg(long, value_name = "FILE")]
    save_rows: Option<PathBuf>,
    /// Write every row to such a file, with the model's answer and whether that is right
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace those files if they exist
    #[arg(long)]
    overwrite: bool,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N", value_parser = parse_non_zero)]
    eval_rows: Option<usize>,
    /// The most tokens in a row [default: rows stay whole]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    answers: AccuracyArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    loss: ObjectiveArgs,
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
        options.others = args.others;
        options.out = args.out;
        options.answers = args.answers.into();
        options.loss = args.loss.into();
        options.run = args.run.into();
        options.reading = args.reading.into();
        options
    }
}
