#![doc = include_str!("../README.md")]

#[allow(unsafe_code)]
mod allocator;
mod conversions;
mod layers;
mod optimizers;
mod report;
#[cfg(feature = "trainer")]
mod runs;
#[cfg(feature = "trainer")]
mod synthetic;

use tightfit_quant_core::Random;

pub use allocator::{CountingAllocator, Usage};
pub use layers::{Comparison, Suite};
pub use report::{GpuRun, Process, Report, Row};
pub use tightfit_quant_core::{half, ndarray};

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[cfg(feature = "trainer")]
#[doc(hidden)]
pub mod internal {
    pub use crate::synthetic::{LlamaSizes, write_model, write_rows};
}

/// What the thread pool may allocate for itself during a case.
const POOL_BYTES: usize = 8192;

/// What to measure. Start from `Options::default()`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// Measures only the small cases.
    pub quick: bool,
    /// Measures these layers, and nothing else.
    pub suite: Option<Suite>,
    /// The program that is the `tightfit` command, and its first arguments. Without it, no whole run is measured.
    #[cfg(feature = "trainer")]
    pub command: Vec<std::ffi::OsString>,
    /// Measures only whole runs, on the GPU that this names as the command's `--device` does.
    #[cfg(feature = "trainer")]
    pub gpu: Option<String>,
}

/// Measures the cases that `options` select.
///
/// `allocator` must be the program's global allocator, and no other thread may allocate meanwhile.
///
/// # Errors
///
/// Fails if the threads cannot be started, a temporary file cannot be written, or a case cannot be run. An estimate
/// that is wrong is not an error: see [`Report::misses`].
pub fn measure_memory(allocator: &'static CountingAllocator, options: &Options) -> anyhow::Result<Report> {
    #[cfg(feature = "trainer")]
    if let Some(device) = &options.gpu {
        return Ok(Report { gpu_runs: runs::measure_on_gpu(allocator, options, device)?, ..Report::default() });
    }
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    // Each thread allocates when it first waits for work, which must not fall into a measurement.
    pool.broadcast(|_| rayon::yield_now());
    pool.install(|| {
        let mut report = Report::default();
        let suites = match &options.suite {
            Some(suite) => vec![suite.clone()],
            None => Suite::standard(options.quick),
        };
        for suite in suites {
            report.comparisons.extend(suite.compare(allocator)?);
            report.rows.extend(suite.measure(allocator)?);
        }
        if options.suite.is_none() {
            report.rows.extend(conversions::measure(allocator, options.quick)?);
            report.rows.extend(optimizers::measure(allocator, options.quick)?);
            #[cfg(feature = "trainer")]
            report.rows.extend(runs::measure(allocator, options)?);
        }
        Ok(report)
    })
}

/// Fills `out` with a tensor's values from position `start` on. They are cheap to make, and as large as real weights.
fn fill_random(random: Random, start: usize, out: &mut [f32]) -> anyhow::Result<()> {
    for (value, position) in out.iter_mut().zip(start as u64..) {
        *value = random_weight(random, position);
    }
    Ok(())
}

/// The value at `position` of a random tensor, from -1/32 to 1/32.
fn random_weight(random: Random, position: u64) -> f32 {
    (random.uniform(position) - 0.5) / 16.0
}
