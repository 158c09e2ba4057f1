//! What the operating system says of this process's memory, and two requests to its allocator.

use std::ops::Range;

/// The mapped size of the executable, or of Python's extension module, that this function is in.
pub fn code_bytes() -> Option<usize> {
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

/// The peak as `/proc/self/status` gives it.
fn peak_from_status() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kib: usize =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?.parse().ok()?;
    Some(kib << 10)
}

/// The memory that the process holds now.
pub fn resident_bytes() -> Option<usize> {
    memory_stats::memory_stats().map(|stats| stats.physical_mem)
}

/// The most memory that the process has held. On Linux `getrusage` would include the parent's, from before the exec.
pub fn peak_resident_bytes() -> Option<usize> {
    peak_from_status().or_else(peak_from_system)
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

/// Gives the system back the pages that hold no allocation.
#[allow(unsafe_code)]
pub fn release_free_memory() {
    // SAFETY: `malloc_trim` only gives back pages that hold no allocation, under the allocator's own lock.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    unsafe {
        libc::malloc_trim(0);
    }
}
