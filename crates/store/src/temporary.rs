//! A file for what does not fit in memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{Error, read_exact_at};

/// Bytes in a file that has no name, so that nothing is left behind however the process ends.
///
/// Several threads may read and write it at once. The operating system takes what is written to the disk in the
/// background.
#[derive(Debug)]
pub struct TemporaryFile {
    folder: PathBuf,
    /// It is made when the first byte is reserved, so that a run which reserves none needs no folder.
    file: Option<File>,
    reserved: u64,
}

impl TemporaryFile {
    /// An empty file, which will be in `folder`.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, reserved: 0 }
    }

    /// The number of bytes that it has.
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    /// Lengthens it with zeros to at least `len` bytes. Where the system can, it sets that much of the disk aside now,
    /// so that no later write finds the disk full.
    ///
    /// # Errors
    /// If the file cannot be made, or the disk has no room.
    pub fn reserve(&mut self, len: u64) -> Result<(), Error> {
        if len <= self.reserved {
            return Ok(());
        }
        let failed = |cause| Error::Temporary { folder: self.folder.clone(), cause };
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder).map_err(failed)?),
        };
        allocate(file, self.reserved..len).map_err(failed)?;
        self.reserved = len;
        Ok(())
    }

    /// Adds `bytes` at the end.
    ///
    /// # Errors
    /// As [`reserve`](Self::reserve) and [`write`](Self::write).
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let offset = self.reserved;
        self.reserve(offset + bytes.len() as u64)?;
        self.write(offset, bytes)
    }

    /// Writes `bytes` from `offset` on.
    ///
    /// # Errors
    /// If they go beyond what is reserved, or the disk fails.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        if bytes.is_empty() {
            return Ok(());
        }
        let written = self.file_up_to(offset + bytes.len() as u64).and_then(|file| write_all_at(file, bytes, offset));
        written.map_err(|cause| Error::Temporary { folder: self.folder.clone(), cause })
    }

    /// Fills `out` from `offset` on.
    ///
    /// # Errors
    /// If it goes beyond what is reserved, or the disk fails.
    pub fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        if out.is_empty() {
            return Ok(());
        }
        let read = self.file_up_to(offset + out.len() as u64).and_then(|file| read_exact_at(file, out, offset));
        read.map_err(Error::reading(&self.folder))
    }

    /// Has the system fetch these bytes from the disk in the background, as they will soon be read.
    pub fn read_ahead(&self, bytes: Range<u64>) {
        if let Some(file) = &self.file {
            advise_of_need(file, bytes);
        }
    }

    fn file_up_to(&self, end: u64) -> io::Result<&File> {
        self.file.as_ref().filter(|_| end <= self.reserved).ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}

#[cfg(target_os = "linux")]
fn allocate(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let flags = rustix::fs::FallocateFlags::empty();
    match rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, flags, bytes.start, bytes.end - bytes.start)) {
        // Some file systems, such as those of networks, set nothing aside.
        Err(rustix::io::Errno::OPNOTSUPP) => file.set_len(bytes.end),
        other => Ok(other?),
    }
}

#[cfg(not(target_os = "linux"))]
fn allocate(file: &File, bytes: Range<u64>) -> io::Result<()> {
    file.set_len(bytes.end)
}

#[cfg(target_os = "linux")]
fn advise_of_need(file: &File, bytes: Range<u64>) {
    /// Linux reads at most one window of the disk's for each piece of advice, and this is the usual window.
    const WINDOW: u64 = 128 << 10;
    for start in bytes.clone().step_by(WINDOW as usize) {
        let len = std::num::NonZeroU64::new(WINDOW.min(bytes.end - start));
        // If the advice is not taken, the later read only waits longer.
        let _ = rustix::fs::fadvise(file, start, len, rustix::fs::Advice::WillNeed);
    }
}

#[cfg(not(target_os = "linux"))]
fn advise_of_need(_: &File, _: Range<u64>) {}

#[cfg(unix)]
fn write_all_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::write_all_at(file, bytes, offset)
}

#[cfg(windows)]
fn write_all_at(file: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    while !bytes.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_write(file, bytes, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        bytes = &bytes[count..];
        offset += count as u64;
    }
    Ok(())
}
