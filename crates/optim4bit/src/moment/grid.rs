//! Grids: the levels that the codes of one block stand for.
//!
//! A first moment's grid has an exact zero. A second moment decodes to zero only where it was zero.

use tightfit_quant_core::internal::simd::{Floats, Ints, Line, Simd};
use tightfit_quant_core::{Code, Scheme};

use super::Codec;
use crate::format::{Levels, Moment};

const NF4: Line = Scheme::new(Code::Nf4).levels();
const SIGNED_LINEAR: Line = {
    let mut levels = [-1.0; 16];
    let mut code = 1;
    while code < 16 {
        levels[code] = (code as f32 - 8.0) / 7.0;
        code += 1;
    }
    levels
};
#[rustfmt::skip]
const SIGNED_DYNAMIC: Line = [
    -1.0, -0.6625, -0.4375, -0.2125, -0.0775, -0.0325, -0.0055, 0.0, 0.0055, 0.0325, 0.0775, 0.2125, 0.4375, 0.6625, 0.8875, 1.0,
];
#[rustfmt::skip]
const SIGNED_LOG: Line = [
    -1.0, -0.5, -0.25, -0.125, -0.0625, -0.03125, -0.015625, 0.0, 0.0078125, 0.015625, 0.03125, 0.0625, 0.125, 0.25, 0.5, 1.0,
];
#[rustfmt::skip]
const POSITIVE_DYNAMIC: Line = [
    0.00055, 0.00325, 0.00775, 0.02125, 0.04375, 0.06625, 0.08875, 0.15625, 0.26875, 0.38125, 0.49375, 0.60625, 0.71875, 0.83125, 0.94375, 1.0,
];

/// Calls a function that is generic over the grid of `codec` and the bytes in a line of its codes.
macro_rules! with_grid {
    ($codec:expr, $function:ident($($argument:expr),*)) => {
        match ($codec.format.width, $codec.moment) {
            (Width::Bits8, Moment::First) => $function::<S, grid::Even, 16>($($argument),*),
            (Width::Bits8, Moment::Second) => $function::<S, grid::Geometric, 16>($($argument),*),
            (Width::Bits4(crate::Levels::Log), Moment::Second) => $function::<S, grid::Geometric, 8>($($argument),*),
            _ => $function::<S, grid::Table<S>, 8>($($argument),*),
        }
    };
}
pub(super) use with_grid;

/// The levels of one block, and the way between values and their codes.
pub(super) trait Grid<S: Simd>: Copy {
    /// The part of the grid that is the same for every block.
    type Shape: Copy;

    fn shape(s: S, codec: Codec) -> Self::Shape;

    /// The grid of a block with these scales. A format with one scale gives it as both.
    fn new(s: S, shape: Self::Shape, largest: f32, smallest: f32) -> Self;

    /// The levels that `codes` stand for.
    fn value(self, codes: Ints<S>) -> Floats<S>;

    /// Rounds each value to the code of the level above it if it is more than `threshold` of the way there, and
    /// otherwise to that of the level below.
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S>;
}

/// Adds `step` to `count` in the lanes where a value exceeds its bound.
#[inline(always)]
fn raised_above<S: Simd>(values: Floats<S>, bounds: Floats<S>, count: Ints<S>, step: u32) -> Ints<S> {
    values.if_greater(bounds, (count + step).as_floats(), count.as_floats()).bits()
}

/// A grid of any sixteen ascending levels.
#[derive(Clone, Copy)]
pub(super) struct Table<S: Simd> {
    s: S,
    levels: Floats<S>,
    /// Levels 4, 8, 12 and 15 are where the search for a code starts. Each fills a vector.
    landmarks: [Floats<S>; 4],
    /// Lane `i` of these holds levels `2i`, `2i + 1` and `2i + 2`. With AVX2, a lookup among eight lanes takes a third
    /// of the work of one among sixteen.
    triples: [Floats<S>; 3],
}

/// How a table's unit levels become a block's.
#[derive(Clone, Copy)]
pub(super) enum Stretch {
    /// Levels from −1 to 1 are multiplied by the largest absolute value.
    Signed,
    /// Levels above 0 and up to 1 are multiplied by the largest value.
    Positive,
    /// Levels from 0 to 1 are spread over the bit patterns from the smallest value to the largest.
    Logarithmic,
}

/// A table's levels before they are fitted to a block.
#[derive(Clone, Copy)]
pub(super) struct UnitLevels<S: Simd> {
    unit: Floats<S>,
    stretch: Stretch,
}

