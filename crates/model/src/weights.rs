//! Weights in memory, and the choice of their formats.

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Code, Float, Format, Grouping, Matrix, PackedTensor, Part, Quantizer, Scheme};

use crate::{Error, Outline, Slot, Slots, TensorSpec};

/// The block of floats that are held as bytes. The integer product of a single row takes whole blocks of this size.
const BYTE_BLOCK: usize = 64;

/// The weights of a model that are in memory.
pub type Weights = Slots<Tensor>;

/// One weight in memory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Tensor {
    /// A matrix in any format.
    Packed(Box<PackedTensor<'static>>),
    /// Row-major f32 values. A vector is one row.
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

    /// Its values, if it is [`Dense`](Self::Dense).
    pub fn floats(&self) -> Option<&[f32]> {
        if let Self::Dense(values) = self { values.as_slice() } else { None }
    }

    /// Its values for training in place, if they are of type `T`.
    pub fn floats_mut<T: Float>(&mut self) -> Option<&mut [T]> {
        match self {
            Self::Packed(tensor) => tensor.floats_mut(),
            Self::Dense(values) if T::FORMAT == Format::F32 => values.as_slice_mut().map(bytemuck::cast_slice_mut),
            Self::Dense(_) => None,
        }
    }

    /// Decodes as many values as `out` holds, from row-major position `start`.
    ///
    /// # Errors
    /// If the range goes beyond the tensor.
    pub fn decode_into(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        match self {
            Self::Packed(tensor) => tensor.decode_into(start, out)?,
            Self::Dense(values) => {
                let end = start.saturating_add(out.len());
                let Some(span) = values.as_slice().and_then(|all| all.get(start..end)) else {
                    return Err(tightfit_quant_core::Error::OutOfRange { start, end, len: values.len() }.into());
                };
                out.copy_from_slice(span);
            }
        }
        Ok(())
    }
}

/// The formats that weights take in memory. By default they are those of the checkpoint. A tensor that is stored
/// quantized always stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Storage {
    /// The scheme of the layers' projections.
    pub quantization: Option<Scheme>,
    /// The format of the matrices that are not quantized. Norms and biases are always f32.
    pub floats: Option<Format>,
    /// Whether projections that would be floats are held as bytes.
    byte_projections: bool,
    /// The slot of the head, if that is held as bytes.
    byte_head: Option<Slot>,
}

impl Storage {
    /// Quantizes the projections with `quantization`, and converts the other matrices to `floats`.
    pub fn new(quantization: Option<Scheme>, floats: Option<Format>) -> Self {
        Self { quantization, floats, ..Self::default() }
    }

    /// Holds as bytes the projections of `model` that would be floats, and its head, which may be the embedding too. A
    /// matrix whose rows are not whole blocks of 64 is left as it is.
    ///
    /// So is a head that follows a norm with a bias, as GPT-2's does. Some of its inputs are in the hundreds for every
    /// token, and would magnify the rounding of its weights into 2% of perplexity.
    pub fn with_floats_as_bytes(self, model: &Outline) -> Self {
        let has_final_bias = model.tensors().iter().any(|spec| spec.slot == Slot::FinalNormBias);
        Self { byte_projections: true, byte_head: (!has_final_bias).then(|| model.head_slot()), ..self }
    }

    /// The format that a tensor takes in memory.
    pub fn format_of(&self, spec: &TensorSpec) -> Format {
        if spec.is_vector() {
            return Format::F32;
        }
        if !spec.stored.is_float() {
            return spec.stored;
        }
        let wants_bytes = self.byte_head == Some(spec.slot) || self.byte_projections && spec.is_projection();
        match self.quantization {
            Some(scheme) if spec.is_projection() => scheme.into(),
            _ if wants_bytes && spec.matrix_shape().1.is_multiple_of(BYTE_BLOCK) => {
                Scheme::new(Code::Int8).with_grouping(Grouping::Block(BYTE_BLOCK)).into()
            }
            _ => self.floats.unwrap_or(spec.stored),
        }
    }

    /// The bytes that a tensor takes in memory.
    ///
    /// # Errors
    /// If its format is not valid for its shape.
    pub fn footprint(&self, spec: &TensorSpec) -> Result<usize, Error> {
        Ok(self.format_of(spec).footprint(&spec.shape)? + spec.extra_bytes)
    }

    /// The bytes that loading a tensor takes for a moment, beyond its footprint.
    ///
    /// # Errors
    /// If its format is not valid for its shape.
    pub fn working_bytes(&self, spec: &TensorSpec) -> Result<usize, Error> {
        if spec.is_quantized() {
            // The scales are converted from their stored type in a buffer of their own.
            return Ok(spec.stored.part_bytes(&spec.shape, Part::Scales)?);
        }
        Ok(Quantizer::new(self.format_of(spec)).working_bytes(&spec.shape)? + spec.transposing_bytes())
    }
}
