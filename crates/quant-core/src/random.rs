//! Random numbers that are a function of a seed and a position.

use crate::simd::{Floats, Ints, Simd};

/// A stream of random numbers, which is read by position. It has no state that changes, so results depend neither on
/// the order of the work nor on the number of threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Random(u64);

/// Scrambles the bits of `x` with the finaliser of SplitMix64.
fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

impl Random {
    /// The stream for `seed`.
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    /// Derives an independent stream for `label`, which may be the number of a step or of a layer.
    pub fn fork(self, label: u64) -> Self {
        Self(mix(!self.bits(label)))
    }

    /// Derives an independent stream for `name`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |stream, byte| stream.fork(byte.into()))
    }

    /// The 64 uniform bits at `position`.
    pub fn bits(self, position: u64) -> u64 {
        const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
        let steps = position.wrapping_add(1);
        mix(self.0.wrapping_add(steps.wrapping_mul(GOLDEN_GAMMA)))
    }

    /// The number at `position`, uniformly distributed in `[0, 1)`.
    pub fn uniform(self, position: u64) -> f32 {
        (self.bits(position) >> 40) as f32 / (1 << 24) as f32
    }

    /// The number at `position`, with the standard normal distribution.
    pub fn normal(self, position: u64) -> f32 {
        // This is the Box-Muller transform, of the two halves of the bits.
        let bits = self.bits(position);
        let unit = |half: u32| (f64::from(half) + 0.5) / 2f64.powi(32);
        let radius = (-2.0 * unit((bits >> 32) as u32).ln()).sqrt();
        let angle = std::f64::consts::TAU * unit(bits as u32);
        (radius * angle.cos()) as f32
    }

    /// What [`lanes`](Self::lanes) depends on beside the position, for a device that draws the same numbers itself.
    #[doc(hidden)]
    #[inline(always)]
    pub fn lane_keys(self) -> [u32; 2] {
        [self.0 as u32, (self.0 >> 32) as u32]
    }

    /// Fills each lane with 32 uniform bits, for the sixteen positions from `position`. These are cheaper to compute
    /// than [`bits`](Self::bits), and unrelated to them.
    #[doc(hidden)]
    #[inline(always)]
    pub fn lanes<S: Simd>(self, s: S, position: usize) -> Ints<S> {
        let [low_key, high_key] = self.lane_keys();
        let counters = Ints::lane_numbers(s) + (position as u32).wrapping_add(low_key);
        let x = counters * 0x9E37_79B1;
        let x = (x ^ x >> 16 ^ high_key) * 0x7FEB_352D;
        let x = (x ^ x >> 15) * 0x846C_A68B;
        x ^ x >> 16
    }
}

impl<S: Simd> Ints<S> {
    /// Turns each lane, which must be below 2¹⁶, into a fraction strictly between 0 and 1.
    #[inline(always)]
    pub fn fraction(self) -> Floats<S> {
        (self.to_floats() + 0.5) * (1.0 / 65536.0)
    }
}
