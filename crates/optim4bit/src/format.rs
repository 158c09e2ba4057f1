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
        Self { width, block: 128, rounding: Rounding::Stochastic }
    }

    /// Sets how many values share a scale: a power of two from 16 to 2048. The default is 128.
    pub const fn with_block_size(self, block: usize) -> Self {
        Self { block, ..self }
    }

    /// Sets the rounding. The default is stochastic.
    pub const fn with_rounding(self, rounding: Rounding) -> Self {
        Self { rounding, ..self }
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
        require(valid, "the block size", self.block, "a power of two from 16 to 2048")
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
        (4 * len.div_ceil(self.block) * self.scales_per_block(moment), len.next_multiple_of(LANES) * self.bits() / 8)
    }

    pub(crate) fn span_bytes(self, moment: Moment, len: usize) -> usize {
        let (scales, codes) = self.span_parts(moment, len);
        scales + codes
    }

    pub(crate) fn bytes(self, moment: Moment, len: usize) -> usize {
        len / SPAN * self.span_bytes(moment, SPAN) + self.span_bytes(moment, len % SPAN)
    }
}

/// How both moments are stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Precision {
    pub(crate) first: MomentFormat,
    pub(crate) second: MomentFormat,
    pub(crate) packed_from: usize,
}

impl Precision {
    /// Ordinary Adam.
    pub const BITS_32: Self = Self::new(MomentFormat::BITS_32, MomentFormat::BITS_32);
    /// About 2.1 bytes a weight.
    pub const BITS_8: Self = Self::new(MomentFormat::BITS_8, MomentFormat::BITS_8);
    /// About 1.1 bytes a weight.
    pub const BITS_4: Self = Self::new(MomentFormat::bits_4(Levels::Nf4), MomentFormat::bits_4(Levels::Log));

    /// A format for each moment. Tensors of fewer than 4,096 values stay at 32 bits.
    pub const fn new(first: MomentFormat, second: MomentFormat) -> Self {
        Self { first, second, packed_from: 4096 }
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
        let [first, second] = self.formats(len);
        Ok(first.bytes(Moment::First, len) + second.bytes(Moment::Second, len))
    }

    pub(crate) fn validate(self) -> Result<(), Error> {
        self.first.validate().and(self.second.validate())
    }
}
