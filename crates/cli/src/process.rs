//! The process's own memory, which the planner's footprints leave out.

use tightfit_model::Architecture;

/// The program's code, its libraries, and what the allocator keeps after tokenizing and downloading.
const PROGRAM_BYTES: usize = 20 << 20;
/// Code that first runs, and so first becomes resident, after the plan is made.
const LATER_BYTES: usize = 4 << 20;
/// A thread's stack and its share of the allocator.
const THREAD_BYTES: usize = 512 << 10;
/// A tensor's larger buffers are rounded up to whole pages.
const TENSOR_BYTES: usize = 12 << 10;
/// What reading `tokenizer.json` takes at its peak, for each token of the vocabulary.
const TOKENIZER_BYTES_PER_TOKEN: usize = 1500;
/// A thread's text in progress and its cache of words.
const TOKENIZER_BYTES_PER_THREAD: usize = 4 << 20;

/// A bound for a process that has not started.
pub fn expected_overhead(architecture: &Architecture, threads: usize) -> usize {
    PROGRAM_BYTES + overhead_to_come(architecture, threads)
}

fn overhead_to_come(architecture: &Architecture, threads: usize) -> usize {
    LATER_BYTES + threads * THREAD_BYTES + architecture.tensors().len() * TENSOR_BYTES
}

/// A bound for this process from now on, given that `counted` of its bytes are in the plan already.
pub fn overhead_from_now(architecture: &Architecture, threads: usize, counted: usize) -> usize {
    release_free_memory();
    // Without a reading, the allocator may have kept everything that the process ever used.
    let resident = status_bytes("VmRSS:").or_else(peak_resident_bytes).unwrap_or(counted + PROGRAM_BYTES);
    resident.saturating_sub(counted) + overhead_to_come(architecture, threads)
}

pub fn expected_tokenizer_bytes(architecture: &Architecture, threads: usize) -> usize {
    architecture.dimensions().vocabulary * TOKENIZER_BYTES_PER_TOKEN + threads * TOKENIZER_BYTES_PER_THREAD
}

fn status_bytes(key: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: usize = status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

/// The most memory that the process has held. On Linux `getrusage` would include the parent's, from before the exec.
pub fn peak_resident_bytes() -> Option<usize> {
    status_bytes("VmHWM:").or_else(peak_from_getrusage)
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn peak_from_getrusage() -> Option<usize> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to room for one `rusage`, which is read only if the call reports having filled it.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_maxrss as usize * if cfg!(target_vendor = "apple") { 1 } else { 1024 })
}

#[cfg(not(unix))]
fn peak_from_getrusage() -> Option<usize> {
    None
}

/// Left alone, glibc learns to keep freed blocks of up to 32 MiB, and one phase's memory would linger into the next.
#[allow(unsafe_code)]
pub fn return_large_blocks() {
    // SAFETY: `mallopt` only sets a parameter of the allocator, under its own lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

#[allow(unsafe_code)]
fn release_free_memory() {
    // SAFETY: `malloc_trim` only gives back pages that hold no allocation, under the allocator's own lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
