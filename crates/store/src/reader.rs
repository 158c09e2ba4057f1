//! Reading slices of a safetensors file's tensors.

use std::path::Path;

use crate::{Dtype, Error, Header, TensorInfo, WatchedFile};

/// An open safetensors file. Any number of threads can read from it at once.
#[derive(Debug)]
pub struct TensorFile {
    file: WatchedFile,
    header: Header,
}

impl TensorFile {
    /// Reads the header, and checks that the file is as long as it says.
    ///
    /// # Errors
    /// If the file cannot be read, its header is not valid, or it has another length.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = WatchedFile::open(path)?;
        let header = Header::read(file.file(), path)?;
        let expected = header.file_bytes;
        let actual = file.bytes();
        if let Some(tensor) = header.tensors().iter().find(|tensor| tensor.offset + tensor.bytes() as u64 > actual) {
            let inside = format!("tensor `{}`", tensor.name());
            return Err(Error::CutOff { path: path.into(), inside, expected, actual });
        }
        if actual > expected {
            let reason = format!("{} bytes follow its last tensor. Download or copy it again", actual - expected);
            return Err(Error::Malformed { path: path.into(), format: "safetensors", reason });
        }
        Ok(Self { file, header })
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// What it holds.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// An error about one of this file's tensors. `problem` continues the sentence "tensor `name` …".
    pub fn tensor_error(&self, name: &str, problem: impl ToString) -> Error {
        Error::Tensor { path: self.path().into(), tensor: name.into(), problem: problem.to_string() }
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
        self.file.read_bytes(self.offset_in(tensor, start, out.len())?, out)
    }

    /// Where a tensor's `len` bytes from `start` lie in the file, if it has them.
    fn offset_in(&self, tensor: &TensorInfo, start: usize, len: usize) -> Result<u64, Error> {
        if start.saturating_add(len) > tensor.bytes() {
            return Err(self.tensor_error(tensor.name(), format!("has only {} bytes", tensor.bytes())));
        }
        Ok(tensor.offset + start as u64)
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
        let dtype = tensor.dtype();
        if !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16) {
            return Err(self.tensor_error(tensor.name(), format!("is {dtype:?}, not F32, F16 or BF16")));
        }
        let offset = self.offset_in(tensor, start.saturating_mul(dtype.size()), out.len() * dtype.size())?;
        self.file.read_floats(dtype, offset, out)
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
