//! Writing a safetensors file whose tensors are filled in any order.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::stream_writer::write_header;
use crate::{AtomicFile, Error, TensorInfo};

/// Writes a safetensors file whose tensors are declared first and then filled in any order. The file appears when the
/// result of [`finish`](Self::finish) is committed.
#[derive(Debug)]
pub struct TensorFileWriter {
    path: PathBuf,
    file: AtomicFile,
    /// The bytes of the file that each tensor has yet to fill.
    unwritten: HashMap<String, Range<u64>>,
}

impl TensorFileWriter {
    /// Starts the file, and writes its header.
    ///
    /// # Errors
    /// If the file cannot be written, or the tensors are too large for one.
    pub fn create(path: &Path, mut tensors: Vec<TensorInfo>, metadata: &[(&str, &str)]) -> Result<Self, Error> {
        // With the widest type first, every tensor is aligned.
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype().size()));
        let mut file = AtomicFile::create(path)?;
        let data = write_header(&mut file, tensors.iter().cloned(), metadata).map_err(Error::writing(path))?;

        let mut unwritten = HashMap::with_capacity(tensors.len());
        let mut start = data.start;
        for tensor in &tensors {
            let end = start + tensor.bytes() as u64;
            unwritten.insert(tensor.name().into(), start..end);
            start = end;
        }
        Ok(Self { path: path.into(), file, unwritten })
    }

    /// Adds `bytes` to what the tensor called `name` has so far.
    ///
    /// # Errors
    /// If no such tensor has room for them, or the file cannot be written.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let failed = Error::writing(&self.path);
        let len = bytes.len() as u64;
        let room = match self.unwritten.get_mut(name) {
            Some(room) if len <= room.end - room.start => room,
            _ => return Err(failed(io::Error::other(format!("tensor `{name}` has no room for more bytes")))),
        };
        self.file.seek(SeekFrom::Start(room.start)).map_err(failed)?;
        self.file.write_all(bytes).map_err(failed)?;
        room.start += len;
        Ok(())
    }

    /// Returns the file, for committing.
    ///
    /// # Errors
    /// If a tensor is not complete, or the file cannot be written.
    pub fn finish(mut self) -> Result<AtomicFile, Error> {
        let failed = Error::writing(&self.path);
        if let Some((name, _)) = self.unwritten.iter().find(|(_, room)| !room.is_empty()) {
            return Err(failed(io::Error::other(format!("tensor `{name}` was never completed"))));
        }
        self.file.flush().map_err(failed)?;
        Ok(self.file)
    }
}
