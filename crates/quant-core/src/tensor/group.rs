//! A group is the values that share a scale. This is how its scale and offset are chosen from its range.

use half::bf16;

use crate::simd::{Floats, Simd};
use crate::{Code, Scheme, Symmetry};

/// The most that an integer code's highest level may stand for. The gap to the largest float absorbs rounding errors.
const LARGEST_VALUE: f32 = f32::MAX * (1.0 - 8.0 * f32::EPSILON);

/// The parameters of one group. Its values are `(level − zero) · scale + offset`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Group {
    pub scale: f32,
    pub zero: f32,
    pub offset: f32,
}

/// The least and the greatest scale that a group may get.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ScaleLimits {
    pub min: f32,
    pub max: f32,
}

impl ScaleLimits {
    pub const NONE: Self = Self { min: 0.0, max: f32::MAX };

    /// The scale, within these limits, at which `steps` levels cover `span`.
    #[inline(always)]
    fn scale_for(self, span: f64, steps: f32) -> f32 {
        // A scale that underflowed to zero would zero the whole group.
        let least = if span > 0.0 { f32::from_bits(1) } else { 0.0 };
        let scale = (span / f64::from(steps)) as f32;
        scale.max(least).clamp(self.min, self.max)
    }
}

impl Group {
    /// The group whose levels cover `low..=high`, as far as its scale can stay within `limits` and every level can
    /// stand for a finite value.
    #[inline(always)]
    pub fn fit(scheme: Scheme, low: f32, high: f32, limits: ScaleLimits) -> Self {
        let (_, top) = scheme.level_range();
        match scheme.symmetry() {
            Symmetry::Symmetric => {
                let magnitude = low.abs().max(high.abs());
                let scale = limits.scale_for(f64::from(magnitude), top);
                let largest_scale = if scheme.code().is_integer() { LARGEST_VALUE / top } else { f32::MAX };
                Group { scale: scale.min(largest_scale), zero: 0.0, offset: 0.0 }
            }
            Symmetry::ZeroPoint => {
                let low = f64::from(low.min(0.0));
                let high = f64::from(high.max(0.0));
                // The zero point is a share of the levels, and not `low / scale`, so that a limited scale clips both
                // ends alike.
                let zero = if low < 0.0 { (f64::from(top) * low / (low - high)).round_ties_even() } else { 0.0 };
                let zero = zero as f32;
                let scale = limits.scale_for(high - low, top);
                let largest_scale = LARGEST_VALUE / zero.max(top - zero);
                Group { scale: scale.min(largest_scale), zero, offset: 0.0 }
            }
            Symmetry::Affine => {
                // The offset is rounded down and the scale up, so that the levels still cover the range.
                let offset = 0.0 - bf16_at_least(-low);
                let scale = bf16_at_least(limits.scale_for(f64::from(high) - f64::from(offset), top));
                let largest_scale = bf16_at_most(LARGEST_VALUE / top - offset / top);
                Group { scale: scale.min(largest_scale), zero: 0.0, offset }
            }
        }
    }

    /// What to divide a value by to find its level. It is the scale, except that a scale of zero puts every value at
    /// level zero.
    #[inline(always)]
    pub fn divisor(self) -> f32 {
        if self.scale == 0.0 { f32::INFINITY } else { self.scale }
    }

    /// The value that `level` stands for.
    #[inline(always)]
    pub fn value(self, level: f32) -> f32 {
        (level - self.zero) * self.scale + self.offset
    }

    /// The values that `levels` stand for. The multiply-add is not fused, so every instruction set gives the same bits.
    #[inline(always)]
    pub fn values<S: Simd>(self, levels: Floats<S>) -> Floats<S> {
        (levels - self.zero) * self.scale + self.offset
    }
}

impl Scheme {
    /// The lowest and the highest level that packing gives to a value.
    #[inline(always)]
    pub(super) fn level_range(self) -> (f32, f32) {
        let codes = (1 << self.code().bits()) as f32;
        match (self.code(), self.symmetry()) {
            (Code::Nf4 | Code::Fp4, _) => (-1.0, 1.0),
            (_, Symmetry::Symmetric) => (1.0 - codes / 2.0, codes / 2.0 - 1.0),
            _ => (0.0, codes - 1.0),
        }
    }
}

/// The nearest bf16 at or above `value`, short of infinity.
fn bf16_at_least(value: f32) -> f32 {
    let carry = if value > 0.0 { 0xFFFF } else { 0 };
    f32::from_bits((value.to_bits() + carry) & 0xFFFF_0000).min(bf16::MAX.to_f32())
}

/// The nearest bf16 at or below a positive `value`.
fn bf16_at_most(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0xFFFF_0000)
}
