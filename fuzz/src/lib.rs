//! Gives each of tightfit's parsers arbitrary bytes. A parser may refuse them, but must not panic or take much memory.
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

/// The most heap bytes that an input of a few kilobytes may cost.
const MAX_HEAP_BYTES: usize = 256 << 20;

/// Some related parsers, with a valid sample of each kind of file that they read.
///
/// An input's first byte chooses a sample, and its other bytes take the place of that sample's.
pub struct Target {
    samples: Vec<Sample>,
}

impl Target {
    /// The target with this name, which is one of [`NAMES`].
    pub fn named(name: &str) -> Option<Self> {
        targets::samples(name).map(|samples| Self { samples })
    }

    /// An input for each sample, which the parsers accept.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        let mut seeds = Vec::new();
        for (index, sample) in self.samples.iter().enumerate() {
            let mut seed = vec![u8::try_from(index).expect("one byte chooses the sample")];
            seed.extend(&sample.seed);
            seeds.push(seed);
        }
        seeds
    }

    /// Gives an input to its parser.
    ///
    /// # Errors
    /// If the parser refuses it, which is not a finding.
    ///
    /// # Panics
    /// If the parser panics, or takes too much memory.
    pub fn run(&self, input: &[u8]) -> anyhow::Result<()> {
        let Some((&choice, bytes)) = input.split_first() else { return Ok(()) };
        let sample = &self.samples[usize::from(choice) % self.samples.len()];
        let (result, usage) = ALLOCATOR.measure(|| sample.read(bytes));
        assert!(usage.peak_bytes <= MAX_HEAP_BYTES, "{} bytes of input took {}", input.len(), usage.peak_bytes);
        result
    }
}
