//! The GGUF container: metadata, a list of tensors, and then their aligned data.

use std::io::Write;
use std::path::{Path, PathBuf};

use tightfit_quant_core::{Format, PackedTensor, Part};
use tightfit_store::Error as FileError;
use tightfit_store::internal::AtomicFile;

use super::GgufMetadata;
use super::metadata::MetadataValue;
use super::types::type_id;
use crate::Error;

const VERSION: u32 = 3;
/// Each tensor's data starts at a multiple of this many bytes.
pub(super) const ALIGNMENT: usize = 32;

/// One tensor in a file's list.
pub(super) struct TensorEntry {
    pub name: String,
    pub shape: Vec<usize>,
    pub format: Format,
}

fn encode_tensor_list(entries: &[TensorEntry]) -> Vec<u8> {
    let mut list = Vec::new();
    let mut offset = 0;
    for TensorEntry { name, shape, format } in entries {
        name.as_str().encode(&mut list);
        (shape.len() as u32).encode(&mut list);
        // GGUF lists the innermost axis first.
        for &side in shape.iter().rev() {
            (side as u64).encode(&mut list);
        }
        type_id(*format).encode(&mut list);
        (offset as u64).encode(&mut list);
        offset += format.code_bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
    }
    list
}

/// A file that is being written. Its tensors are appended in the order of its entries.
#[derive(Debug)]
pub(super) struct Container {
    path: PathBuf,
    file: AtomicFile,
    bytes_written: usize,
}

impl Container {
    /// Starts the file, and writes its header.
    pub fn create(path: &Path, metadata: &[&GgufMetadata], entries: &[TensorEntry]) -> Result<Self, Error> {
        let metadata_count: u64 = metadata.iter().map(|group| group.count).sum();
        let mut start = b"GGUF".to_vec();
        VERSION.encode(&mut start);
        (entries.len() as u64).encode(&mut start);
        metadata_count.encode(&mut start);

        let mut container = Self { path: path.into(), file: AtomicFile::create(path)?, bytes_written: 0 };
        container.write(&start)?;
        for group in metadata {
            container.write(&group.bytes)?;
        }
        container.write(&encode_tensor_list(entries))?;
        container.align()?;
        Ok(container)
    }

    fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.bytes_written += bytes.len();
        Ok(self.file.write_all(bytes).map_err(FileError::writing(&self.path))?)
    }

    /// Pads the file to where the next tensor starts.
    pub fn align(&mut self) -> Result<(), Error> {
        let padding = self.bytes_written.next_multiple_of(ALIGNMENT) - self.bytes_written;
        self.write(&[0; ALIGNMENT][..padding])
    }

    /// Appends whole rows of a tensor. `name` is for errors.
    pub fn append_rows(&mut self, name: &str, format: Format, values: &[f32]) -> Result<(), Error> {
        let packed = PackedTensor::pack(values, format).map_err(|cause| FileError::Tensor {
            path: self.path.clone(),
            tensor: name.into(),
            problem: format!("cannot be written: in one piece, {cause}"),
        })?;
        self.write(packed.part(Part::Codes))
    }

    /// Appends the whole of a tensor, and its padding.
    pub fn append_tensor(&mut self, name: &str, format: Format, values: &[f32]) -> Result<(), Error> {
        self.append_rows(name, format, values)?;
        self.align()
    }

    /// Puts the file in place.
    pub fn finish(self) -> Result<(), Error> {
        Ok(self.file.commit()?)
    }
}
