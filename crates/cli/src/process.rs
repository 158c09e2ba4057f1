//! The process's own memory, which the planner's footprints leave out.

use std::path::Path;

use tightfit_planner::{Ceiling, Outline, Phase, Planner};

use crate::Refusal;
use crate::terminal::bytes;

/// The program's code, its libraries, and what the allocator keeps after tokenizing and downloading.
const PROGRAM_BYTES: usize = 24 << 20;
/// Code that first runs, and so first becomes resident, after the plan is made.
const LATER_BYTES: usize = 4 << 20;
/// Linux sums its per-core counts of pages lazily, so two readings of one peak can differ.
const READING_ERROR_BYTES: usize = 1 << 20;
/// A thread's stack and its share of the allocator.
const THREAD_BYTES: usize = 512 << 10;
/// A tensor's larger buffers are rounded up to whole pages.
const TENSOR_BYTES: usize = 12 << 10;
/// What reading `tokenizer.json` takes at its peak, for each token of the vocabulary.
const TOKENIZER_BYTES_PER_TOKEN: usize = 1500;
/// What is kept of each token, to turn answers into text.
const VOCABULARY_BYTES_PER_TOKEN: usize = 16;
/// A thread's text in progress and its cache of words.
const TOKENIZER_BYTES_PER_THREAD: usize = 4 << 20;

/// What a command may use.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub ceiling: &'a Ceiling,
    pub threads: usize,
}

/// Refuses to load the tokenizer in a model's folder if that alone would exceed the ceiling.
pub fn require_room_for_tokenizer(_folder: &Path, model: &Outline, limits: Limits<'_>) -> Result<(), Refusal> {
    let resident = resident_bytes().unwrap_or(PROGRAM_BYTES);
    let needed = resident + tokenizer_bytes(model, 0);
    // A ceiling that is passed already cannot be kept, and the whole plan says more than this would.
    if needed <= limits.ceiling.bytes || resident > limits.ceiling.bytes {
        return Ok(());
    }
    Err(Refusal::will_not_fit(format!(
        "reading the tokenizer needs {}, but the run may use {} ({})",
        bytes(needed + limits.threads * TOKENIZER_BYTES_PER_THREAD),
        bytes(limits.ceiling.bytes),
        limits.ceiling.source
    )))
}

/// Adds bounds for a process that has not started. `host_bytes` are those of an interpreter that it runs in.
pub fn before_start(planner: Planner<'_>, threads: usize, host_bytes: usize) -> Planner<'_> {
    planner
        .with_component_of("tokenizer", move |model| tokenizer_bytes(model, threads), Some(Phase::Prepare))
        .with_component_of(
            "process",
            move |model| host_bytes + PROGRAM_BYTES + vocabulary_bytes(model) + overhead_to_come(model, threads),
            None,
        )
}

/// Adds bounds for this process, which has tokenized its data. `held` are its bytes that the plan counts already.
pub fn from_now<'a>(planner: Planner<'a>, model: &Outline, threads: usize, held: usize) -> Planner<'a> {
    release_free_memory();
    // Without a reading, the allocator may have kept everything that the process ever used.
    let resident = resident_bytes().unwrap_or(held + PROGRAM_BYTES);
    let overhead = resident.saturating_sub(held) + overhead_to_come(model, threads);
    // Tokenizing is over, so its peak is known.
    let tokenizer = match peak_resident_bytes() {
        Some(peak) => (peak + READING_ERROR_BYTES).saturating_sub(held + overhead),
        None => tokenizer_bytes(model, threads),
    };
    planner.with_component("tokenizer", tokenizer, Some(Phase::Prepare)).with_component("process", overhead, None)
}

fn overhead_to_come(model: &Outline, threads: usize) -> usize {
    // One more thread reads streamed weights.
    LATER_BYTES + (threads + 1) * THREAD_BYTES + model.tensors().len() * TENSOR_BYTES
}

fn vocabulary_bytes(model: &Outline) -> usize {
    model.dimensions().map_or(0, |sizes| sizes.vocabulary * VOCABULARY_BYTES_PER_TOKEN)
}

fn tokenizer_bytes(model: &Outline, threads: usize) -> usize {
    model
        .dimensions()
        .map_or(0, |sizes| sizes.vocabulary * TOKENIZER_BYTES_PER_TOKEN + threads * TOKENIZER_BYTES_PER_THREAD)
}

fn status_bytes(key: &str) -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: usize = status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

/// What the process holds now or, where that cannot be read, its peak.
pub fn resident_bytes() -> Option<usize> {
    status_bytes("VmRSS:").or_else(peak_resident_bytes)
}

/// The most memory that the process has held. On Linux `getrusage` would include the parent's, from before the exec.
pub fn peak_resident_bytes() -> Option<usize> {
    status_bytes("VmHWM:").or_else(peak_from_system)
}

#[cfg(unix)]
#[allow(unsafe_code)]
fn peak_from_system() -> Option<usize> {
    let mut usage = std::mem::MaybeUninit::<libc::rusage>::uninit();
    // SAFETY: the pointer is to room for one `rusage`, which is read only if the call reports having filled it.
    let usage = unsafe { (libc::getrusage(libc::RUSAGE_SELF, usage.as_mut_ptr()) == 0).then(|| usage.assume_init()) }?;
    Some(usage.ru_maxrss as usize * if cfg!(target_vendor = "apple") { 1 } else { 1024 })
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn peak_from_system() -> Option<usize> {
    use windows_sys::Win32::System::ProcessStatus::{K32GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
    use windows_sys::Win32::System::Threading::GetCurrentProcess;

    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: a process's own handle is always valid, and the size is that of what the pointer refers to.
    let filled = unsafe {
        K32GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size_of::<PROCESS_MEMORY_COUNTERS>() as u32)
    };
    (filled != 0).then_some(counters.PeakWorkingSetSize)
}

#[cfg(not(any(unix, windows)))]
fn peak_from_system() -> Option<usize> {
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
