//! Rayon's work on PyTorch's OpenMP threads. Those spin for milliseconds after each operation, so threads of our own
//! would have to fight them for the cores.
#![allow(unsafe_code)]

use std::ffi::{c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};

use rayon::{ThreadBuilder, ThreadPoolBuildError, ThreadPoolBuilder};

/// `GOMP_parallel`: the function, its argument, the number of threads, and flags.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type Waiting = Mutex<Vec<ThreadBuilder>>;

#[derive(Clone, Copy)]
pub struct OpenMp(Parallel);

/// Whether this is the process that first asked. In a forked one, OpenMP would wait for threads that are gone.
pub fn is_first_process() -> bool {
    static FIRST: OnceLock<u32> = OnceLock::new();
    *FIRST.get_or_init(std::process::id) == std::process::id()
}

#[cfg(target_os = "linux")]
fn look_up() -> Option<Parallel> {
    // SAFETY: the name is a C string. Every OpenMP runtime gives that symbol this type, and null becomes `None`.
    unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"GOMP_parallel".as_ptr())) }
}

#[cfg(not(target_os = "linux"))]
fn look_up() -> Option<Parallel> {
    None
}

/// If OpenMP grants fewer threads than were asked for, the first workers do it all and the others end at once.
unsafe extern "C" fn run_workers(waiting: *mut c_void) {
    // SAFETY: `install` passes a `Waiting` that outlives the parallel region.
    let waiting = unsafe { &*waiting.cast::<Waiting>() };
    let next = || waiting.lock().unwrap_or_else(PoisonError::into_inner).pop();
    std::iter::from_fn(next).for_each(ThreadBuilder::run);
}

impl OpenMp {
    /// The runtime that PyTorch has loaded, if this thread can use it.
    pub fn find() -> Option<Self> {
        static FOUND: OnceLock<Option<Parallel>> = OnceLock::new();
        let is_usable = is_first_process() && rayon::current_thread_index().is_none();
        FOUND.get_or_init(look_up).filter(|_| is_usable).map(Self)
    }

    /// Runs `work` in a pool that lasts for one parallel region.
    pub fn install<T: Send>(self, threads: usize, work: impl FnOnce() -> T + Send) -> Result<T, ThreadPoolBuildError> {
        let (mut workers, mut result) = (Vec::with_capacity(threads), None);
        let keep = |worker| {
            workers.push(worker);
            Ok(())
        };
        let pool = ThreadPoolBuilder::new().num_threads(threads).spawn_handler(keep).build()?;
        let job: Box<dyn FnOnce() + Send + '_> = Box::new(|| result = Some(catch_unwind(AssertUnwindSafe(work))));
        // SAFETY: only the workers can run the job, they end only after it has, and the region below waits for them.
        pool.spawn(unsafe { std::mem::transmute::<Box<dyn FnOnce() + Send + '_>, Box<dyn FnOnce() + Send>>(job) });
        drop(pool);
        let waiting: Waiting = Mutex::new(workers);
        // SAFETY: the argument is what `run_workers` expects, and the call returns once every thread has left it.
        unsafe { self.0(run_workers, (&raw const waiting).cast_mut().cast(), threads as c_uint, 0) };
        Ok(result.expect("the workers ran the job").unwrap_or_else(|panic| resume_unwind(panic)))
    }
}
