//! The process's own memory, which the planner's footprints leave out.

mod tokenizer;

use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use tightfit_planner::{Ceiling, Outline, Phase, Planner};

use crate::terminal::bytes;
use crate::{Refusal, report};

/// The least that is allowed for the program's code, its libraries, and what the allocator keeps after tokenizing and
/// downloading.
const LEAST_PROGRAM_BYTES: usize = 24 << 20;
/// How far the last two outweigh the code that no single command runs.
const BEYOND_CODE_BYTES: usize = 4 << 20;
/// Code that first runs, and so first becomes resident, after the plan is made.
const LATER_BYTES: usize = 4 << 20;
/// Linux sums its per-core counts of pages lazily, so two readings of one peak can differ.
const READING_ERROR_BYTES: usize = 1 << 20;
/// How much the process's own share, which each run reads afresh, varies from one run to the next.
pub const VARIATION_BYTES: usize = 2_000_000;
/// A thread's stack and its share of the allocator.
const THREAD_BYTES: usize = 512 << 10;
/// A tensor's larger buffers are rounded up to whole pages.
const TENSOR_BYTES: usize = 12 << 10;
/// What is kept of each token, to turn answers into text.
const VOCABULARY_BYTES_PER_TOKEN: usize = 16;
/// A thread's text in progress and its cache of words.
const TOKENIZER_BYTES_PER_THREAD: usize = 4 << 20;

/// The room that was required for this process's tokenizer. A plan counts at least that, or else a budget that it
/// names would be refused.
static ROOM_FOR_TOKENIZER: AtomicUsize = AtomicUsize::new(0);

/// What a command may use.
#[derive(Clone, Copy)]
pub struct Limits<'a> {
    pub ceiling: &'a Ceiling,
    pub threads: usize,
}

/// Refuses to load the tokenizer in a model's folder if that alone would exceed the ceiling.
pub fn require_room_for_tokenizer(folder: &Path, model: &Outline, limits: Limits<'_>) -> Result<(), Refusal> {
    // Loading says what is missing.
    if !folder.join(tokenizer::FILE).exists() {
        return Ok(());
    }
    let ceiling = limits.ceiling;
    let resident = resident_bytes().unwrap_or_else(program_bytes);
    let needed = resident + tokenizer::loading_bytes(Some(folder), model);
    ROOM_FOR_TOKENIZER.store(needed, Ordering::Relaxed);
    // A budget that the bare program exceeds cannot be kept. It serves to ask for the smallest one that works, which
    // only the whole plan can say.
    let asks_for_a_budget = resident > ceiling.bytes && ceiling.hardware_bytes.is_none();
    if needed <= ceiling.bytes || asks_for_a_budget {
        return Ok(());
    }
    let remedy = match report::budget_for(needed + VARIATION_BYTES, ceiling) {
        Some(budget) => format!("The smallest budget that can read it is {budget}"),
        None => "Free that much memory".into(),
    };
    Err(Refusal::will_not_fit(format!(
        "reading the tokenizer needs {}, but the run may use {} ({}). {remedy}. The rest of the run may need more: \
         tightfit plan shows how much",
        bytes(needed),
        bytes(ceiling.bytes),
        ceiling.source
    )))
}

/// Adds bounds for a process that has not started. `folder` is where the tokenizer of `model` is, if it is at hand,
/// and `host_bytes` are those of an interpreter that the process runs in.
pub fn before_start<'a>(
    planner: Planner<'a>,
    model: &'a Outline,
    folder: Option<&Path>,
    threads: usize,
    host_bytes: usize,
) -> Planner<'a> {
    let own_tokenizer = tokenizer_bytes(folder, model, threads);
    // A remedy may plan another model, which has another tokenizer.
    let tokenizer = move |planned: &Outline| {
        if std::ptr::eq(planned, model) { own_tokenizer } else { tokenizer_bytes(None, planned, threads) }
    };
    let program = host_bytes + program_bytes();
    let process = move |planned: &Outline| program + vocabulary_bytes(planned) + overhead_to_come(planned, threads);
    planner.with_component_of("tokenizer", tokenizer, Some(Phase::Prepare)).with_component_of("process", process, None)
}

/// Adds bounds for this process, which has tokenized its data. `held` are its bytes that the plan counts already.
pub fn from_now<'a>(planner: Planner<'a>, model: &Outline, threads: usize, held: usize) -> Planner<'a> {
    let overhead = resident_beyond(held) + overhead_to_come(model, threads);
    // Tokenizing is over, so its peak is known.
    let tokenizer = match peak_so_far() {
        Some(peak) => peak.saturating_sub(held + overhead),
        None => tokenizer_bytes(None, model, threads),
    };
    planner.with_component("tokenizer", tokenizer, Some(Phase::Prepare)).with_component("process", overhead, None)
}

/// What this process holds now, and what working on `model` will add beyond the heap's own count.
pub fn bytes_from_now(model: &Outline, threads: usize) -> usize {
    resident_beyond(0) + overhead_to_come(model, threads)
}

/// The smallest ceiling under which this process could have got this far.
pub fn peak_so_far() -> Option<usize> {
    let measured = peak_resident_bytes()? + READING_ERROR_BYTES;
    Some(measured.max(ROOM_FOR_TOKENIZER.load(Ordering::Relaxed)))
}

fn resident_beyond(held: usize) -> usize {
    release_free_memory();
    resident_bytes().map_or_else(program_bytes, |resident| resident.saturating_sub(held))
}

/// Linux maps code in runs of up to megabytes around what is used, so most of it can become resident.
fn program_bytes() -> usize {
    code_bytes().map_or(0, |code| code + BEYOND_CODE_BYTES).max(LEAST_PROGRAM_BYTES)
}

/// The mapped size of the executable, or of Python's extension module, that this function is in.
fn code_bytes() -> Option<usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mappings: Vec<_> = maps.lines().filter_map(mapping).collect();
    let here = (code_bytes as *const ()).addr();
    let (_, own_file) = mappings.iter().find(|(addresses, _)| addresses.contains(&here))?;
    Some(mappings.iter().filter(|(_, file)| file == own_file).map(|(addresses, _)| addresses.len()).sum())
}

/// The addresses and the file in a line of `/proc/self/maps`.
fn mapping(line: &str) -> Option<(Range<usize>, &str)> {
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let addresses = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some((addresses, &line[line.find('/')?..]))
}

fn overhead_to_come(model: &Outline, threads: usize) -> usize {
    // One more thread reads streamed weights.
    LATER_BYTES + (threads + 1) * THREAD_BYTES + model.tensors().len() * TENSOR_BYTES
}

fn vocabulary_bytes(model: &Outline) -> usize {
    model.dimensions().map_or(0, |sizes| sizes.vocabulary * VOCABULARY_BYTES_PER_TOKEN)
}

fn tokenizer_bytes(folder: Option<&Path>, model: &Outline, threads: usize) -> usize {
    model.dimensions().map_or(0, |_| tokenizer::loading_bytes(folder, model) + threads * TOKENIZER_BYTES_PER_THREAD)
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
