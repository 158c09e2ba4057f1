//! The levels of one block. A first moment has an exact zero; a second has one only where it was zero.

use tightfit_quant_core::simd::{Floats, Ints, Line, Simd};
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

pub(super) trait Grid<S: Simd>: Copy {
    /// What is the same for every block.
    type Shape: Copy;

    fn shape(s: S, codec: Codec) -> Self::Shape;

    fn new(s: S, shape: Self::Shape, largest: f32, smallest: f32) -> Self;

    fn value(self, codes: Ints<S>) -> Floats<S>;

    /// The upper of the two levels around a value if it is more than `threshold` of the way there, else the lower.
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S>;
}

/// `count`, plus `step` where a value exceeds its bound.
#[inline(always)]
fn raised_above<S: Simd>(values: Floats<S>, bounds: Floats<S>, count: Ints<S>, step: u32) -> Ints<S> {
    values.if_greater(bounds, (count + step).as_floats(), count.as_floats()).bits()
}

/// Any sixteen ascending levels.
#[derive(Clone, Copy)]
pub(super) struct Table<S: Simd> {
    s: S,
    levels: Floats<S>,
    /// Levels 4, 8, 12 and 15, each in every lane.
    landmarks: [Floats<S>; 4],
    /// Levels `2i`, `2i + 1` and `2i + 2` in lane `i`. With AVX2, a lookup among eight takes a third of the work.
    triples: [Floats<S>; 3],
}

/// How a table's unit levels become a block's.
#[derive(Clone, Copy)]
pub(super) enum Stretch {
    Signed,
    Positive,
    /// Over the bit patterns from the smallest value to the largest.
    Logarithmic,
}

impl<S: Simd> Grid<S> for Table<S> {
    type Shape = (Floats<S>, Stretch);

    #[inline(always)]
    fn shape(s: S, codec: Codec) -> Self::Shape {
        match (codec.moment, codec.format.levels().expect("only 4-bit codes have a table")) {
            (Moment::First, Levels::Nf4) => (s.load(&NF4), Stretch::Signed),
            (Moment::First, Levels::Linear) => (s.load(&SIGNED_LINEAR), Stretch::Signed),
            (Moment::First, Levels::Dynamic) => (s.load(&SIGNED_DYNAMIC), Stretch::Signed),
            (Moment::First, Levels::Log) => (s.load(&SIGNED_LOG), Stretch::Signed),
            (Moment::Second, Levels::Linear) => ((Ints::lane_numbers(s) + 1).to_floats() / 16.0, Stretch::Positive),
            (Moment::Second, Levels::Dynamic) => (s.load(&POSITIVE_DYNAMIC), Stretch::Positive),
            (Moment::Second, Levels::Nf4 | Levels::Log) => ((s.load(&NF4) + 1.0) / 2.0, Stretch::Logarithmic),
        }
    }

    #[inline(always)]
    fn new(s: S, (unit, stretch): Self::Shape, largest: f32, smallest: f32) -> Self {
        let lanes = Ints::lane_numbers(s);
        let levels = match stretch {
            Stretch::Signed => unit * largest,
            // The lowest level of a positive block must not underflow to zero.
            Stretch::Positive => (unit * largest).max(s.splat(largest.min(f32::MIN_POSITIVE))),
            Stretch::Logarithmic => {
                let (lowest, width) = bit_range(largest, smallest, 4);
                ((unit * width as f32).round() + lowest).as_floats()
            }
        };
        let (zeros, evens) = (s.splat_int(0), lanes + lanes);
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
        let (zero, [fourth, eighth, twelfth, highest]) = (self.s.splat_int(0), self.landmarks);
        let triple = raised_above(values, eighth, zero, 4);
        let triple = raised_above(values, values.if_greater(eighth, twelfth, fourth), triple, 2);
        let [lows, middles, highs] = self.triples;
        let triple = raised_above(values, highs.lookup_low(triple), triple, 1);
        let (low, middle, high) = (lows.lookup_low(triple), middles.lookup_low(triple), highs.lookup_low(triple));
        // The last triple has only one gap.
        let capped = values.min(highest);
        let (low, high) = (capped.if_greater(middle, middle, low), capped.if_greater(middle, high, middle));
        raised_above(values - low, (high - low) * threshold, raised_above(capped, middle, triple + triple, 1), 1)
    }
}

/// 255 evenly spaced levels around zero, stored plus 128.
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

/// Levels evenly spaced in the floats' bit patterns, which are a piecewise linear logarithm.
///
/// Rounding is unbiased in the value's fourth root. Unbiased in the value itself it leaves most values low, and the
/// median step 15% long; unbiased in the logarithm, the median step is 9% short.
#[derive(Clone, Copy)]
pub(super) struct Geometric {
    lowest: u32,
    step: u32,
    per_step: f32,
    last: f32,
    /// Raises the threshold in the middle of a gap, to the second order of rounding in the fourth root.
    bend: f32,
}

/// The bit patterns from a float to its double.
const OCTAVE: u32 = 1 << 23;

/// The most bit patterns that one logarithmic grid spans. A wider block is [split](super::split) if its format allows.
#[inline(always)]
pub(super) fn widest_range(code_bits: usize) -> u32 {
    OCTAVE * if code_bits == 4 { 24 } else { 64 }
}

/// Whether floats with these bits lie more than `widest` apart. Every change of grids rounds the values once more, so a
/// range that `was_too_wide` stays so until it is well within that.
#[inline(always)]
pub(super) fn is_too_wide([lowest, highest]: [u32; 2], widest: u32, was_too_wide: bool) -> bool {
    let margin = if was_too_wide { 4 * OCTAVE } else { 0 };
    highest.saturating_sub(lowest) > widest - margin
}

/// The bits of the lowest level, and how many bit patterns lie above it. A value below the widest range is raised to
/// that level, which shortens its step.
#[inline(always)]
fn bit_range(largest: f32, smallest: f32, code_bits: usize) -> (u32, u32) {
    let floor = largest.to_bits().saturating_sub(widest_range(code_bits));
    let lowest = smallest.to_bits().min(largest.to_bits()).max(floor);
    (lowest, largest.to_bits().saturating_sub(lowest))
}

impl Geometric {
    /// 255 levels over about this many octaves, the highest being `largest`.
    pub fn descending(largest: f32, octaves: u32) -> Self {
        let step = (octaves << 15).min(largest.to_bits().saturating_sub(1) / 254);
        Self::with_step(largest.to_bits() - 254 * step, step, 254.0)
    }

    /// At least two `levels`, from the float with the bits `lowest` to that with the bits `highest`.
    #[inline(always)]
    pub fn spanning(lowest: u32, highest: u32, levels: u32) -> Self {
        let gaps = levels - 1;
        let grid = Self::with_step(lowest, highest.saturating_sub(lowest) / gaps, gaps as f32);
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
    /// Bits in a code.
    type Shape = usize;

    #[inline(always)]
    fn shape(_: S, codec: Codec) -> usize {
        codec.format.bits()
    }

    #[inline(always)]
    fn new(_: S, bits: usize, largest: f32, smallest: f32) -> Self {
        let (lowest, width) = bit_range(largest, smallest, bits);
        let (step, last) = if bits == 4 { (width / 15, 15.0) } else { (width / 255, 255.0) };
        Self::with_step(lowest, step, last)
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