impl<S: Simd> Grid<S> for Table<S> {
    type Shape = UnitLevels<S>;

    #[inline(always)]
    fn shape(s: S, codec: Codec) -> Self::Shape {
        let levels = codec.format.levels().expect("only 4-bit codes have a table");
        let (unit, stretch) = match (codec.moment, levels) {
            (Moment::First, Levels::Nf4) => (s.load(&NF4), Stretch::Signed),
            (Moment::First, Levels::Linear) => (s.load(&SIGNED_LINEAR), Stretch::Signed),
            (Moment::First, Levels::Dynamic) => (s.load(&SIGNED_DYNAMIC), Stretch::Signed),
            (Moment::First, Levels::Log) => (s.load(&SIGNED_LOG), Stretch::Signed),
            (Moment::Second, Levels::Linear) => ((Ints::lane_numbers(s) + 1).to_floats() / 16.0, Stretch::Positive),
            (Moment::Second, Levels::Dynamic) => (s.load(&POSITIVE_DYNAMIC), Stretch::Positive),
            (Moment::Second, Levels::Nf4 | Levels::Log) => ((s.load(&NF4) + 1.0) / 2.0, Stretch::Logarithmic),
        };
        UnitLevels { unit, stretch }
    }

    #[inline(always)]
    fn new(s: S, shape: Self::Shape, largest: f32, smallest: f32) -> Self {
        let UnitLevels { unit, stretch } = shape;
        let lanes = Ints::lane_numbers(s);
        let levels = match stretch {
            Stretch::Signed => unit * largest,
            // The lowest level of a positive block must not underflow to zero.
            Stretch::Positive => (unit * largest).max(s.splat(largest.min(f32::MIN_POSITIVE))),
            Stretch::Logarithmic => {
                let range = BitRange::of_grid(largest, smallest, 4);
                ((unit * range.width() as f32).round() + range.lowest).as_floats()
            }
        };
        let zeros = s.splat_int(0);
        let evens = lanes + lanes;
        Self {
            s,
            levels,
            landmarks: [
                levels.lookup(zeros + 4),
                levels.lookup(zeros + 8),
                levels.lookup(zeros + 12),
                levels.lookup(zeros + 15),
            ],
            triples: [levels.lookup(evens), levels.lookup(evens + 1), levels.lookup(evens + 2)],
        }
    }

    #[inline(always)]
    fn value(self, codes: Ints<S>) -> Floats<S> {
        self.levels.lookup(codes)
    }

    #[inline(always)]
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S> {
        let [fourth, eighth, twelfth, highest] = self.landmarks;
        let [lows, middles, highs] = self.triples;

        // A binary search finds the triple of levels that a value lies in.
        let triple = raised_above(values, eighth, self.s.splat_int(0), 4);
        let triple = raised_above(values, values.if_greater(eighth, twelfth, fourth), triple, 2);
        let triple = raised_above(values, highs.lookup_low(triple), triple, 1);
        let low = lows.lookup_low(triple);
        let middle = middles.lookup_low(triple);
        let high = highs.lookup_low(triple);

        // The middle level then decides between the triple's two gaps. The last triple has only one gap.
        let capped = values.min(highest);
        let level_below = capped.if_greater(middle, middle, low);
        let level_above = capped.if_greater(middle, high, middle);
        let code_below = raised_above(capped, middle, triple + triple, 1);
        raised_above(values - level_below, (level_above - level_below) * threshold, code_below, 1)
    }
}

/// A grid of 255 evenly spaced levels around zero, which has the code 128.
#[derive(Clone, Copy)]
pub(super) struct Even {
    step: f32,
    per_step: f32,
}

impl<S: Simd> Grid<S> for Even {
    type Shape = ();

    fn shape(_: S, _: Codec) {}

    #[inline(always)]
    fn new(_: S, (): (), largest: f32, _: f32) -> Self {
        let step = largest / 127.0;
        Self { step, per_step: if step.is_normal() { step.recip() } else { 0.0 } }
    }

    #[inline(always)]
    fn value(self, codes: Ints<S>) -> Floats<S> {
        (codes.to_floats() - 128.0) * self.step
    }

    #[inline(always)]
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S> {
        (values * self.per_step - (threshold - 0.5)).clamp(-127.0, 127.0).round() + 128
    }
}

