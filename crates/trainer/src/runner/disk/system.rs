//! What the operating system says of a file system, and a request to its cache.

use std::fs::File;
use std::io;
use std::path::Path;

#[cfg(unix)]
pub fn free_bytes(folder: &Path) -> Option<u64> {
    let volume = rustix::fs::statvfs(folder).ok()?;
    // ramfs and some file systems in user space report no size at all.
    (volume.f_blocks > 0).then(|| volume.f_bavail.saturating_mul(volume.f_frsize))
}

#[cfg(windows)]
#[allow(unsafe_code)]
pub fn free_bytes(folder: &Path) -> Option<u64> {
    use std::os::windows::ffi::OsStrExt;
    use std::ptr::null_mut;
    use windows_sys::Win32::Storage::FileSystem::GetDiskFreeSpaceExW;

    let name: Vec<u16> = folder.as_os_str().encode_wide().chain([0]).collect();
    let mut free = 0;
    // SAFETY: the name ends in a zero and outlives the call, `free` is a valid place, and the others may be null.
    let succeeded = unsafe { GetDiskFreeSpaceExW(name.as_ptr(), &mut free, null_mut(), null_mut()) };
    (succeeded != 0).then_some(free)
}

#[cfg(not(any(unix, windows)))]
pub fn free_bytes(_folder: &Path) -> Option<u64> {
    None
}

#[cfg(target_os = "linux")]
pub fn is_ram(folder: &Path) -> bool {
    const TMPFS_MAGIC: u32 = 0x0102_1994;
    const RAMFS_MAGIC: u32 = 0x8584_58f6;
    rustix::fs::statfs(folder).is_ok_and(|volume| matches!(volume.f_type as u32, TMPFS_MAGIC | RAMFS_MAGIC))
}

#[cfg(not(target_os = "linux"))]
pub fn is_ram(_folder: &Path) -> bool {
    false
}

/// Drops the first `len` bytes of a file from the page cache, so that they are next read from the disk.
#[cfg(target_os = "linux")]
pub fn evict(file: &File, len: u64) -> io::Result<()> {
    Ok(rustix::fs::fadvise(file, 0, std::num::NonZeroU64::new(len), rustix::fs::Advice::DontNeed)?)
}

#[cfg(not(target_os = "linux"))]
pub fn evict(_file: &File, _len: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
