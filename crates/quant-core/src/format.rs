//! The formats that a tensor can be stored in.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::layout::Layout;
use crate::{BlockType, Blocks, Error};

const MAX_BLOCK_SIZE: usize = 1 << 24;

/// How a tensor's values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// Codes of 4 or 8 bits, with a scale for each group of them.
    Quantized(Scheme),
    /// llama.cpp's blocks, exactly as a GGUF file has them.
    Blocks(Blocks),
}

/// The set of levels that values are rounded to. Each value is stored as a code, which names one of the levels.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Code {
    /// Sixteen quantiles of the normal distribution.
    Nf4,
    /// bitsandbytes' 4-bit float.
    Fp4,
    /// Evenly spaced levels, in 4 bits.
    Int4,
    /// Evenly spaced levels, in 8 bits.
    Int8,
}

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Grouping {
    /// The whole tensor has one scale.
    Tensor,
    /// Values with the same first index share a scale. In a weight matrix, those are a row.
    Channel,
    /// This many consecutive values, in row-major order, share a scale. Blocks cross rows, and the last may be short.
    Block(usize),
}

/// How the levels of an integer code are placed over a group's range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symmetry {
    /// A value is `level · scale`, and the levels are centred on zero.
    Symmetric,
    /// A value is `(code − zero_point) · scale`, with a one-byte zero point. Zero stays exact.
    ZeroPoint,
    /// A value is `code · scale + offset`. The scale and the offset are bf16, so they take 32 bits for each group.
    Affine,
}

/// A quantized format: its levels, and how its scales are shared and stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scheme {
    code: Code,
    grouping: Grouping,
    symmetry: Symmetry,
    double_quant: bool,
}

/// One of the buffers of a packed tensor. All are little-endian, and those that a format does not use are empty.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// The floats, the whole blocks, or the codes. Two 4-bit codes share a byte, with the first in the high nibble.
    #[strum(to_string = "values")]
    Codes,
    /// The scale of each group. It is an f32, or a bf16 in an affine scheme. Under double quantization it is a byte
    /// that indexes the [map](Self::NestedMap).
    #[strum(to_string = "scales")]
    Scales,
    /// The one-byte zero point of each group, or its bf16 offset in an affine scheme.
    #[strum(to_string = "offsets")]
    Offsets,
    /// Under double quantization, an f32 that multiplies the levels of each 256 scales.
    #[strum(to_string = "second-level scales")]
    NestedScales,
    /// Under double quantization, one f32 that is added to every scale.
    #[strum(to_string = "second-level offsets")]
    NestedOffset,
    /// Under double quantization, the 256 f32 levels that the scales' bytes index. It is empty if those are
    /// bitsandbytes' dynamic map.
    #[strum(to_string = "second-level levels")]
    NestedMap,
}

impl Part {
    /// Every part, in the order in which a tensor holds and stores them.
    pub(crate) const ALL: [Part; 6] =
        [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset, Part::NestedMap];
}

impl Code {
    /// The number of bits in one code.
    pub const fn bits(self) -> usize {
        if matches!(self, Code::Int8) { 8 } else { 4 }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Code::Int4 | Code::Int8)
    }
}

impl Scheme {
    /// A symmetric scheme without double quantization. As in bitsandbytes, 4-bit codes have a scale for each block of
    /// 64 values, and 8-bit codes have one for each channel.
    pub const fn new(code: Code) -> Self {
        let grouping = if code.bits() == 8 { Grouping::Channel } else { Grouping::Block(64) };
        Self { code, grouping, symmetry: Symmetry::Symmetric, double_quant: false }
    }

    /// Sets which values share a scale.
    pub const fn with_grouping(self, grouping: Grouping) -> Self {
        Self { grouping, ..self }
    }

    /// Sets how the levels are placed. Only the integer codes can be asymmetric.
    pub const fn with_symmetry(self, symmetry: Symmetry) -> Self {
        Self { symmetry, ..self }
    }

    /// Sets whether the scales are themselves quantized to 8 bits. Affine scales cannot be.
    pub const fn with_double_quant(self, double_quant: bool) -> Self {
        Self { double_quant, ..self }
    }

    /// The set of levels.
    pub const fn code(self) -> Code {
        self.code
    }

    /// Which values share a scale.
    pub const fn grouping(self) -> Grouping {
        self.grouping
    }

    /// How the levels are placed.
    pub const fn symmetry(self) -> Symmetry {
        self.symmetry
    }

    /// Whether the scales are themselves quantized.
    pub const fn double_quant(self) -> bool {
        self.double_quant
    }

