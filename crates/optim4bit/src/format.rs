//! How moments are stored, and how many bytes that takes.

use serde::{Deserialize, Serialize};
use tightfit_quant_core::simd::LANES;

use crate::Error;
use crate::error::require;

/// Values that are decoded, updated and encoded together. They stay in the first-level cache.
pub(crate) const SPAN: usize = 2048;

/// The sixteen levels of a 4-bit moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Levels {
    /// Quantiles of the normal distribution; for the second moment, of the log-normal.
    Nf4,
    /// Evenly spaced.
    Linear,
    /// The dynamic-exponent code: denser near zero.
    Dynamic,
    /// Evenly spaced in the logarithm.
    Log,
}

/// How a value between two levels is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Rounding {
    /// As the nearer. Changes smaller than half a gap are lost, which freezes a slow moment.
    Nearest,
    /// As either, at random, so that it is right on average. The draw depends on seed, name, step and position alone.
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
#[serde(deny_unknown_fields)]
pub struct MomentFormat {
    pub(crate) width: Width,
    pub(crate) block: usize,
    pub(crate) rounding: Rounding,
    pub(crate) double_quant: bool,
    pub(crate) scale_limits: (f32, f32),
}

/// Of the first and the second moment.
pub(crate) type Formats = [MomentFormat; 2];

/// Bytes of both moments for at most a span of values.
pub(crate) fn span_bytes([first, second]: Formats, len: usize) -> usize {
    first.span_bytes(Moment::First, len) + second.span_bytes(Moment::Second, len)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Moment {
    First,
    Second,
}

impl MomentFormat {
    /// Plain floats.
    pub const BITS_32: Self = Self::new(Width::Bits32);
    /// A byte a value: linear for the first moment, logarithmic for the second.
    pub const BITS_8: Self = Self::new(Width::Bits8);

    /// Half a byte a value.
    pub const fn bits_4(levels: Levels) -> Self {
        Self::new(Width::Bits4(levels))
    }

    const fn new(width: Width) -> Self {
        Self { width, block: 128, rounding: Rounding::Stochastic, double_quant: false, scale_limits: (0.0, f32::MAX) }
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
        Self { scale_limits: (min, if max == f32::INFINITY { f32::MAX } else { max }), ..self }
    }

    /// How many values share a scale.
    pub const fn block_size(self) -> usize {
        self.block
    }

    /// The levels, if it has 4 bits.
    pub const fn levels(self) -> Option<Levels> {
        if let Width::Bits4(levels) = self.width { Some(levels) } else { None }
    }

    /// Bits in a code.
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

    /// Bytes of scales, and then of codes, for at most a span of values.
    pub(crate) fn span_parts(self, moment: Moment, len: usize) -> (usize, usize) {
        let scales = len.div_ceil(self.block) * self.scales_per_block(moment);
        (
            if self.double_quant && scales > 0 { 4 + scales } else { 4 * scales },
            len.next_multiple_of(LANES) * self.bits() / 8,
        )
    }

    pub(crate) fn span_bytes(self, moment: Moment, len: usize) -> usize {
        let (scales, codes) = self.span_parts(moment, len);
        scales + codes
    }
}

/// How both moments are stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Precision {
    pub(crate) first: MomentFormat,
    pub(crate) second: MomentFormat,
    pub(crate) packed_from: usize,
    pub(crate) adaptive: bool,
}

impl Precision {
    /// Ordinary Adam.
    pub const BITS_32: Self = Self::new(MomentFormat::BITS_32, MomentFormat::BITS_32);
    /// About 2.1 bytes a weight.
    pub const BITS_8: Self = Self::new(MomentFormat::BITS_8, MomentFormat::BITS_8);
    /// About 1.1 bytes a weight.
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
        if len < self.packed_from { [MomentFormat::BITS_32; 2] } else { [self.first, self.second] }
    }

    /// Bytes of state for a tensor of `len` values.
    pub fn footprint(self, len: usize) -> Result<usize, Error> {
        self.validate()?;
        require(len < usize::MAX / 64, "the tensor's length", len, "small enough to address")?;
        Ok(len / SPAN * span_bytes(self.formats(len), SPAN) + span_bytes(self.formats(len), len % SPAN))
    }

    pub(crate) fn adapts(self, len: usize) -> bool {
        self.adaptive && len >= self.packed_from
    }

    pub(crate) fn validate(self) -> Result<(), Error> {
        self.first.validate().and(self.second.validate())
    }
}
