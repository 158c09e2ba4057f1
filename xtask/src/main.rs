//! Development tasks, run as `cargo xtask`.

mod chart;
mod moments;
mod rates;
mod training;

use clap::Parser;
use tightfit_bench::{CountingAllocator, Scale};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Count real allocations against their estimates; fails on a miss
    BenchMemory {
        /// Only the small cases
        #[arg(long)]
        quick: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Time packing, decoding and multiplying in every format, and the optimizer's step, on 4096x4096 values
    BenchRates,
    /// Compare the steps of each format of moments with those of 32-bit Adam
    BenchMoments,
    /// Train with 4-bit and with 32-bit moments, and plot the held-out loss
    BenchTraining(training::Options),
}

fn main() -> anyhow::Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    match Task::parse() {
        Task::BenchMemory { quick, json } => {
            let report = tightfit_bench::measure_memory(&ALLOCATOR, if quick { Scale::Quick } else { Scale::Full })?;
            println!("{}", if json { serde_json::to_string(&report)? } else { report.to_string() });
            anyhow::ensure!(report.misses() == 0, "an estimate missed");
            Ok(())
        }
        Task::BenchRates => pool.install(rates::run),
        Task::BenchMoments => pool.install(moments::run),
        Task::BenchTraining(options) => pool.install(|| training::run(&options)),
    }
}
