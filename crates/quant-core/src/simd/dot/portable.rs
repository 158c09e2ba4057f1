//! The dot products by their definitions, for any CPU.

use super::{Bf16Dot, ByteDot};
use crate::simd::portable::Portable;
use crate::simd::{Floats, Ints, Simd};

/// It has the arithmetic and the integer tiles of AVX-512 VNNI, so that any machine tests those.
impl ByteDot for Portable {
    type Simd = Self;
    const OFFSET: u8 = 128;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        Simd::enable(self, kernel)
    }

    #[inline(always)]
    fn add_products(self, mut sums: Ints<Self>, offset: Ints<Self>, signed: Ints<Self>) -> Ints<Self> {
        for (lane, sum) in sums.raw.iter_mut().enumerate() {
            for byte in 0..4 {
                let a = (offset.raw[lane] >> (8 * byte)) as u8;
                let b = (signed.raw[lane] >> (8 * byte)) as i8;
                *sum = sum.wrapping_add_signed(i32::from(a) * i32::from(b));
            }
        }
        sums
    }
}

impl Bf16Dot for Portable {
    type Simd = Self;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        Simd::enable(self, kernel)
    }

    #[inline(always)]
    fn add_products(self, sums: Floats<Self>, a: Ints<Self>, b: Ints<Self>) -> Floats<Self> {
        let upper = (a & 0xFFFF_0000).as_floats() * (b & 0xFFFF_0000).as_floats();
        let lower = (a << 16).as_floats() * (b << 16).as_floats();
        sums + upper + lower
    }
}
