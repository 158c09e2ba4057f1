//! Reading a file of weights from several threads, and noticing if it changes meanwhile.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Dtype, Error};

/// An open file. A read fails if the file has been written to since, as its bytes may then be another model's.
#[derive(Debug)]
pub struct WatchedFile {
    path: PathBuf,
    file: File,
    /// The version that was opened.
    version: FileVersion,
}

/// A file's length and time, which show whether it has been written to.
#[derive(Debug, PartialEq, Eq)]
struct FileVersion {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl FileVersion {
    fn of(file: &File, path: &Path) -> Result<Self, Error> {
        let metadata = file.metadata().map_err(Error::reading(path))?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl WatchedFile {
    /// Opens the file at `path`.
    ///
    /// # Errors
    /// If it cannot be opened.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        Ok(Self { path: path.into(), version: FileVersion::of(&file, path)?, file })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its length.
    pub fn bytes(&self) -> u64 {
        self.version.bytes
    }

    /// The file itself, for reading its header from the start.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Fills `out` from byte `offset`.
    ///
    /// # Errors
    /// If the bytes cannot be read, or the file has changed.
    pub fn read_bytes(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        let read = read_exact_at(&self.file, out, offset);
        if FileVersion::of(&self.file, &self.path)? != self.version {
            return Err(Error::Changed { path: self.path.clone() });
        }
        read.map_err(Error::reading(&self.path))
    }

    /// Fills `out` with the floats from byte `offset`, whose `dtype` must be F32, F16 or BF16.
    ///
    /// # Errors
    /// As for [`read_bytes`](Self::read_bytes).
    pub fn read_floats(&self, dtype: Dtype, offset: u64, out: &mut [f32]) -> Result<(), Error> {
        const CHUNK: usize = 8192;
        if dtype == Dtype::F32 {
            return self.read_bytes(offset, bytemuck::cast_slice_mut(out));
        }
        let widen = if dtype == Dtype::F16 { widen_f16 } else { widen_bf16 };
        let mut buffer = [0u16; CHUNK];
        for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
            let halves = &mut buffer[..chunk.len()];
            self.read_bytes(offset + (2 * index * CHUNK) as u64, bytemuck::cast_slice_mut(halves))?;
            widen(halves, chunk);
        }
        Ok(())
    }
}

fn widen_f16(halves: &[u16], out: &mut [f32]) {
    bytemuck::cast_slice::<u16, f16>(halves).convert_to_f32_slice(out);
}

/// A bf16 is the upper half of an f32.
fn widen_bf16(halves: &[u16], out: &mut [f32]) {
    for (value, &bits) in out.iter_mut().zip(halves) {
        *value = f32::from_bits(u32::from(bits) << 16);
    }
}

/// Fills `out` from byte `offset` of a file. Several threads may do so at once.
///
/// # Errors
/// If the file cannot be read, or ends too soon.
#[cfg(unix)]
pub fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from byte `offset` of a file. Several threads may do so at once.
///
/// # Errors
/// If the file cannot be read, or ends too soon.
#[cfg(windows)]
pub fn read_exact_at(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        let count = std::os::windows::fs::FileExt::seek_read(file, out, offset)?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        out = &mut out[count..];
        offset += count as u64;
    }
    Ok(())
}
