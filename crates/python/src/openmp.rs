//! Running rayon's work on PyTorch's OpenMP threads. Those spin for milliseconds after each operation, so threads of our
//! own would have to fight them for the cores.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::{ThreadBuilder, ThreadPoolBuildError, ThreadPoolBuilder};

/// The type of `GOMP_parallel`, which runs `function(argument)` on each of `threads` threads and waits for them all.
type GompParallel = unsafe extern "C" fn(
    function: unsafe extern "C" fn(*mut c_void),
    argument: *mut c_void,
    threads: c_uint,
    flags: c_uint,
);

/// The workers of a rayon pool that no thread has started yet.
type WorkerQueue = Mutex<Vec<ThreadBuilder>>;

/// An OpenMP runtime that is loaded in this process.
#[derive(Clone, Copy)]
pub struct OpenMp {
    parallel: GompParallel,
}

/// Whether this is the process that first called this function, which the module does when it is imported. In a forked
/// process, OpenMP would wait for threads that are gone.
pub fn is_first_process() -> bool {
    static FIRST: OnceLock<u32> = OnceLock::new();
    *FIRST.get_or_init(std::process::id) == std::process::id()
}

#[cfg(target_os = "linux")]
fn look_up_gomp_parallel() -> Option<GompParallel> {
    // SAFETY: the name is a C string. Every OpenMP runtime gives that symbol this type, and null becomes `None`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr())) }
}

#[cfg(not(target_os = "linux"))]
fn look_up_gomp_parallel() -> Option<GompParallel> {
    None
}

/// Each of OpenMP's threads runs this, and so becomes one of rayon's workers. If OpenMP grants fewer threads than were
/// asked for, the first workers do all of the work, and the others end as soon as they start.
///
/// # Safety
/// `queue` must point to a [`WorkerQueue`] that outlives the call.
unsafe extern "C" fn run_workers(queue: *mut c_void) {
    // SAFETY: the caller promises that this is a live `WorkerQueue`, and it is only shared.
    let queue = unsafe { &*queue.cast::<WorkerQueue>() };
    // The closure releases the lock before the worker runs.
    let next_worker = || queue.lock().unwrap_or_else(PoisonError::into_inner).pop();
    while let Some(worker) = next_worker() {
        worker.run();
    }
}

impl OpenMp {
    /// Finds the runtime that PyTorch has loaded, if this thread can use it.
    pub fn find() -> Option<Self> {
        static FOUND: OnceLock<Option<GompParallel>> = OnceLock::new();
        let parallel = (*FOUND.get_or_init(look_up_gomp_parallel))?;
        // This thread would become a worker, and it cannot be one of two pools.
        let is_in_a_pool = rayon::current_thread_index().is_some();
        if is_in_a_pool || !is_first_process() {
            return None;
        }
        Some(Self { parallel })
    }

    /// Runs `work` in a rayon pool that lasts for one of OpenMP's parallel regions.
    ///
    /// # Errors
    /// If rayon cannot build the pool.
    pub fn install<T: Send>(self, threads: usize, work: impl FnOnce() -> T + Send) -> Result<T, ThreadPoolBuildError> {
        // The pool's workers are collected here instead of being given threads.
        let mut workers = Vec::with_capacity(threads);
        let collect = |worker| {
            workers.push(worker);
            Ok(())
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads).spawn_handler(collect).build()?;

        let mut result = None;
        let job: Box<dyn FnOnce() + Send + '_> = Box::new(|| result = Some(catch_unwind(AssertUnwindSafe(work))));
        // SAFETY: this only extends the job's lifetime. Only the workers can run the job, they end only after it has, and
        // the parallel region below waits for them, so what the job borrows outlives it.
        let job = unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(job) };
        pool.spawn(job);
        // Dropping the pool tells its workers to end once the job is done.
        drop(pool);

        let queue: WorkerQueue = Mutex::new(workers);
        // SAFETY: the argument is the `WorkerQueue` that `run_workers` expects, and the call returns only once every
        // thread has left that function.
        unsafe { (self.parallel)(run_workers, (&raw const queue).cast_mut().cast(), threads as c_uint, 0) };
        match result.expect("the workers ran the job") {
            Ok(value) => Ok(value),
            Err(panic) => resume_unwind(panic),
        }
    }
}
