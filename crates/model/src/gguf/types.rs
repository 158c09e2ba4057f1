//! The types that a GGUF file's tensors are written in.

use tightfit_quant_core::half::f16;

/// The number of values that share a scale in Q8_0.
const Q8_BLOCK: usize = 32;
/// The bytes of such a block: an f16 scale, and then a byte for each value.
const Q8_BLOCK_BYTES: usize = 2 + Q8_BLOCK;

/// How a GGUF file's matrices are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GgufType {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// bfloat16.
    Bf16,
    /// Bytes in blocks of 32, each with an f16 scale. A matrix whose rows are not whole blocks stays in f16.
    Q8_0,
}

impl GgufType {
    /// Its number as the type of one tensor.
    pub(super) fn tensor_type_id(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Bf16 => 30,
            Self::Q8_0 => 8,
        }
    }

    /// Its number as the type of most of a file's tensors.
    pub(super) fn file_type_id(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Bf16 => 32,
            Self::Q8_0 => 7,
        }
    }

    /// The type that a matrix with this many columns takes when this one is asked for.
    pub(super) fn for_columns(self, columns: usize) -> Self {
        if self == Self::Q8_0 && !columns.is_multiple_of(Q8_BLOCK) { Self::F16 } else { self }
    }

    /// The bytes that this many values take.
    pub(super) fn bytes(self, values: usize) -> usize {
        match self {
            Self::F32 => 4 * values,
            Self::F16 | Self::Bf16 => 2 * values,
            Self::Q8_0 => values / Q8_BLOCK * Q8_BLOCK_BYTES,
        }
    }
}

/// Quantizes one block to Q8_0.
pub(super) fn encode_q8_block(values: &[f32; Q8_BLOCK]) -> [u8; Q8_BLOCK_BYTES] {
    let absmax = values.iter().map(|value| value.abs()).fold(0.0, f32::max);
    let scale = absmax / 127.0;
    let inverse_scale = if scale > 0.0 { scale.recip() } else { 0.0 };
    let mut block = [0; Q8_BLOCK_BYTES];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (code, value) in block[2..].iter_mut().zip(values) {
        *code = (value * inverse_scale).round() as i8 as u8;
    }
    block
}
