//! Reading a quantized weight from the tensors that a layout has found for it.

use tightfit_quant_core::{Format, PackedTensor, Part, Scheme};

use crate::source::SafetensorsFiles;
use crate::{Error, StoredTensor, TensorSpec};

/// The number of scales that are converted at a time, on the stack.
const FLOAT_CHUNK: usize = 8192;

/// Where the parts of one quantized weight are in a checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedWeight {
    pub scheme: Scheme,
    /// The name of every tensor that belongs to it.
    pub names: Vec<String>,
    /// In the order of a [`PackedTensor`]'s buffers.
    pub parts: Vec<(Part, PartSource)>,
}

/// Where the bytes of one part come from.
#[derive(Clone, Debug)]
pub(crate) enum PartSource {
    /// They are those of the tensor with this name, whatever type it claims.
    Bytes(String),
    /// They are the values of a tensor, converted to f32 and divided by a constant.
    Floats { name: String, divisor: f32 },
    /// They were read while the weight was being found.
    Known(Vec<u8>),
}

impl PartSource {
    /// The values of the tensor called `name`, converted to f32.
    pub fn floats(name: String) -> Self {
        Self::Floats { name, divisor: 1.0 }
    }

    fn read(&self, files: &SafetensorsFiles) -> Result<Vec<u8>, Error> {
        match self {
            Self::Known(bytes) => Ok(bytes.clone()),
            Self::Bytes(name) => files.bytes(name),
            Self::Floats { name, divisor } => {
                let values = files.floats(name)?;
                let mut bytes = Vec::with_capacity(size_of_val(values.as_slice()));
                for value in values {
                    bytes.extend((value / divisor).to_le_bytes());
                }
                Ok(bytes)
            }
        }
    }

    /// The number of bytes that it gives.
    fn len(&self, files: &SafetensorsFiles) -> Result<usize, Error> {
        Ok(match self {
            Self::Known(bytes) => bytes.len(),
            Self::Bytes(name) => files.require(name)?.1.bytes(),
            Self::Floats { name, .. } => {
                let (_, info) = files.require(name)?;
                info.bytes() / info.dtype().size() * size_of::<f32>()
            }
        })
    }

    /// Fills `out` with what [`read`](Self::read) gives from byte `start` on, without checking or allocating.
    fn read_at(&self, files: &SafetensorsFiles, start: usize, out: &mut [u8]) -> Result<(), Error> {
        match self {
            Self::Known(bytes) => out.copy_from_slice(&bytes[start..][..out.len()]),
            Self::Bytes(name) => {
                let (file, info) = files.require(name)?;
                file.read_bytes(info, start, out)?;
            }
            Self::Floats { name, divisor } => {
                let (file, info) = files.require(name)?;
                // `out` need not be aligned, and may start and end inside a float.
                let skipped = start % size_of::<f32>();
                let mut buffer = [0.0; FLOAT_CHUNK + 1];
                for (index, out) in out.chunks_mut(size_of::<f32>() * FLOAT_CHUNK).enumerate() {
                    let values = &mut buffer[..(skipped + out.len()).div_ceil(size_of::<f32>())];
                    file.read_floats(info, start / size_of::<f32>() + index * FLOAT_CHUNK, values)?;
                    for value in values.iter_mut() {
                        *value /= divisor;
                    }
                    out.copy_from_slice(&bytemuck::cast_slice(values)[skipped..][..out.len()]);
                }
            }
        }
        Ok(())
    }
}

impl QuantizedWeight {
    pub fn stored(&self) -> StoredTensor {
        let mut stored = StoredTensor::from(Format::from(self.scheme));
        for part in &self.parts {
            if let (Part::NestedMap, PartSource::Known(levels)) = part {
                stored.extra_bytes += levels.len();
            }
        }
        stored
    }

    /// Checks from the headers alone that each part has the size that the weight's shape calls for.
    pub fn check_sizes(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<(), Error> {
        for (part, source) in &self.parts {
            let (PartSource::Bytes(name) | PartSource::Floats { name, .. }) = source else { continue };
            let (file, _) = files.require(name)?;
            let expected = Format::from(self.scheme)
                .part_bytes(&spec.shape, *part)
                .map_err(|cause| file.tensor_error(&spec.name, format!("has a format that cannot be used: {cause}")))?;
            let actual = source.len(files)?;
            if actual != expected {
                let shape = &spec.shape;
                let problem = format!("gives {actual} bytes of {part}, but a weight of {shape:?} needs {expected}");
                return Err(file.tensor_error(name, problem).into());
            }
        }
        Ok(())
    }

    pub fn read(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        let mut parts = Vec::new();
        for (part, source) in &self.parts {
            parts.push((*part, source.read(files)?));
        }
        PackedTensor::from_parts(&spec.shape, self.scheme, parts)
            .map_err(|cause| files.error(&spec.name, format!("is damaged: {cause}")))
    }

    /// Fills `out` from byte `start` of its parts, which are taken one after another. It allocates nothing.
    pub fn read_bytes(
        &self,
        files: &SafetensorsFiles,
        spec: &TensorSpec,
        mut start: usize,
        mut out: &mut [u8],
    ) -> Result<(), Error> {
        for (_, source) in &self.parts {
            let len = source.len(files)?;
            if start < len {
                let (in_part, rest) = out.split_at_mut(out.len().min(len - start));
                source.read_at(files, start, in_part)?;
                out = rest;
            }
            if out.is_empty() {
                return Ok(());
            }
            start = start.saturating_sub(len);
        }
        Err(files.error(&spec.name, "has fewer bytes than were asked for"))
    }
}
