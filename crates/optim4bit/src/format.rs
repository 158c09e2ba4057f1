//! How moments are stored, and how many bytes that takes.

use serde::{Deserialize, Serialize};
use tightfit_quant_core::internal::simd::LANES;

use crate::Error;
use crate::error::require;

/// The number of values in a span, which are decoded, updated and encoded together. They stay in the first-level cache.
pub const SPAN: usize = 2048;

/// The sixteen levels of a 4-bit moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Levels {
    /// The levels are quantiles of the normal distribution or, for the second moment, of the log-normal.
    Nf4,
    /// The levels are evenly spaced.
    Linear,
    /// The levels are those of the dynamic-exponent code, which are denser near zero.
    Dynamic,
    /// The levels are evenly spaced in the logarithm.
    Log,
}

/// How a value between two levels is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// It becomes the nearer level. Changes smaller than half a gap are lost, which freezes a slow moment.
    Nearest,
    /// It becomes either level at random, so that it is right on average. The draw depends only on the seed, the
    /// parameter's name, the step and the position.
    Stochastic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Width {
    Bits32,
    Bits8,
    Bits4(Levels),
}

/// How one moment is stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default = "MomentFormat::stored_default", deny_unknown_fields)]
pub struct MomentFormat {
    pub(crate) width: Width,
    pub(crate) block: usize,
    pub(crate) rounding: Rounding,
    pub(crate) double_quant: bool,
    pub(crate) scale_limits: (f32, f32),
}

/// The formats of one tensor's moments. A state file holds them as a list of two.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[MomentFormat; 2]", into = "[MomentFormat; 2]")]
pub(crate) struct Formats {
    pub first: MomentFormat,
    pub second: MomentFormat,
}

impl Formats {
    /// The bytes that both moments of `len` values take. `len` is at most a span.
    pub fn span_bytes(self, len: usize) -> usize {
        self.first.span_bytes(Moment::First, len) + self.second.span_bytes(Moment::Second, len)
    }

    pub fn validate(self) -> Result<(), Error> {
        self.first.validate()?;
        self.second.validate()
    }
}

impl From<[MomentFormat; 2]> for Formats {
    fn from([first, second]: [MomentFormat; 2]) -> Self {
        Self { first, second }
    }
}

impl From<Formats> for [MomentFormat; 2] {
    fn from(formats: Formats) -> Self {
        [formats.first, formats.second]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    First,
    Second,
}

impl MomentFormat {
    /// The moment is stored as plain floats.
    pub const BITS_32: Self = Self::new(Width::Bits32);
    /// Each value takes a byte. The levels are linear for the first moment, and logarithmic for the second.
    pub const BITS_8: Self = Self::new(Width::Bits8);

    /// A format in which each value takes half a byte.
    pub const fn bits_4(levels: Levels) -> Self {
        Self::new(Width::Bits4(levels))
    }

    const fn new(width: Width) -> Self {
        Self { width, block: 128, rounding: Rounding::Stochastic, double_quant: false, scale_limits: (0.0, f32::MAX) }
    }

    /// The format that supplies the fields that a stored one lacks.
    const fn stored_default() -> Self {
        Self::BITS_32
    }

    /// Sets how many values share a scale: a power of two from 16 to 2048. The default is 128.
    pub const fn with_block_size(self, block: usize) -> Self {
        Self { block, ..self }
    }

    /// Sets the rounding. The default is stochastic.
    pub const fn with_rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
    }

    /// Sets whether scales take one byte instead of four, which pays for smaller blocks. The default is no.
    pub const fn with_double_quant(self, double_quant: bool) -> Self {
        Self { double_quant, ..self }
    }

    /// Keeps each block's scale from `min` to `max`, unless the block is all zero; larger values are clipped. The scale
    /// is the block's largest value: of the second moment, or of the first over the root of the second.
    pub const fn with_scale_limits(self, min: f32, max: f32) -> Self {
        // A state file's JSON cannot hold infinity.
        let max = if max == f32::INFINITY { f32::MAX } else { max };
        Self { scale_limits: (min, max), ..self }
    }

    /// How many values share a scale.
    pub const fn block_size(self) -> usize {
        self.block
    }

    /// The levels, if it has 4 bits.
    pub const fn levels(self) -> Option<Levels> {
        if let Width::Bits4(levels) = self.width { Some(levels) } else { None }
    }

    /// The number of bits that each value takes, apart from the scales.
    pub const fn bits(self) -> usize {
        match self.width {
            Width::Bits32 => 32,
            Width::Bits8 => 8,
            Width::Bits4(_) => 4,
        }
    }

