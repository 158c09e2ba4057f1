//! Weights in memory, and the choice of their formats.

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Float, Format, Matrix, PackedTensor, Part, Quantizer, Scheme};

use crate::{Error, Slots, TensorSpec};

/// A whole model's weights.
pub type Weights = Slots<Tensor>;

/// One weight in memory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Tensor {
    /// A matrix in any format.
    Packed(Box<PackedTensor<'static>>),
    /// Row-major floats. A vector is one row.
    Dense(Array2<f32>),
}

impl Tensor {
    /// The tensor as an operand of a product.
    pub fn matrix(&self) -> Matrix<'_> {
        match self {
            Self::Packed(tensor) => tensor.matrix(),
            Self::Dense(values) => values.view().into(),
        }
    }

    /// Its values to train in place, if they are of type `T`.
    pub fn floats_mut<T: Float>(&mut self) -> Option<&mut [T]> {
        match self {
            Self::Packed(tensor) => tensor.floats_mut(),
            Self::Dense(values) => {
                values.as_slice_mut().filter(|_| T::FORMAT == Format::F32).map(bytemuck::cast_slice_mut)
            }
        }
    }

    /// Decodes as many values as `out` holds, from row-major position `start`.
    pub fn decode_into(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        match self {
            Self::Packed(tensor) => Ok(tensor.decode_into(start, out)?),
            Self::Dense(values) => {
                let (end, len) = (start.saturating_add(out.len()), values.len());
                let span = self.floats().and_then(|values| values.get(start..end));
                Ok(span.map(|span| out.copy_from_slice(span)).ok_or(tightfit_quant_core::Error::OutOfRange {
                    start,
                    end,
                    len,
                })?)
            }
        }
    }

    /// Its values, if they are plain floats.
    pub fn floats(&self) -> Option<&[f32]> {
        if let Self::Dense(values) = self { values.as_slice() } else { None }
    }
}

/// The formats that weights take in memory. By default, those of the checkpoint. What is stored quantized stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// For the layers' projections.
    pub quantization: Option<Scheme>,
    /// For the matrices that are not quantized. Norms and biases are always f32.
    pub floats: Option<Format>,
}

impl Storage {
    /// Quantizes the projections with `quantization`, and converts the other matrices to `floats`.
    pub fn new(quantization: Option<Scheme>, floats: Option<Format>) -> Self {
        Self { quantization, floats }
    }

    /// The format that a tensor takes.
    pub fn format_of(&self, spec: &TensorSpec) -> Format {
        match self.quantization {
            _ if spec.shape.len() == 1 => Format::F32,
            _ if spec.stored.scheme().is_some() => spec.stored,
            Some(scheme) if spec.is_projection() => scheme.into(),
            _ => self.floats.unwrap_or(spec.stored),
        }
    }

    /// Bytes that a tensor's values take.
    pub fn footprint(&self, spec: &TensorSpec) -> Result<usize, Error> {
        Ok(self.format_of(spec).footprint(&spec.shape)? + spec.extra_bytes)
    }

    /// Bytes that loading a tensor takes for a moment, beyond its footprint.
    pub fn working_bytes(&self, spec: &TensorSpec) -> Result<usize, Error> {
        Ok(match spec.stored.scheme() {
            // Scales are converted by their declared type, in a buffer of their own.
            Some(_) => spec.stored.part_bytes(&spec.shape, Part::Scales)?,
            None => Quantizer::new(self.format_of(spec)).working_bytes(&spec.shape)? + spec.transposing_bytes(),
        })
    }
}
