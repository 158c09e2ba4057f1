//! The threads that do the work while the GIL is released.

use std::cell::RefCell;

use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tightfit_quant_core::Scratch;

use crate::invalid;
use crate::openmp::OpenMp;

/// The threads and scratch memory that a calling thread keeps from one call to the next.
struct Workers {
    /// This pool is made only if PyTorch's threads cannot be used.
    pool: Option<ThreadPool>,
    scratch: Scratch,
    /// The id of the process that made these workers.
    process: u32,
    /// The number of threads that was asked for. Zero stands for one on each core.
    threads: usize,
}

thread_local! {
    static WORKERS: RefCell<Option<Workers>> = const { RefCell::new(None) };
}

impl Workers {
    /// Takes the workers of this thread's last call if they suit this one, and otherwise makes new ones.
    fn take_or_new(threads: usize) -> Result<Self, ThreadPoolBuildError> {
        let process = std::process::id();
        match WORKERS.take() {
            // A forked process has none of its parent's threads, and must not touch their locks by dropping them.
            Some(inherited) if inherited.process != process => std::mem::forget(inherited),
            Some(workers) if workers.threads == threads => return Ok(workers),
            _ => {}
        }
        if threads > 0 {
            return Ok(Self { pool: None, scratch: Scratch::new(threads), process, threads });
        }
        let pool = ThreadPoolBuilder::new().build()?;
        let scratch = Scratch::new(pool.current_num_threads());
        Ok(Self { pool: Some(pool), scratch, process, threads })
    }

    fn run<T: Send>(&mut self, work: impl FnOnce(&mut Scratch) -> T + Send) -> Result<T, ThreadPoolBuildError> {
        if self.threads > 1
            && let Some(openmp) = OpenMp::find()
        {
            return openmp.install(self.threads, || work(&mut self.scratch));
        }
        let pool = match self.pool.take() {
            Some(pool) => pool,
            None => ThreadPoolBuilder::new().num_threads(self.threads).build()?,
        };
        let pool = self.pool.insert(pool);
        Ok(pool.install(|| work(&mut self.scratch)))
    }
}

/// Runs `work` without the GIL on this many `threads`, or on one for each core if that is 0.
///
/// # Errors
/// An error of `work`, or a failure to start the threads, becomes a `ValueError`.
pub fn without_gil<T: Send, E: ToString + Send>(
    py: Python<'_>,
    threads: usize,
    work: impl FnOnce(&mut Scratch) -> Result<T, E> + Send,
) -> PyResult<T> {
    let mut workers = Workers::take_or_new(threads).map_err(invalid)?;
    let started = py.detach(|| workers.run(work));
    WORKERS.set(Some(workers));
    let result = started.map_err(invalid)?;
    result.map_err(invalid)
}
