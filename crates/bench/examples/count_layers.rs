//! Takes real steps with linear layers of the given shapes, such as `4x1024x1024,256x1024`, and compares the bytes that
//! were allocated with those that were estimated.

use tightfit_bench::{CountingAllocator, Options, Suite, measure_memory};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

fn main() -> anyhow::Result<()> {
    let mut options = Options::default();
    options.suite = Some(Suite::new(&std::env::args().nth(1).unwrap_or("2x1024x512".into()), 8)?);
    let report = measure_memory(&ALLOCATOR, &options)?;
    println!("{}", report.to_markdown());
    anyhow::ensure!(report.misses() == 0, "an estimate was missed");
    Ok(())
}
