//! Development tasks, run as `cargo xtask`.

mod chart;
mod interop;
mod make_model;
mod measure;
mod memory;
mod moments;
mod peers;
mod perplexity;
mod python;
mod rates;
mod speed;
mod training;

use clap::Parser;
use tightfit_bench::CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Count real allocations against their estimates; fails on a miss
    BenchMemory(memory::Options),
    /// Time the NF4 product, training and generation against the machine's limits, and against peers
    BenchSpeed(speed::Options),
    /// Time packing, decoding and multiplying in every format, and the optimizer's step, on 4096x4096 values
    BenchRates,
    /// Compare the perplexity of generation in int8 with that in f32
    BenchPerplexity(perplexity::Options),
    /// Compare the steps of each format of moments with those of 32-bit Adam
    BenchMoments,
    /// Train with 4-bit and with 32-bit moments, and plot the held-out loss
    BenchTraining(training::Options),
    /// Write a model with a built-in Llama model's shapes and random weights, and data for it
    MakeModel(make_model::Options),
    /// Check results and files against transformers, PEFT, llama.cpp and Ollama, installing them if need be
    Interop(interop::Options),
    /// Build the Python wheel, and test it with and without PyTorch
    TestPython(python::Options),
    /// Print a model's logits, for the checks of `interop`
    #[command(hide = true)]
    Logits(interop::LogitsOptions),
    /// Run the `tightfit` command, for the benchmarks that need it in a process of its own
    #[command(hide = true)]
    Tightfit {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<std::ffi::OsString>,
    },
}

fn main() -> anyhow::Result<()> {
    let pool = || rayon::ThreadPoolBuilder::new().build();
    match Task::parse() {
        Task::BenchMemory(options) => memory::run(&options, &ALLOCATOR),
        Task::BenchSpeed(options) => pool()?.install(|| speed::run(&options)),
        Task::Interop(options) => interop::run(&options),
        Task::TestPython(options) => python::test(&options),
        Task::Logits(options) => interop::print_logits(&options),
        Task::BenchRates => pool()?.install(rates::run),
        Task::BenchPerplexity(options) => pool()?.install(|| perplexity::run(&options)),
        Task::BenchMoments => pool()?.install(moments::run),
        Task::BenchTraining(options) => pool()?.install(|| training::run(&options)),
        Task::MakeModel(options) => make_model::run(&options),
        Task::Tightfit { arguments } => {
            let exit_code = tightfit::run(["tightfit".into()].into_iter().chain(arguments));
            std::process::exit(exit_code.into())
        }
    }
}
