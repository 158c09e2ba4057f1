//! What a packed tensor's bytes mean, and how many there are.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Error;

/// Scales that share one second-level scale under double quantization.
pub(crate) const NESTED_BLOCK: usize = 256;
const MAX_BLOCK: usize = 1 << 24;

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
}

/// The levels that a code chooses among.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Code {
    /// Sixteen quantiles of the normal distribution.
    Nf4,
    /// bitsandbytes' 4-bit float.
    Fp4,
    /// Evenly spaced, 4 bits.
    Int4,
    /// Evenly spaced, 8 bits.
    Int8,
}

/// Which values share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Grouping {
    /// All of them.
    Tensor,
    /// Those with the same first index: a row of a weight matrix.
    Channel,
    /// This many in row-major order. Blocks cross rows, and the last may be short.
    Block(usize),
}

/// Where an integer code's levels sit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symmetry {
    /// `level · scale`, centred on zero.
    Symmetric,
    /// `(code − zero_point) · scale`, with a one-byte zero point. Zero stays exact.
    ZeroPoint,
    /// `code · scale + offset`, both in bf16: 32 bits a group.
    Affine,
}

/// A quantized format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scheme {
    code: Code,
    grouping: Grouping,
    symmetry: Symmetry,
    double_quant: bool,
}

/// One of the buffers of a packed tensor. All are little-endian; those that a format lacks are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Part {
    /// The floats, or the codes. Two 4-bit codes share a byte, the first in the high nibble.
    Codes,
    /// One a group: f32; bf16 when affine; a byte that indexes the map under double quantization.
    Scales,
    /// One a group: a one-byte zero point, or a bf16 offset when affine.
    Offsets,
    /// Double quantization: an f32 for every 256 scales.
    NestedScales,
    /// Double quantization: one f32, added to every scale.
    NestedOffset,
    /// Double quantization: 256 f32 that scale bytes index. Empty for bitsandbytes' dynamic map.
    NestedMap,
}

impl Part {
    pub(crate) const ALL: [Part; 6] =
        [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset, Part::NestedMap];
}

impl Code {
    /// Bits in a code.
    pub const fn bits(self) -> usize {
        if matches!(self, Code::Int8) { 8 } else { 4 }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Code::Int4 | Code::Int8)
    }
}

impl Scheme {
    /// Symmetric, without double quantization; blocks of 64 at 4 bits and a scale per channel at 8, as in
    /// bitsandbytes.
    pub const fn new(code: Code) -> Self {
        let grouping = if code.bits() == 8 { Grouping::Channel } else { Grouping::Block(64) };
        Self { code, grouping, symmetry: Symmetry::Symmetric, double_quant: false }
    }

    /// Sets which values share a scale.
    pub const fn with_grouping(self, grouping: Grouping) -> Self {
        Self { grouping, ..self }
    }

    /// Sets where the levels sit. Only the integer codes can be asymmetric.
    pub const fn with_symmetry(self, symmetry: Symmetry) -> Self {
        Self { symmetry, ..self }
    }

    /// Sets whether the scales are themselves quantized to 8 bits. Affine scales cannot be.
    pub const fn with_double_quant(self, double_quant: bool) -> Self {
        Self { double_quant, ..self }
    }

    /// The levels.
    pub const fn code(self) -> Code {
        self.code
    }

    /// Which values share a scale.
    pub const fn grouping(self) -> Grouping {
        self.grouping
    }

    /// Where the levels sit.
    pub const fn symmetry(self) -> Symmetry {
        self.symmetry
    }

    /// Whether the scales are quantized.
    pub const fn double_quant(self) -> bool {
        self.double_quant
    }