/// A grid whose levels are evenly spaced in the floats' bit patterns. Those are a piecewise linear logarithm.
///
/// Rounding is unbiased in the value's fourth root. Unbiased in the value itself it leaves most values low, and the
/// median step 15% long; unbiased in the logarithm, the median step is 9% short.
#[derive(Clone, Copy)]
pub(super) struct Geometric {
    /// The bits of the lowest level.
    lowest: u32,
    /// The number of bit patterns from one level to the next.
    step: u32,
    per_step: f32,
    /// The highest code.
    last: f32,
    /// This raises the threshold in the middle of a gap, to the second order of rounding in the fourth root.
    bend: f32,
}

/// The number of bit patterns from a float to its double.
const OCTAVE: u32 = 1 << 23;

/// The most bit patterns that one logarithmic grid spans. A wider block is [split](super::split) if its format allows.
#[inline(always)]
pub(super) fn widest_range(code_bits: usize) -> u32 {
    OCTAVE * if code_bits == 4 { 24 } else { 64 }
}

/// A range of floats that are not negative, given by the bits of its ends.
#[derive(Clone, Copy)]
pub(super) struct BitRange {
    pub lowest: u32,
    pub highest: u32,
}

impl BitRange {
    /// The range of a logarithmic grid for a block with these scales. A value below the widest range is raised to the
    /// lowest level, which shortens its step.
    #[inline(always)]
    fn of_grid(largest: f32, smallest: f32, code_bits: usize) -> Self {
        let highest = largest.to_bits();
        let floor = highest.saturating_sub(widest_range(code_bits));
        Self { lowest: smallest.to_bits().min(highest).max(floor), highest }
    }

    /// The number of bit patterns from one end to the other.
    #[inline(always)]
    fn width(self) -> u32 {
        self.highest.saturating_sub(self.lowest)
    }

    /// Whether the ends lie more than `widest` apart. Every change of grids rounds the values once more, so a range
    /// that `was_too_wide` stays so until it is well within that.
    #[inline(always)]
    pub fn is_too_wide(self, widest: u32, was_too_wide: bool) -> bool {
        let margin = if was_too_wide { 4 * OCTAVE } else { 0 };
        self.width() > widest - margin
    }
}

impl Geometric {
    /// A grid of 255 levels over about this many octaves, whose highest is `largest`.
    pub fn descending(largest: f32, octaves: u32) -> Self {
        let step = (octaves << 15).min(largest.to_bits().saturating_sub(1) / 254);
        Self::with_step(largest.to_bits() - 254 * step, step, 254.0)
    }

    /// A grid of at least two `levels`, from one end of `range` to the other.
    #[inline(always)]
    pub fn spanning(range: BitRange, levels: u32) -> Self {
        let gaps = levels - 1;
        let grid = Self::with_step(range.lowest, range.width() / gaps, gaps as f32);
        // Bent further, a threshold would leave its gap.
        Self { bend: grid.bend.min(1.0), ..grid }
    }

    #[inline(always)]
    fn with_step(lowest: u32, step: u32, last: f32) -> Self {
        const NATS_PER_BIT_PATTERN: f32 = std::f32::consts::LN_2 / (1 << 23) as f32;
        Self {
            lowest,
            step,
            per_step: 1.0 / step.max(1) as f32,
            last,
            bend: step as f32 * (NATS_PER_BIT_PATTERN / 8.0),
        }
    }
}

impl<S: Simd> Grid<S> for Geometric {
    /// The number of bits in a code.
    type Shape = usize;

    #[inline(always)]
    fn shape(_: S, codec: Codec) -> usize {
        codec.format.bits()
    }

    #[inline(always)]
    fn new(_: S, bits: usize, largest: f32, smallest: f32) -> Self {
        let range = BitRange::of_grid(largest, smallest, bits);
        // Each branch divides by a constant, which is far cheaper than dividing by a variable.
        let step = if bits == 4 { range.width() / 15 } else { range.width() / 255 };
        let last = if bits == 4 { 15.0 } else { 255.0 };
        Self::with_step(range.lowest, step, last)
    }

    #[inline(always)]
    fn value(self, codes: Ints<S>) -> Floats<S> {
        (codes * self.step + self.lowest).as_floats()
    }

    #[inline(always)]
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S> {
        let steps = (values.bits() + self.lowest.wrapping_neg()).to_floats() * self.per_step;
        let threshold = (threshold - threshold * threshold) * self.bend + threshold;
        (steps - (threshold - 0.5)).clamp(0.0, self.last).round()
    }
}
