#![doc = include_str!("../README.md")]

#[allow(unsafe_code)]
mod allocator;
mod layers;
mod optimizers;
mod pipeline;
mod report;
#[cfg(feature = "trainer")]
mod runs;
#[cfg(feature = "trainer")]
#[doc(hidden)]
pub mod synthetic;

pub use allocator::{CountingAllocator, Usage};
pub use layers::{Comparison, Suite};
pub use report::{Process, Report, Row};
pub use tightfit_quant_core::{half, ndarray};

/// What the thread pool may allocate for itself during a case.
const POOL_BYTES: usize = 8192;

/// What to measure. Start from `Options::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Only the small cases, which take a few seconds.
    pub quick: bool,
    /// Measures these layers alone.
    pub suite: Option<Suite>,
    /// A program and its first arguments that run the `tightfit` command. Whole runs need it.
    #[cfg(feature = "trainer")]
    pub command: Vec<std::ffi::OsString>,
}

/// Measures every case. `allocator` must be the program's global one, and nothing else may allocate meanwhile.
pub fn measure_memory(allocator: &'static CountingAllocator, options: &Options) -> anyhow::Result<Report> {
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    // Each thread's first wait for work allocates.
    pool.broadcast(|_| rayon::yield_now());
    pool.install(|| {
        let mut report = Report::default();
        for suite in options.suite.clone().map_or_else(|| Suite::standard(options.quick), |suite| vec![suite]) {
            report.comparisons.extend(suite.compare(allocator)?);
            report.rows.extend(suite.measure(allocator)?);
        }
        if options.suite.is_none() {
            report.rows.extend(pipeline::measure(allocator, options.quick)?);
            report.rows.extend(optimizers::measure(allocator, options.quick)?);
            #[cfg(feature = "trainer")]
            report.rows.extend(runs::measure(allocator, options)?);
        }
        Ok(report)
    })
}

/// Values that are cheap to make and of the size of weights.
fn fill_random(random: tightfit_quant_core::Random, start: usize, out: &mut [f32]) -> anyhow::Result<()> {
    out.iter_mut().zip(start as u64..).for_each(|(value, at)| *value = (random.uniform(at) - 0.5) / 16.0);
    Ok(())
}