    fn validate(self) -> Result<(), Error> {
        let unsupported = |reason| Err(Error::Unsupported { reason });
        match (self.grouping, self.symmetry) {
            (Grouping::Block(size), _) if !(1..=MAX_BLOCK).contains(&size) => {
                Err(Error::BlockSize { size, max: MAX_BLOCK })
            }
            (_, Symmetry::ZeroPoint | Symmetry::Affine) if !self.code.is_integer() => {
                unsupported("NF4 and FP4 are symmetric; use INT4 or INT8 for asymmetric levels")
            }
            (_, Symmetry::Affine) if self.double_quant => {
                unsupported("affine scales are already 16 bits and cannot be double-quantized")
            }
            _ => Ok(()),
        }
    }
}

impl Format {
    /// Bytes that a tensor of `shape` takes in this format.
    pub fn footprint(self, shape: &[usize]) -> Result<usize, Error> {
        let layout = Layout::new(self, shape)?;
        Ok(Part::ALL.iter().map(|&part| layout.bytes(part)).sum())
    }

    /// Bytes in one part of a tensor of `shape`.
    pub fn part_bytes(self, shape: &[usize], part: Part) -> Result<usize, Error> {
        Ok(Layout::new(self, shape)?.bytes(part))
    }

    /// The scheme, unless this is a float format.
    pub const fn scheme(self) -> Option<Scheme> {
        if let Format::Quantized(scheme) = self { Some(scheme) } else { None }
    }

    pub(crate) fn bits(self) -> usize {
        match self {
            Format::F32 => 32,
            Format::F16 | Format::Bf16 => 16,
            Format::Quantized(scheme) => scheme.code.bits(),
        }
    }
}

impl From<Scheme> for Format {
    fn from(scheme: Scheme) -> Self {
        Format::Quantized(scheme)
    }
}

/// A format resolved against a shape: the one table of sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Layout {
    pub format: Format,
    pub len: usize,
    pub group_len: usize,
    pub groups: usize,
}

impl Layout {
    pub fn new(format: Format, shape: &[usize]) -> Result<Self, Error> {
        // Room for 64 bits a value, so that no later sum or product needs a check.
        let bound = shape.iter().try_fold(64usize, |product, &side| product.checked_mul(side.max(1)));
        bound.ok_or_else(|| Error::ShapeOverflow { shape: shape.to_vec() })?;
        let len = shape.iter().product::<usize>();
        let Some(scheme) = format.scheme() else { return Ok(Self { format, len, group_len: len.max(1), groups: 0 }) };
        scheme.validate()?;
        let group_len = match scheme.grouping {
            Grouping::Tensor => len,
            Grouping::Channel => shape.iter().skip(1).product(),
            Grouping::Block(size) => size,
        }
        .max(1);
        Ok(Self { format, len, group_len, groups: len.div_ceil(group_len) })
    }

    pub fn bytes(&self, part: Part) -> usize {
        let (symmetry, nested) =
            self.format.scheme().map_or((Symmetry::Symmetric, false), |scheme| (scheme.symmetry, scheme.double_quant));
        match (part, symmetry, nested) {
            (Part::Codes, ..) => (self.len * self.format.bits()).div_ceil(8),
            (Part::Scales | Part::Offsets, Symmetry::Affine, _) => 2 * self.groups,
            (Part::Scales, _, true) | (Part::Offsets, Symmetry::ZeroPoint, _) => self.groups,
            (Part::Scales, _, false) => 4 * self.groups,
            (Part::NestedScales, _, true) => 4 * self.groups.div_ceil(NESTED_BLOCK),
            (Part::NestedOffset, _, true) => 4,
            _ => 0,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Code::Nf4 => "nf4",
            Code::Fp4 => "fp4",
            Code::Int4 => "int4",
            Code::Int8 => "int8",
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self {
            Format::F32 => return f.pad("f32"),
            Format::F16 => return f.pad("f16"),
            Format::Bf16 => return f.pad("bf16"),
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

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Part::Codes => "values",
            Part::Scales => "scales",
            Part::Offsets => "offsets",
            Part::NestedScales => "second-level scales",
            Part::NestedOffset => "second-level offsets",
            Part::NestedMap => "second-level levels",
        })
    }
}
