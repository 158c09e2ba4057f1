//! Reading slices of a safetensors file's tensors.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::{Dtype, Error, Header, TensorInfo};

/// An open safetensors file. Any number of threads can read from it at once.
#[derive(Debug)]
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Header,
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

impl TensorFile {
    /// Reads the header, and checks that the file is as long as it says.
    ///
    /// # Errors
    /// If the file cannot be read, its header is not valid, or it has another length.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let version = FileVersion::of(&file, path)?;
        let header = Header::read(&file, path)?;
        let expected = header.file_bytes;
        let actual = version.bytes;
        if let Some(tensor) = header.tensors().iter().find(|tensor| tensor.offset + tensor.bytes() as u64 > actual) {
            let inside = format!("tensor `{}`", tensor.name());
            return Err(Error::CutOff { path: path.into(), inside, expected, actual });
        }
        if actual > expected {
            let reason = format!("{} bytes follow its last tensor. Download or copy it again", actual - expected);
            return Err(Error::Malformed { path: path.into(), format: "safetensors", reason });
        }
        Ok(Self { path: path.into(), file, header, version })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it holds.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// An error about one of this file's tensors. `problem` continues the sentence "tensor `name` …".
    pub fn tensor_error(&self, name: &str, problem: impl ToString) -> Error {
        Error::Tensor { path: self.path.clone(), tensor: name.into(), problem: problem.to_string() }
    }

    /// The tensor called `name`.
    ///
    /// # Errors
    /// If the file has no such tensor.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo, Error> {
        self.header.get(name).ok_or_else(|| self.tensor_error(name, "is missing"))
    }

    /// Fills `out` with a tensor's bytes, from its byte `start`.
    ///
    /// # Errors
    /// If the range goes beyond the tensor or cannot be read, or the file has been written to since it was opened. Its
    /// bytes may then be another model's.
    pub fn read_bytes(&self, tensor: &TensorInfo, start: usize, out: &mut [u8]) -> Result<(), Error> {
        if start.saturating_add(out.len()) > tensor.bytes() {
            return Err(self.tensor_error(tensor.name(), format!("has only {} bytes", tensor.bytes())));
        }
        let read = read_exact_at(&self.file, out, tensor.offset + start as u64);
        if FileVersion::of(&self.file, &self.path)? != self.version {
            return Err(Error::Changed { path: self.path.clone() });
        }
        read.map_err(Error::reading(&self.path))
    }

    /// Reads all of a tensor's bytes.
    ///
    /// # Errors
    /// As for [`read_bytes`](Self::read_bytes).
    pub fn read_all(&self, tensor: &TensorInfo) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; tensor.bytes()];
        self.read_bytes(tensor, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` with the values of an F32, F16 or BF16 tensor, from its element `start`.
    ///
    /// # Errors
    /// If the tensor has another type, or as for [`read_bytes`](Self::read_bytes).
    pub fn read_floats(&self, tensor: &TensorInfo, start: usize, out: &mut [f32]) -> Result<(), Error> {
        const CHUNK: usize = 8192;
        let widen: fn(&[u16], &mut [f32]) = match tensor.dtype() {
            Dtype::F32 => return self.read_bytes(tensor, start.saturating_mul(4), bytemuck::cast_slice_mut(out)),
            Dtype::F16 => widen_f16,
            Dtype::Bf16 => widen_bf16,
            other => return Err(self.tensor_error(tensor.name(), format!("is {other:?}, not F32, F16 or BF16"))),
        };
        let mut buffer = [0u16; CHUNK];
        for (index, chunk) in out.chunks_mut(CHUNK).enumerate() {
            let halves = &mut buffer[..chunk.len()];
            let first_byte = (start + index * CHUNK).saturating_mul(2);
            self.read_bytes(tensor, first_byte, bytemuck::cast_slice_mut(halves))?;
            widen(halves, chunk);
        }
        Ok(())
    }

    /// Reads all values of a float tensor.
    ///
    /// # Errors
    /// If a value is not finite, or as for [`read_floats`](Self::read_floats).
    pub fn read_finite(&self, tensor: &TensorInfo) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; tensor.bytes() / tensor.dtype().size()];
        self.read_floats(tensor, 0, &mut values)?;
        if let Some(position) = values.iter().position(|value| !value.is_finite()) {
            return Err(self.tensor_error(tensor.name(), format!("holds {} at position {position}", values[position])));
        }
        Ok(values)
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