    pub(crate) fn validate(self) -> Result<(), Error> {
        let valid = self.block.is_power_of_two() && (LANES..=SPAN).contains(&self.block);
        require(valid, "the block size", self.block, "a power of two from 16 to 2048")?;
        let (min, max) = self.scale_limits;
        let limits = format_args!("{min} to {max}");
        require(min >= 0.0 && min <= max && max.is_normal(), "the scales' range", limits, "ascending, from 0 or more")
    }

    /// A block has its largest value as a scale, and on a logarithmic grid its smallest as well.
    pub(crate) fn scales_per_block(self, moment: Moment) -> usize {
        match (self.width, moment) {
            (Width::Bits32, _) => 0,
            (Width::Bits8 | Width::Bits4(Levels::Log | Levels::Nf4), Moment::Second) => 2,
            _ => 1,
        }
    }

    /// The bytes that the scales of `len` values take. `len` is at most a span.
    pub(crate) fn scale_bytes(self, moment: Moment, len: usize) -> usize {
        let scales = len.div_ceil(self.block) * self.scales_per_block(moment);
        // Double quantization stores one float, and a byte for each scale.
        if self.double_quant && scales > 0 { size_of::<f32>() + scales } else { size_of::<f32>() * scales }
    }

    /// The bytes that the codes of `len` values take. They fill whole vectors.
    pub(crate) fn code_bytes(self, len: usize) -> usize {
        len.next_multiple_of(LANES) * self.bits() / 8
    }

    pub(crate) fn span_bytes(self, moment: Moment, len: usize) -> usize {
        self.scale_bytes(moment, len) + self.code_bytes(len)
    }
}

/// How both moments are stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Precision {
    pub(crate) first: MomentFormat,
    pub(crate) second: MomentFormat,
    /// The length below which a tensor keeps 32-bit moments.
    pub(crate) packed_from: usize,
    pub(crate) adaptive: bool,
}

impl Default for Precision {
    fn default() -> Self {
        Self::BITS_4
    }
}

impl Precision {
    /// The 32-bit moments of ordinary Adam, which take 8 bytes a weight.
    pub const BITS_32: Self = Self::new(MomentFormat::BITS_32, MomentFormat::BITS_32);
    /// 8-bit moments, which take about 2.1 bytes a weight.
    pub const BITS_8: Self = Self::new(MomentFormat::BITS_8, MomentFormat::BITS_8);
    /// 4-bit moments, which take about 1.1 bytes a weight. This is the default.
    pub const BITS_4: Self = Self::new(MomentFormat::bits_4(Levels::Nf4), MomentFormat::bits_4(Levels::Log));

    /// In the bytes of [`BITS_4`](Self::BITS_4), each tensor gets the levels and block sizes that suit the kurtosis of
    /// its gradients. Keeping [statistics](crate::Statistics) for that reads each gradient twice more.
    pub const ADAPTIVE: Self = Self { adaptive: true, ..Self::BITS_4 };

    /// A format for each moment. Tensors of fewer than 4,096 values stay at 32 bits.
    pub const fn new(first: MomentFormat, second: MomentFormat) -> Self {
        Self { first, second, packed_from: 4096, adaptive: false }
    }

    /// Sets the length below which a tensor's moments stay at 32 bits.
    pub const fn with_packing_from(self, len: usize) -> Self {
        Self { packed_from: len, ..self }
    }

    /// The formats of the first and second moment of a tensor of `len` values.
    pub fn formats(self, len: usize) -> [MomentFormat; 2] {
        self.formats_for(len).into()
    }

    pub(crate) fn formats_for(self, len: usize) -> Formats {
        if len < self.packed_from {
            return Formats { first: MomentFormat::BITS_32, second: MomentFormat::BITS_32 };
        }
        Formats { first: self.first, second: self.second }
    }

    /// The bytes that the moments of a tensor of `len` values take.
    ///
    /// # Errors
    /// If a format's block size or scale limits are out of range, or `len` is too large to address.
    pub fn footprint(self, len: usize) -> Result<usize, Error> {
        self.validate()?;
        require(len < usize::MAX / 64, "the tensor's length", len, "small enough to address")?;
        let formats = self.formats_for(len);
        let whole_spans = len / SPAN;
        Ok(whole_spans * formats.span_bytes(SPAN) + formats.span_bytes(len % SPAN))
    }

    /// Whether a tensor of `len` values gets its formats from its gradients.
    pub(crate) fn adapts(self, len: usize) -> bool {
        self.adaptive && len >= self.packed_from
    }

    pub(crate) fn validate(self) -> Result<(), Error> {
        Formats { first: self.first, second: self.second }.validate()
    }
}
