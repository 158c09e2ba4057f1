//! The levels of one block. A first moment has an exact zero; a second has none unless its whole block is zero.

use tightfit_quant_core::simd::{Floats, Ints, Line, Simd};
use tightfit_quant_core::{Code, Scheme};

use super::Codec;
use crate::format::{Levels, Moment, Width};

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
    fn new(s: S, codec: Codec, largest: f32, smallest: f32) -> Self;

    fn value(self, codes: Ints<S>) -> Floats<S>;

    /// The upper of the two levels around a value if it is more than `threshold` of the way there, else the lower.
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S>;
}

#[inline(always)]
fn choose<S: Simd>(values: Floats<S>, threshold: Floats<S>, code: Ints<S>, low: Floats<S>, high: Floats<S>) -> Ints<S> {
    (values - low).if_greater((high - low) * threshold, (code + 1).as_floats(), code.as_floats()).bits()
}

/// Any sixteen ascending levels.
#[derive(Clone, Copy)]
pub(super) struct Table<S: Simd> {
    levels: Floats<S>,
    /// Level `i + 1` in lane `i`.
    next: Floats<S>,
}

impl<S: Simd> Grid<S> for Table<S> {
    #[inline(always)]
    fn new(s: S, codec: Codec, largest: f32, smallest: f32) -> Self {
        let Width::Bits4(levels) = codec.format.width else { unreachable!("only 4-bit codes have a table") };
        let lanes = Ints::lane_numbers(s);
        // Keeps a positive block's lowest level from underflowing to zero.
        let floor = s.splat(largest.min(f32::MIN_POSITIVE));
        let levels = match (codec.moment, levels) {
            (Moment::First, Levels::Nf4) => s.load(&NF4) * largest,
            (Moment::First, Levels::Linear) => s.load(&SIGNED_LINEAR) * largest,
            (Moment::First, Levels::Dynamic) => s.load(&SIGNED_DYNAMIC) * largest,
            (Moment::First, Levels::Log) => s.load(&SIGNED_LOG) * largest,
            (Moment::Second, Levels::Linear) => ((lanes + 1).to_floats() * (largest / 16.0)).max(floor),
            (Moment::Second, Levels::Dynamic) => (s.load(&POSITIVE_DYNAMIC) * largest).max(floor),
            (Moment::Second, Levels::Nf4 | Levels::Log) => {
                let (lowest, width) = bit_range(largest, smallest, 4);
                (((s.load(&NF4) + 1.0) * (width as f32 / 2.0)).round() + lowest).as_floats()
            }
        };
        Self { levels, next: levels.lookup(lanes + 1) }
    }

    #[inline(always)]
    fn value(self, codes: Ints<S>) -> Floats<S> {
        self.levels.lookup(codes)
    }

    #[inline(always)]
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S> {
        // Lane 15 of `next` has wrapped round, so the count must stop at 14.
        let below = self.next.count_below(values).to_floats().clamp(0.0, 14.0).round();
        choose(values, threshold, below, self.levels.lookup(below), self.next.lookup(below))
    }
}

/// 255 evenly spaced levels around zero, stored plus 128.
#[derive(Clone, Copy)]
pub(super) struct Even {
    step: f32,
    per_step: f32,
}

impl<S: Simd> Grid<S> for Even {
    #[inline(always)]
    fn new(_: S, _: Codec, largest: f32, _: f32) -> Self {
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
#[derive(Clone, Copy)]
pub(super) struct Geometric {
    lowest: u32,
    step: u32,
    per_step: f32,
    last_gap: f32,
}

/// The bits of the lowest level, and how many bit patterns lie above it. A far smaller value is raised to that level,
/// which shortens its step, so that it does not coarsen the whole block.
#[inline(always)]
fn bit_range(largest: f32, smallest: f32, code_bits: usize) -> (u32, u32) {
    let octaves = if code_bits == 4 { 24 } else { 64 };
    let lowest = smallest.min(largest).to_bits().max(largest.to_bits().saturating_sub(octaves << 23));
    (lowest, largest.to_bits() - lowest)
}

impl<S: Simd> Grid<S> for Geometric {
    #[inline(always)]
    fn new(_: S, codec: Codec, largest: f32, smallest: f32) -> Self {
        let (lowest, width) = bit_range(largest, smallest, codec.format.bits());
        let (step, last_gap) = if codec.format.bits() == 4 { (width / 15, 14.0) } else { (width / 255, 254.0) };
        Self { lowest, step, per_step: 1.0 / step.max(1) as f32, last_gap }
    }

    #[inline(always)]
    fn value(self, codes: Ints<S>) -> Floats<S> {
        (codes * self.step + self.lowest).as_floats()
    }

    #[inline(always)]
    fn code(self, values: Floats<S>, threshold: Floats<S>) -> Ints<S> {
        let steps = (values.bits() + self.lowest.wrapping_neg()).to_floats() * self.per_step;
        let below = (steps - 0.5).clamp(0.0, self.last_gap).round();
        let low = self.value(below);
        choose(values, threshold, below, low, (low.bits() + self.step).as_floats())
    }
}
