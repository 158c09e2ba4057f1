//! The threads that do the work.

use std::cell::RefCell;

use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use tightfit_quant_core::Scratch;

use crate::invalid;

struct Workers {
    pool: ThreadPool,
    scratch: Scratch,
    /// The process that started them, and the count that was asked for.
    key: (u32, usize),
}

thread_local! {
    static WORKERS: RefCell<Option<Workers>> = const { RefCell::new(None) };
}

/// Runs `work` without the GIL on `threads`, or on one for each core if that is 0.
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
            let pool = ThreadPoolBuilder::new().num_threads(threads).build().map_err(invalid)?;
            Workers { scratch: Scratch::new(pool.current_num_threads()), pool, key }
        }
    };
    let result = py.detach(|| workers.pool.install(|| work(&mut workers.scratch)));
    WORKERS.set(Some(workers));
    result.map_err(invalid)
}
