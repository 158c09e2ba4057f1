//! Reading a quantized weight from the tensors that a layout has found for it.

use tightfit_quant_core::{Format, PackedTensor, Part, Scheme};

use crate::source::SafetensorsFiles;
use crate::{Error, StoredTensor, TensorSpec};

/// Where the parts of one quantized weight are in a checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct QuantizedWeight {
    pub scheme: Scheme,
    /// The name of every tensor that belongs to it.
    pub names: Vec<String>,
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
            let (file, info) = files.require(name)?;
            let expected = Format::from(self.scheme)
                .part_bytes(&spec.shape, *part)
                .map_err(|cause| file.tensor_error(&spec.name, format!("has a format that cannot be used: {cause}")))?;
            let actual = match source {
                PartSource::Floats { .. } => info.bytes() / info.dtype().size() * size_of::<f32>(),
                _ => info.bytes(),
            };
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
}
