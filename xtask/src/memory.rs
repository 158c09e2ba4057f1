//! Checks the memory estimates against real allocations.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tightfit_bench::{CountingAllocator, Suite, measure_memory};

#[derive(clap::Args)]
pub struct Options {
    /// Only the small cases
    #[arg(long)]
    quick: bool,
    /// Only these layers, each as outputs by inputs with an optional count: 8x4096x1024,512x4096
    #[arg(long, value_name = "LIST")]
    shapes: Option<String>,
    /// The rank of their adapters
    #[arg(long, default_value_t = 16, requires = "shapes")]
    rank: usize,
    /// Instead, check whole runs on a GPU: gpu, or an adapter's number
    #[arg(long, value_name = "DEVICE", conflicts_with_all = ["shapes", "svg"])]
    device: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Also draw the last table
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options, allocator: &'static CountingAllocator) -> Result<()> {
    let mut cases = tightfit_bench::Options::default();
    cases.quick = options.quick;
    cases.gpu = options.device.clone().filter(|device| device != "cpu");
    if let Some(shapes) = &options.shapes {
        cases.suite = Some(Suite::new(shapes, options.rank)?);
    }
    cases.command = vec![std::env::current_exe()?.into(), "tightfit".into()];
    let report = measure_memory(allocator, &cases)?;
    if options.json {
        println!("{}", serde_json::to_string(&report)?);
    } else if options.markdown {
        println!("{}", report.to_markdown());
    } else {
        println!("{report}");
    }
    if let Some(path) = &options.svg {
        std::fs::write(path, report.to_svg()).with_context(|| format!("cannot write {}", path.display()))?;
    }
    ensure!(report.misses() == 0, "an estimate missed");
    Ok(())
}
