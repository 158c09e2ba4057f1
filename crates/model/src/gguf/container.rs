//! The GGUF container: metadata, a list of tensors, and their aligned data.

use std::io::Write;
use std::path::{Path, PathBuf};

use tightfit_quant_core::half::f16;
use tightfit_quant_core::{Format, PackedTensor, Part};
use tightfit_store::{AtomicFile, Error as FileError};

use crate::Error;

const VERSION: u32 = 3;
const ALIGNMENT: usize = 32;
/// Values that share a scale in Q8_0.
const BLOCK: usize = 32;

/// How a GGUF file's matrices are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum GgufType {
    F32,
    F16,
    Bf16,
    /// Bytes in blocks of 32, each with an f16 scale. A matrix whose rows are not whole blocks stays in f16.
    Q8_0,
}

impl GgufType {
    /// Its number as a tensor's type, and as a file's.
    pub(super) fn numbers(self) -> (u32, u32) {
        match self {
            Self::F32 => (0, 0),
            Self::F16 => (1, 1),
            Self::Bf16 => (30, 32),
            Self::Q8_0 => (8, 7),
        }
    }

    pub(super) fn for_rows_of(self, width: usize) -> Self {
        if self == Self::Q8_0 && !width.is_multiple_of(BLOCK) { Self::F16 } else { self }
    }

    fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 | Self::Bf16 => 2 * values,
            Self::Q8_0 => values / BLOCK * (2 + BLOCK),
        }
    }
}

/// A value that GGUF metadata can hold.
#[doc(hidden)]
pub trait Field {
    const TYPE: u32;
    fn put(&self, out: &mut Vec<u8>);
}

macro_rules! numbers {
    ($($type:ty = $number:literal),*) => {$(
        impl Field for $type {
            const TYPE: u32 = $number;
            fn put(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
numbers!(u32 = 4, i32 = 5, f32 = 6, u64 = 10);

impl Field for bool {
    const TYPE: u32 = 7;
    fn put(&self, out: &mut Vec<u8>) {
        out.push((*self).into());
    }
}

impl Field for &str {
    const TYPE: u32 = 8;
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Field> Field for Vec<T> {
    const TYPE: u32 = 9;
    fn put(&self, out: &mut Vec<u8>) {
        T::TYPE.put(out);
        (self.len() as u64).put(out);
        self.iter().for_each(|item| item.put(out));
    }
}

/// Entries of a GGUF file's metadata, already encoded.
#[derive(Clone, Debug, Default)]
pub struct GgufMetadata {
    count: u64,
    bytes: Vec<u8>,
}

impl GgufMetadata {
    /// Adds a `u32`, `i32`, `f32`, `bool` or `&str`, or a `Vec` of one of those.
    pub fn add<T: Field>(&mut self, key: &str, value: T) {
        self.count += 1;
        key.put(&mut self.bytes);
        T::TYPE.put(&mut self.bytes);
        value.put(&mut self.bytes);
    }
}

pub(super) struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: GgufType,
}

/// A file whose tensors are appended in the order of its entries.
#[derive(Debug)]
pub(super) struct Container {
    path: PathBuf,
    file: AtomicFile,
    written: usize,
}

impl Container {
    pub fn create(path: &Path, metadata: &[&GgufMetadata], entries: &[Entry]) -> Result<Self, Error> {
        let (mut start, mut list, mut offset) = (b"GGUF".to_vec(), Vec::new(), 0);
        VERSION.put(&mut start);
        (entries.len() as u64).put(&mut start);
        metadata.iter().map(|part| part.count).sum::<u64>().put(&mut start);
        for Entry { name, shape, kind } in entries {
            name.as_str().put(&mut list);
            (shape.len() as u32).put(&mut list);
            shape.iter().rev().for_each(|&side| (side as u64).put(&mut list));
            kind.numbers().0.put(&mut list);
            (offset as u64).put(&mut list);
            offset += kind.bytes(shape.iter().product()).next_multiple_of(ALIGNMENT);
        }
        let mut container = Self { path: path.into(), file: AtomicFile::create(path)?, written: 0 };
        let mut parts = [&start].into_iter().chain(metadata.iter().map(|part| &part.bytes)).chain([&list]);
        parts.try_for_each(|bytes| container.put(bytes))?;
        container.align().map(|()| container)
    }

    fn put(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.written += bytes.len();
        Ok(self.file.write_all(bytes).map_err(FileError::writing(&self.path))?)
    }

    /// Ends a tensor.
    pub fn align(&mut self) -> Result<(), Error> {
        self.put(&[0; ALIGNMENT][..self.written.next_multiple_of(ALIGNMENT) - self.written])
    }

    /// Appends whole rows of the tensor called `name`.
    pub fn append(&mut self, name: &str, kind: GgufType, values: &[f32]) -> Result<(), Error> {
        let format = match kind {
            GgufType::F32 => Format::F32,
            GgufType::Bf16 => Format::Bf16,
            // For Q8_0 this only checks the range, which its scales share.
            GgufType::F16 | GgufType::Q8_0 => Format::F16,
        };
        let packed = PackedTensor::pack(values, format).map_err(|cause| FileError::Tensor {
            path: self.path.clone(),
            tensor: name.into(),
            problem: format!("cannot be written: in one piece, {cause}"),
        })?;
        match kind {
            GgufType::Q8_0 => values.as_chunks().0.iter().try_for_each(|block| self.put(&q8_block(block))),
            _ => self.put(packed.part(Part::Codes)),
        }
    }

    pub fn finish(self) -> Result<(), Error> {
        Ok(self.file.commit()?)
    }
}

fn q8_block(values: &[f32; BLOCK]) -> [u8; 2 + BLOCK] {
    let step = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs())) / 127.0;
    let (mut block, inverse) = ([0; 2 + BLOCK], if step > 0.0 { step.recip() } else { 0.0 });
    block[..2].copy_from_slice(&f16::from_f32(step).to_le_bytes());
    block[2..].iter_mut().zip(values).for_each(|(code, value)| *code = (value * inverse).round() as i8 as u8);
    block
}
