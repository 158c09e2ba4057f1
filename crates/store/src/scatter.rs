use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::writer::write_header;
use crate::{AtomicFile, Error, TensorInfo};

/// Writes a safetensors file whose tensors are declared first and then filled in any order. They are laid out widest
/// type first, so that each is aligned. The file appears on [`finish`](Self::finish)`.commit()`.
#[derive(Debug)]
pub struct TensorFileWriter {
    path: PathBuf,
    file: AtomicFile,
    /// The bytes of the file that each tensor has yet to fill.
    unwritten: HashMap<String, Range<u64>>,
}

impl TensorFileWriter {
    /// Writes the header.
    pub fn create(path: &Path, mut tensors: Vec<TensorInfo>, metadata: &[(&str, &str)]) -> Result<Self, Error> {
        tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.dtype().size()));
        let mut file = AtomicFile::create(path)?;
        let mut end = write_header(&mut file, tensors.iter().cloned(), metadata).map_err(Error::writing(path))?.start;
        let place = |tensor: &TensorInfo| {
            let start = end;
            end += tensor.bytes() as u64;
            (tensor.name().into(), start..end)
        };
        Ok(Self { path: path.into(), file, unwritten: tensors.iter().map(place).collect() })
    }

    /// Adds `bytes` to what the tensor called `name` has so far.
    pub fn append(&mut self, name: &str, bytes: &[u8]) -> Result<(), Error> {
        let room = self.unwritten.get_mut(name).filter(|room| bytes.len() as u64 <= room.end - room.start);
        let written = room
            .ok_or_else(|| io::Error::other(format!("tensor `{name}` has no room for more bytes")))
            .and_then(|room| {
                self.file.seek(SeekFrom::Start(room.start))?;
                room.start += bytes.len() as u64;
                self.file.write_all(bytes)
            });
        written.map_err(Error::writing(&self.path))
    }

    /// Checks that every tensor is complete, and returns the file for committing.
    pub fn finish(mut self) -> Result<AtomicFile, Error> {
        let flushed = match self.unwritten.iter().find(|(_, room)| !room.is_empty()) {
            Some((name, _)) => Err(io::Error::other(format!("tensor `{name}` was never completed"))),
            None => self.file.flush(),
        };
        flushed.map_err(Error::writing(&self.path)).map(|()| self.file)
    }
}
