use crate::simd::{Floats, Ints, Simd};

/// Random numbers addressed by position, so that results depend on neither order nor thread count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Random(u64);

/// The SplitMix64 finaliser.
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

    /// An independent stream for each `label`, such as a step or a layer.
    pub fn fork(self, label: u64) -> Self {
        Self(mix(!self.bits(label)))
    }

    /// An independent stream for each `name`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self, |stream, byte| stream.fork(byte.into()))
    }

    /// 64 uniform bits.
    pub fn bits(self, position: u64) -> u64 {
        mix(self.0.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)))
    }

    /// Uniform in `[0, 1)`.
    pub fn uniform(self, position: u64) -> f32 {
        (self.bits(position) >> 40) as f32 / (1 << 24) as f32
    }

    /// Standard normal.
    pub fn normal(self, position: u64) -> f32 {
        let bits = self.bits(position);
        let unit = |half: u32| (f64::from(half) + 0.5) / 2f64.powi(32);
        let radius = (-2.0 * unit((bits >> 32) as u32).ln()).sqrt();
        (radius * (std::f64::consts::TAU * unit(bits as u32)).cos()) as f32
    }

    /// 32 uniform bits in each lane, for the sixteen positions from `position`. A cheaper stream than `bits`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn lanes<S: Simd>(self, s: S, position: usize) -> Ints<S> {
        let x = (Ints::lane_numbers(s) + (position as u32).wrapping_add(self.0 as u32)) * 0x9E37_79B1;
        let x = (x ^ x >> 16 ^ (self.0 >> 32) as u32) * 0x7FEB_352D;
        let x = (x ^ x >> 15) * 0x846C_A68B;
        x ^ x >> 16
    }
}

impl<S: Simd> Ints<S> {
    /// Lanes below 2¹⁶ as a fraction strictly between 0 and 1.
    #[inline(always)]
    pub fn fraction(self) -> Floats<S> {
        (self.to_floats() + 0.5) * (1.0 / 65536.0)
    }
}
