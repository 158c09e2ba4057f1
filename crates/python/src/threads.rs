//! The threads that do the work.

use std::cell::RefCell;

use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuildError, ThreadPoolBuilder};
use tightfit_quant_core::Scratch;

use crate::invalid;
use crate::openmp::OpenMp;

struct Workers {
    /// Made only if PyTorch's threads cannot be used.
    pool: Option<ThreadPool>,
    scratch: Scratch,
    /// The process that started them, and the count that was asked for.
    key: (u32, usize),
}

thread_local! {
    static WORKERS: RefCell<Option<Workers>> = const { RefCell::new(None) };
}

impl Workers {
    fn run<T: Send>(&mut self, work: impl FnOnce(&mut Scratch) -> T + Send) -> Result<T, ThreadPoolBuildError> {
        let threads = self.key.1;
        if let Some(openmp) = (threads > 1).then(OpenMp::find).flatten() {
            return openmp.install(threads, || work(&mut self.scratch));
        }
        let pool = self.pool.take().map_or_else(|| ThreadPoolBuilder::new().num_threads(threads).build(), Ok)?;
        Ok(self.pool.insert(pool).install(|| work(&mut self.scratch)))
    }
}

/// Runs `work` without the GIL on PyTorch's number of `threads`, or on one for each core if that is 0.
pub fn detached<T: Send, E: ToString + Send>(
    py: Python<'_>,
    threads: usize,
    work: impl FnOnce(&mut Scratch) -> Result<T, E> + Send,
) -> PyResult<T> {
    let key = (std::process::id(), threads);
    let mut workers = match WORKERS.take() {
        Some(workers) if workers.key == key => workers,
        other => {
            // A forked process has none of its parent's threads, and must not touch their locks.
            std::mem::forget(other.filter(|workers| workers.key.0 != key.0));
            let pool = (threads == 0).then(|| ThreadPoolBuilder::new().build()).transpose().map_err(invalid)?;
            let scratch = Scratch::new(pool.as_ref().map_or(threads, ThreadPool::current_num_threads));
            Workers { pool, scratch, key }
        }
    };
    let result = py.detach(|| workers.run(work));
    WORKERS.set(Some(workers));
    result.map_err(invalid)?.map_err(invalid)
}