    /// Checks that the settings can be used, and used together.
    pub(crate) fn validate(self) -> Result<(), Error> {
        if let Grouping::Block(size) = self.grouping
            && !(1..=MAX_BLOCK_SIZE).contains(&size)
        {
            return Err(Error::BlockSize { size, max: MAX_BLOCK_SIZE });
        }
        if self.symmetry != Symmetry::Symmetric && !self.code.is_integer() {
            let reason = "NF4 and FP4 are symmetric; use INT4 or INT8 for asymmetric levels";
            return Err(Error::Unsupported { reason });
        }
        if self.symmetry == Symmetry::Affine && self.double_quant {
            let reason = "affine scales are already 16 bits and cannot be double-quantized";
            return Err(Error::Unsupported { reason });
        }
        Ok(())
    }
}

impl Format {
    /// The bytes that a tensor of `shape` takes in this format.
    ///
    /// # Errors
    /// [`Error::ShapeOverflow`] if the size overflows, [`Error::BlockSize`] if the scheme's block size is impossible,
    /// and [`Error::Unsupported`] if the scheme's settings cannot be combined, or rows are not whole
    /// [`Blocks`].
    pub fn footprint(self, shape: &[usize]) -> Result<usize, Error> {
        let layout = Layout::new(self, shape)?;
        Ok(Part::ALL.iter().map(|&part| layout.bytes(part)).sum())
    }

    /// The bytes that one part of a tensor of `shape` takes.
    ///
    /// # Errors
    /// The same as those of [`footprint`](Self::footprint).
    pub fn part_bytes(self, shape: &[usize], part: Part) -> Result<usize, Error> {
        Ok(Layout::new(self, shape)?.bytes(part))
    }

    /// The number of values that share a scale in a tensor of `shape`. In a float format, that is all of them.
    ///
    /// # Errors
    /// The same as those of [`footprint`](Self::footprint).
    #[doc(hidden)]
    pub fn group_len(self, shape: &[usize]) -> Result<usize, Error> {
        Ok(Layout::new(self, shape)?.group_len)
    }

    /// The scheme, if it is [`Quantized`](Self::Quantized).
    pub const fn scheme(self) -> Option<Scheme> {
        if let Format::Quantized(scheme) = self { Some(scheme) } else { None }
    }

    /// The type of its blocks, if it is llama.cpp's.
    pub const fn block_type(self) -> Option<BlockType> {
        if let Format::Blocks(blocks) = self { Some(blocks.block_type()) } else { None }
    }

    /// Whether it holds each value as a float.
    pub const fn is_float(self) -> bool {
        matches!(self, Format::F32 | Format::F16 | Format::Bf16)
    }

    /// The bytes of [`Part::Codes`] that this many values from its start take.
    #[doc(hidden)]
    #[inline(always)]
    pub fn code_bytes(self, values: usize) -> usize {
        match self.block_type() {
            // Every block's length is a power of two, and this is in the product's inner loops.
            Some(block) => ((values + block.values() - 1) >> block.values().trailing_zeros()) * block.bytes(),
            None => (values * self.bits()).div_ceil(8),
        }
    }

    /// The bits that one value takes, without its share of the scales. That of a block has its share, rounded up.
    #[doc(hidden)]
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Format::F32 => 32,
            Format::F16 | Format::Bf16 => 16,
            Format::Quantized(scheme) => scheme.code.bits(),
            Format::Blocks(blocks) => (8 * blocks.block_type().bytes()).div_ceil(blocks.block_type().values()),
        }
    }
}

impl From<Scheme> for Format {
    fn from(scheme: Scheme) -> Self {
        Format::Quantized(scheme)
    }
}

impl From<BlockType> for Format {
    fn from(block_type: BlockType) -> Self {
        Format::Blocks(block_type.into())
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self {
            Format::F32 => return f.pad("f32"),
            Format::F16 => return f.pad("f16"),
            Format::Bf16 => return f.pad("bf16"),
            Format::Blocks(blocks) => return blocks.block_type().fmt(f),
            Format::Quantized(scheme) => scheme,
        };
        let symmetry = match scheme.symmetry {
            Symmetry::Symmetric => "",
            Symmetry::ZeroPoint => " zero-point",
            Symmetry::Affine => " affine",
        };
        let grouping = match scheme.grouping {
            Grouping::Tensor => "per tensor".into(),
            Grouping::Channel => "per channel".into(),
            Grouping::Block(size) => format!("block {size}"),
        };
        let nested = if scheme.double_quant { ", double-quantized" } else { "" };
        f.pad(&format!("{}{symmetry} ({grouping}{nested})", scheme.code))
    }
}
