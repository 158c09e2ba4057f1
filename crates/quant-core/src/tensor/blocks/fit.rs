//! Finding the scale and the offset that round a group of values with the least squared error.
//!
//! Each lane tries a pair of its own, so no sum crosses lanes, and every instruction set finds the same one.

use super::UNEVEN_LEVELS;
use crate::simd::{Floats, Ints, LANES, Line, Simd};

/// How often each lane's pair is fitted anew to the levels that it gives the values.
const REFITS: usize = 2;

/// The levels that a group's values are rounded to. A value is `level · scale + offset`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Levels {
    /// The whole numbers from `-half` to `half - 1`, with no offset. The scale may be negative.
    Centred { half: f32 },
    /// The whole numbers from -127 to 127, with no offset. llama.cpp's kernels cannot negate -128.
    Bytes,
    /// [`UNEVEN_LEVELS`], with no offset.
    Uneven,
    /// The whole numbers from zero to `top`, with an offset of at most `highest_offset`.
    WithOffset { top: f32, highest_offset: f32 },
}

/// A scale and an offset in each lane.
#[derive(Clone, Copy)]
pub(super) struct Candidates<S: Simd> {
    pub scale: Floats<S>,
    pub offset: Floats<S>,
}

/// Sums over a group, for each lane's candidate.
struct Sums<S: Simd> {
    levels: Floats<S>,
    squared_levels: Floats<S>,
    products: Floats<S>,
    error: Floats<S>,
}

#[inline(always)]
pub(super) fn nearest_half<S: Simd>(s: S, values: Floats<S>) -> Floats<S> {
    Floats::from_f16(s, &values.to_f16())
}

/// The reciprocal, or zero for a scale so small that its levels are all as good as zero.
#[inline(always)]
pub(super) fn inverse<S: Simd>(s: S, scale: Floats<S>) -> Floats<S> {
    scale.abs().if_greater(s.splat(1e-30), s.splat(1.0) / scale, s.splat(0.0))
}

impl Levels {
    /// The code of the level that is nearest to each of `steps`, which are values in units of the scale.
    #[inline(always)]
    pub fn code<S: Simd>(self, s: S, steps: Floats<S>) -> Ints<S> {
        match self {
            Self::Centred { half } => steps.clamp(-half, half - 1.0).round() + half as u32,
            Self::Bytes => steps.clamp(-127.0, 127.0).round(),
            Self::WithOffset { top, .. } => steps.clamp(0.0, top).round(),
            Self::Uneven => {
                let levels = s.load(&UNEVEN_LEVELS);
                let midpoints = (levels + levels.lookup(Ints::lane_numbers(s) + 1)) * 0.5;
                midpoints.count_below(steps)
            }
        }
    }

    #[inline(always)]
    fn nearest<S: Simd>(self, s: S, steps: Floats<S>) -> Floats<S> {
        let code = self.code(s, steps);
        match self {
            Self::Centred { half } => code.to_floats() - half,
            Self::Bytes | Self::WithOffset { .. } => code.to_floats(),
            Self::Uneven => s.load(&UNEVEN_LEVELS).lookup(code),
        }
    }

    #[inline(always)]
    fn sums<S: Simd>(self, s: S, values: &[f32], candidates: Candidates<S>) -> Sums<S> {
        let Candidates { scale, offset } = candidates;
        let inverse = inverse(s, scale);
        let zero = s.splat(0.0);
        let mut sums = Sums { levels: zero, squared_levels: zero, products: zero, error: zero };
        for &value in values {
            let shifted = s.splat(value) - offset;
            let level = self.nearest(s, shifted * inverse);
            let difference = level * scale - shifted;
            sums.levels = sums.levels + level;
            sums.squared_levels = sums.squared_levels + level * level;
            sums.products = sums.products + level * value;
            sums.error = sums.error + difference * difference;
        }
        sums
    }

    /// The lane whose candidate rounds `values` best.
    #[inline(always)]
    pub fn best_lane<S: Simd>(self, s: S, values: &[f32], candidates: Candidates<S>) -> usize {
        least(self.sums(s, values, candidates).error.to_array())
    }

    /// Candidates that spread the values over a little more or less than all levels. The first lane has the plain choice.
    #[inline(always)]
    fn first_candidates<S: Simd>(self, s: S, values: &[f32]) -> Candidates<S> {
        const SLACK: Line =
            [0.0, -0.15, 0.15, -0.3, 0.3, -0.45, 0.45, -0.6, 0.6, -0.75, 0.75, -0.9, 0.9, -1.1, 1.1, 1.4];
        let slack = s.load(&SLACK);
        let (mut low, mut high) = (values[0], values[0]);
        for &value in values {
            low = if value < low { value } else { low };
            high = if value > high { value } else { high };
        }
        let extreme = s.splat(if high > -low { high } else { low });
        let scale = match self {
            // The extreme value takes the side that has one level more.
            Self::Centred { half } => extreme / (slack + half) * -1.0,
            Self::Bytes => extreme.abs() / (slack.min(s.splat(0.0)) - slack.max(s.splat(0.0)) * 2.1 + 127.0),
            Self::Uneven => extreme / (slack * 15.0 + 127.0) * -1.0,
            Self::WithOffset { top, highest_offset } => {
                let low = low.min(highest_offset);
                return Candidates { scale: s.splat(high - low) / (slack + top), offset: s.splat(low) };
            }
        };
        Candidates { scale, offset: s.splat(0.0) }
    }

    /// The pair that suits the levels in `sums` best, by least squares.
    #[inline(always)]
    fn refit<S: Simd>(self, s: S, values: &[f32], sums: &Sums<S>) -> Candidates<S> {
        let mut offset = s.splat(0.0);
        if let Self::WithOffset { highest_offset, .. } = self {
            let total: f32 = values.iter().sum();
            let determinant = sums.squared_levels * values.len() as f32 - sums.levels * sums.levels;
            let unlimited = (sums.squared_levels * total - sums.levels * sums.products) * inverse(s, determinant);
            offset = unlimited.min(s.splat(highest_offset));
        }
        Candidates { scale: (sums.products - offset * sums.levels) * inverse(s, sums.squared_levels), offset }
    }

    /// The best scale and offset for `values`. If they are stored `in_f16`, only such pairs are tried.
    #[inline(always)]
    pub fn fit<S: Simd>(self, s: S, values: &[f32], in_f16: bool) -> (f32, f32) {
        let mut candidates = self.first_candidates(s, values);
        let mut best = candidates;
        let mut least_error = s.splat(f32::INFINITY);
        for _ in 0..=REFITS {
            if in_f16 {
                candidates.scale = nearest_half(s, candidates.scale);
                candidates.offset = nearest_half(s, candidates.offset);
            }
            let sums = self.sums(s, values, candidates);
            best.scale = least_error.if_greater(sums.error, candidates.scale, best.scale);
            best.offset = least_error.if_greater(sums.error, candidates.offset, best.offset);
            least_error = sums.error.min(least_error);
            candidates = self.refit(s, values, &sums);
        }
        let lane = least(least_error.to_array());
        (best.scale.to_array()[lane], best.offset.to_array()[lane])
    }
}

/// The first lane that has the least value.
#[inline(always)]
fn least(errors: Line) -> usize {
    let mut best = 0;
    for lane in 1..LANES {
        if errors[lane] < errors[best] {
            best = lane;
        }
    }
    best
}
