//! The arguments of `data`.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::DataOptions;

use super::model::HubArgs;
use super::objective::ObjectiveArgs;
use super::reading::ReadingArgs;
use super::resources::ThreadArgs;

#[derive(Args)]
pub struct DataArgs {
    /// A Hugging Face id, a model's folder, or the output of a training run. No weights are downloaded
    model: String,
    /// JSONL, JSON, CSV, TSV, Parquet, a spreadsheet, plain text in a .txt file, a folder, or a Hugging Face id. May be repeated
    #[arg(long, value_name = "FILE", required = true)]
    data: Vec<PathBuf>,
    /// The most tokens in a row [default: rows stay whole]
    #[arg(long, value_name = "N")]
    seq_len: Option<usize>,
    /// How many rows to show
    #[arg(long, value_name = "N", default_value_t = DataOptions::default().rows)]
    rows: usize,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    threads: ThreadArgs,
    #[command(flatten)]
    reading: ReadingArgs,
    #[command(flatten)]
    loss: ObjectiveArgs,
}

impl From<DataArgs> for DataOptions {
    fn from(args: DataArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model;
        options.data = args.data;
        options.seq_len = args.seq_len;
        options.rows = args.rows;
        options.revision = args.hub.revision;
        options.threads = args.threads.count();
        options.loss = args.loss.into();
        options.reading = args.reading.into();
        options
    }
}
