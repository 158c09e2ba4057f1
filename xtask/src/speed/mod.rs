//! Our speed against the machine's limits and against peers, in one sitting. Each figure is a median.

mod answers;
mod generation;
mod gguf;
mod gpu;
mod kernels;
mod machine;
mod mixers;
mod pairs;
mod pytorch;
mod rounds;
mod streaming;
mod tasks;
mod training;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ValueEnum, value_parser};
use tightfit_quant_core::Isa;
use tightfit_trainer::options::Device;

/// The model that whole runs are timed on.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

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
    /// Run only this part. All but the first two download SmolLM2-135M-Instruct
    #[arg(long)]
    only: Option<Part>,
    /// Instead, time a step with streamed and with resident weights, on a folder from make-model
    #[arg(long, value_name = "DIR", conflicts_with_all = ["only", "peers"])]
    streaming: Option<PathBuf>,
    /// Instead, time QLoRA in each precision, on a folder from make-model
    #[arg(long, value_name = "DIR", conflicts_with_all = ["only", "peers", "streaming"])]
    precisions: Option<PathBuf>,
    /// Instead, time the kernels and a step on a GPU against its own limits: gpu, or an adapter's number
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["peers", "streaming", "precisions"])]
    device: Option<Device>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Kernels,
    /// Layers with Gated DeltaNet against layers with attention
    Mixers,
    Training,
    /// Training on GGUF files against NF4
    Gguf,
    /// DPO against supervised training and, with --peers, against TRL
    Pairs,
    /// Each phase's tasks and serial share on 64 threads, and the speed on many threads against one
    Tasks,
    Generation,
    /// Answering many rows, one at a time and side by side
    Answers,
    /// Our layers and optimizer inside PyTorch. It always runs the peers
    Pytorch,
}

pub fn run(options: &Options) -> Result<()> {
    match options.device {
        None | Some(Device::Cpu) => {}
        Some(Device::Number(number)) => return gpu::run(number, options),
        Some(_) => return gpu::run(0, options),
    }
    let isa = Isa::current();
    println!("{} threads, {}: memory {:.0} GB/s", rayon::current_num_threads(), isa.name(), machine::bandwidth());
    for precision in isa.precisions() {
        println!("Peak in {precision}: {:.0} GOP/s", machine::median_peak(precision, 41));
    }
    println!();
    if let Some(model) = &options.streaming {
        return streaming::run(model, options.rounds);
    }
    let folder = tempfile::tempdir()?;
    if let Some(model) = &options.precisions {
        return training::compare_precisions(model, options, folder.path());
    }
    let is_wanted = |part| options.only.is_none_or(|only| only == part);
    if is_wanted(Part::Kernels) {
        kernels::run(options.peers)?;
    }
    if is_wanted(Part::Mixers) {
        mixers::run(options, folder.path())?;
    }
    if is_wanted(Part::Training) {
        training::run(options, folder.path())?;
    }
    if is_wanted(Part::Gguf) {
        gguf::run(options, folder.path())?;
    }
    if is_wanted(Part::Pairs) {
        pairs::run(options, folder.path())?;
    }
    if is_wanted(Part::Tasks) {
        tasks::run(options, folder.path())?;
    }
    if is_wanted(Part::Generation) {
        generation::run(options, folder.path())?;
    }
    if is_wanted(Part::Answers) {
        answers::run(options, folder.path())?;
    }
    if options.only == Some(Part::Pytorch) || (options.peers && is_wanted(Part::Pytorch)) {
        pytorch::run(options, folder.path())?;
    }
    Ok(())
}
