#![doc = include_str!("../README.md")]

#[allow(unsafe_code)]
mod allocator;
mod layers;
mod optimizers;
mod report;
#[cfg(feature = "trainer")]
mod runs;
#[cfg(feature = "trainer")]
#[doc(hidden)]
pub mod synthetic;

pub use allocator::{CountingAllocator, Usage};
pub use report::{Report, Row};

/// How much to measure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scale {
    /// Small cases, for a few seconds.
    Quick,
    /// Large ones too.
    Full,
}

/// Measures every case. `allocator` must be the program's global one, and nothing else may allocate meanwhile.
pub fn measure_memory(allocator: &'static CountingAllocator, scale: Scale) -> anyhow::Result<Report> {
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    // Each thread's first wait for work allocates.
    pool.broadcast(|_| rayon::yield_now());
    pool.install(|| {
        let mut rows = layers::measure(allocator, scale)?;
        rows.extend(optimizers::measure(allocator, scale)?);
        #[cfg(feature = "trainer")]
        rows.extend(runs::measure(allocator, scale)?);
        Ok(Report { rows })
    })
}
