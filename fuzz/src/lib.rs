//! Gives each of tightfit's parsers any bytes. It may refuse them, but not panic or take much memory.
//!
//! `fuzz/run` drives the targets with libFuzzer, and this crate's test with seeded edits of their samples.

mod readers;
mod sample;
mod targets;

use tightfit_bench::CountingAllocator;

use sample::Sample;
pub use targets::NAMES;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::new();

/// The most heap that an input of a few kilobytes may cost.
const MOST_BYTES: usize = 256 << 20;

/// Some related parsers, with a good sample of each thing that they read.
pub struct Target(Vec<Sample>);

impl Target {
    /// One of [`NAMES`].
    pub fn named(name: &str) -> Option<Self> {
        targets::samples(name).map(Self)
    }

    /// Inputs that are accepted.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        (0..).zip(&self.0).map(|(number, sample)| [&[number], &sample.seed[..]].concat()).collect()
    }

    /// The first byte chooses a sample, and the others take its place. Returns why they were refused, if they were.
    pub fn run(&self, input: &[u8]) -> anyhow::Result<()> {
        let Some((&number, bytes)) = input.split_first() else { return Ok(()) };
        let (result, usage) = ALLOCATOR.measure(|| self.0[usize::from(number) % self.0.len()].read(bytes));
        assert!(usage.peak_bytes <= MOST_BYTES, "{} bytes of input took {}", input.len(), usage.peak_bytes);
        result
    }
}
