//! The thresholds of rounding.

use tightfit_quant_core::Random;
use tightfit_quant_core::internal::simd::{Floats, Ints, LANES, Simd};

use crate::Rounding;

/// The fractional parts of the golden ratio and of √2, in 32 bits.
const PER_STEP: u32 = 0x9E37_79B9;
const PER_POSITION: u32 = 0x6A09_E667;

/// Stochastic thresholds go round the unit interval from a seeded start, by one irrational share for each step and
/// another for each position. That covers it more evenly than fresh draws would, so errors cancel sooner.
#[derive(Clone, Copy)]
pub(crate) struct Dither(u32);

impl Dither {
    pub fn new(random: Random, step: u64) -> Self {
        Self((random.bits(0) as u32).wrapping_add((step as u32).wrapping_mul(PER_STEP)))
    }

    /// Its place in the unit interval, as a fraction of 2³².
    pub fn turns(self) -> u32 {
        self.0
    }

    /// The same sequence, `position` places further on.
    pub fn at(self, position: usize) -> Self {
        Self(self.0.wrapping_add((position as u32).wrapping_mul(PER_POSITION)))
    }

    /// A sequence that turns at another rate than the values' own.
    pub(super) fn for_scales(self) -> Self {
        Self(self.0.wrapping_mul(7))
    }

    /// The threshold here, as what to add to a number before its last sixteen bits are dropped.
    pub(super) fn carry(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// The thresholds from here on. Rounding to nearest has a threshold of one half everywhere.
    #[inline(always)]
    pub(super) fn thresholds<S: Simd>(self, s: S, rounding: Rounding) -> Thresholds<S> {
        match rounding {
            Rounding::Nearest => Thresholds { turns: s.splat_int(1 << 31), per_line: 0 },
            Rounding::Stochastic => Thresholds {
                turns: Ints::lane_numbers(s) * PER_POSITION + self.0,
                per_line: PER_POSITION.wrapping_mul(LANES as u32),
            },
        }
    }
}

/// The thresholds of consecutive positions, a line at a time.
pub(super) struct Thresholds<S: Simd> {
    /// Each lane's place in the unit interval, as a fraction of 2³².
    turns: Ints<S>,
    per_line: u32,
}

impl<S: Simd> Thresholds<S> {
    /// The thresholds of the next sixteen positions, strictly between 0 and 1.
    #[inline(always)]
    pub fn next(&mut self) -> Floats<S> {
        let thresholds = (self.turns >> 16).fraction();
        self.turns = self.turns + self.per_line;
        thresholds
    }

    /// Passes over the thresholds of this many lines.
    #[inline(always)]
    pub fn skip(&mut self, lines: usize) {
        self.turns = self.turns + self.per_line.wrapping_mul(lines as u32);
    }
}
