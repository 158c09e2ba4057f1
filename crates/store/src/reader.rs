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
    /// As it was when the file was opened.
    stamp: Stamp,
}

/// What writing to a file changes.
#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(file: &File, path: &Path) -> Result<Self, Error> {
        let metadata = file.metadata().map_err(Error::reading(path))?;
        Ok(Self { bytes: metadata.len(), modified: metadata.modified().ok() })
    }
}

impl TensorFile {
    /// Reads the header, and checks that the file is as long as it says.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).map_err(Error::reading(path))?;
        let stamp = Stamp::of(&file, path)?;
        let header = Header::read(&file, path)?;
        let (expected, actual) = (header.file_bytes, stamp.bytes);
        if let Some(tensor) = header.tensors().iter().find(|tensor| tensor.offset + tensor.bytes() as u64 > actual) {
            return Err(Error::CutOff {
                path: path.into(),
                inside: format!("tensor `{}`", tensor.name()),
                expected,
                actual,
            });
        }
        if actual > expected {
            let reason = format!("{} bytes follow its last tensor. Download or copy it again", actual - expected);
            return Err(Error::Malformed { path: path.into(), format: "safetensors", reason });
        }
        Ok(Self { path: path.into(), file, header, stamp })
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

    /// The tensor called `name`, which must be there.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo, Error> {
        self.header.get(name).ok_or_else(|| self.tensor_error(name, "is missing"))
    }

    /// Fills `out` with a tensor's bytes, from its byte `start`. It fails if the file has been written to since it was
    /// opened, as the bytes may then be another model's.
    pub fn read_bytes(&self, tensor: &TensorInfo, start: usize, out: &mut [u8]) -> Result<(), Error> {
        if start.saturating_add(out.len()) > tensor.bytes() {
            return Err(self.tensor_error(tensor.name(), format!("has only {} bytes", tensor.bytes())));
        }
        let read = read_exact_at(&self.file, out, tensor.offset + start as u64);
        if Stamp::of(&self.file, &self.path)? != self.stamp {
            return Err(Error::Changed { path: self.path.clone() });
        }
        read.map_err(Error::reading(&self.path))
    }

    /// All of a tensor's bytes.
    pub fn read_all(&self, tensor: &TensorInfo) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; tensor.bytes()];
        self.read_bytes(tensor, 0, &mut bytes)?;
        Ok(bytes)
    }

    /// Fills `out` with the values of an F32, F16 or BF16 tensor, from its element `start`.
    pub fn read_floats(&self, tensor: &TensorInfo, start: usize, out: &mut [f32]) -> Result<(), Error> {
        const CHUNK: usize = 8192;
        let widen: fn(&[u16], &mut [f32]) = match tensor.dtype() {
            Dtype::F32 => return self.read_bytes(tensor, start.saturating_mul(4), bytemuck::cast_slice_mut(out)),
            Dtype::F16 => |halves, out| bytemuck::cast_slice::<_, f16>(halves).convert_to_f32_slice(out),
            Dtype::Bf16 => |halves, out| {
                out.iter_mut().zip(halves).for_each(|(out, &bits)| *out = f32::from_bits(u32::from(bits) << 16));
            },
            other => return Err(self.tensor_error(tensor.name(), format!("is {other:?}, not F32, F16 or BF16"))),
        };
        let mut buffer = [0u16; CHUNK];
        for (chunk, out) in out.chunks_mut(CHUNK).enumerate() {
            let halves = &mut buffer[..out.len()];
            self.read_bytes(tensor, (start + chunk * CHUNK).saturating_mul(2), bytemuck::cast_slice_mut(halves))?;
            widen(halves, out);
        }
        Ok(())
    }

    /// All values of a float tensor, which must be finite.
    pub fn read_finite(&self, tensor: &TensorInfo) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; tensor.bytes() / tensor.dtype().size()];
        self.read_floats(tensor, 0, &mut values)?;
        match values.iter().position(|value| !value.is_finite()) {
            Some(at) => Err(self.tensor_error(tensor.name(), format!("holds {} at position {at}", values[at]))),
            None => Ok(values),
        }
    }
}

/// Fills `out` from `offset`. Several threads may do so at once.
#[cfg(unix)]
pub fn read_exact_at(file: &File, out: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, out, offset)
}

/// Fills `out` from `offset`. Several threads may do so at once.
#[cfg(windows)]
pub fn read_exact_at(file: &File, mut out: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !out.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, out, offset)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => (out, offset) = (&mut out[count..], offset + count as u64),
        }
    }
    Ok(())
}
