//! Development tasks, run as `cargo xtask`.

use std::process::ExitCode;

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
}

fn main() -> anyhow::Result<ExitCode> {
    match Task::parse() {
        Task::BenchMemory { quick, json } => {
            let report = tightfit_bench::measure_memory(&ALLOCATOR, if quick { Scale::Quick } else { Scale::Full })?;
            println!("{}", if json { serde_json::to_string(&report)? } else { report.to_string() });
            Ok(if report.misses() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
    }
}
