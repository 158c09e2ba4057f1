//! Our speed against the machine's limits and against peers, in one sitting. Each figure is a median.

mod jobs;
mod kernels;
mod machine;
mod pytorch;
mod streaming;

use std::hint::black_box;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use tightfit_quant_core::Isa;

#[derive(clap::Args)]
pub struct Options {
    /// Also run PyTorch, bitsandbytes, PEFT, the gemm crate and llama.cpp, installing them if need be
    #[arg(long)]
    peers: bool,
    /// Rows with a question and an answer to train on, such as GSM8K's [default: made-up sums]
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// Updates in each training run
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    steps: u16,
    /// How often each run is repeated, in turn with the others
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u8).range(1..=80))]
    rounds: u8,
    /// Run only this part. All but the first download SmolLM2-135M-Instruct
    #[arg(long)]
    only: Option<Part>,
    /// Instead, time a step with streamed and with resident weights, on a folder from make-model
    #[arg(long, value_name = "DIR", conflicts_with_all = ["only", "peers"])]
    streaming: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Kernels,
    Training,
    Generation,
    /// Our layers and optimizer inside PyTorch. It always runs the peers
    Pytorch,
}

fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let started = Instant::now();
    black_box(work());
    started.elapsed().as_secs_f64()
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2].midpoint(values[(values.len() - 1) / 2])
}

fn ratio(value: f64) -> String {
    format!("{value:.*}×", if value < 10.0 { 2 } else { 0 })
}

pub fn run(options: &Options) -> Result<()> {
    let (peak, bandwidth) = (median((0..41).map(|_| machine::peak())), machine::bandwidth());
    let (threads, isa) = (rayon::current_num_threads(), Isa::current().name());
    println!("{threads} threads, {isa}: FMA peak {peak:.0} GFLOP/s, memory {bandwidth:.0} GB/s\n");
    if let Some(model) = &options.streaming {
        return streaming::run(model, options.rounds);
    }
    let (folder, is_wanted) = (tempfile::tempdir()?, |part| options.only.is_none_or(|only| only == part));
    if is_wanted(Part::Kernels) {
        kernels::run(options.peers)?;
    }
    if is_wanted(Part::Training) {
        jobs::training(options, folder.path())?;
    }
    if is_wanted(Part::Generation) {
        jobs::generation(options, folder.path())?;
    }
    if options.only == Some(Part::Pytorch) || options.peers && is_wanted(Part::Pytorch) {
        pytorch::run(options, folder.path())?;
    }
    Ok(())
}
