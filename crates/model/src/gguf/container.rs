//! The GGUF container: metadata, a list of tensors, and then their aligned data.

use std::io::Write;
use std::path::{Path, PathBuf};

use tightfit_quant_core::{Format, PackedTensor, Part};
use tightfit_store::Error as FileError;
use tightfit_store::internal::AtomicFile;

use super::metadata::MetadataValue;
use super::types::encode_q8_block;
use super::{GgufMetadata, GgufType};
use crate::Error;

const VERSION: u32 = 3;
/// Each tensor's data starts at a multiple of this many bytes.
const ALIGNMENT: usize = 32;

/// One tensor in a file's list.
pub(super) struct TensorEntry {
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: GgufType,
}

fn encode_tensor_list(entries: &[TensorEntry]) -> Vec<u8> {
    let mut list = Vec::new();
    let mut offset = 0;
    for TensorEntry { name, shape, dtype } in entries {
        name.as_str().encode(&mut list);
        (shape.len() as u32).encode(&mut list);
        // GGUF lists the innermost axis first.
        for &side in shape.iter().rev() {
            (side as u64).encode(&mut list);
        }
        dtype.tensor_type_id().encode(&mut list);
        (offset as u64).encode(&mut list);
        offset += dtype.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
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
    pub fn append_rows(&mut self, name: &str, dtype: GgufType, values: &[f32]) -> Result<(), Error> {
        let format = match dtype {
            GgufType::F32 => Format::F32,
            GgufType::Bf16 => Format::Bf16,
            // For Q8_0, packing only checks that the values are in the range of f16, as its scales must be.
            GgufType::F16 | GgufType::Q8_0 => Format::F16,
        };
        let packed = PackedTensor::pack(values, format).map_err(|cause| FileError::Tensor {
            path: self.path.clone(),
            tensor: name.into(),
            problem: format!("cannot be written: in one piece, {cause}"),
        })?;
        if dtype != GgufType::Q8_0 {
            return self.write(packed.part(Part::Codes));
        }
        let (blocks, _) = values.as_chunks();
        for block in blocks {
            self.write(&encode_q8_block(block))?;
        }
        Ok(())
    }

    /// Appends the whole of a tensor, and its padding.
    pub fn append_tensor(&mut self, name: &str, dtype: GgufType, values: &[f32]) -> Result<(), Error> {
        self.append_rows(name, dtype, values)?;
        self.align()
    }

    /// Puts the file in place.
    pub fn finish(self) -> Result<(), Error> {
        Ok(self.file.commit()?)
    }
}
