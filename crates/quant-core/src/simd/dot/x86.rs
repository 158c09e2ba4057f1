//! The dot products of AVX2 and AVX-512, with and without VNNI, and of AVX-512 BF16.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;

use super::{Bf16Dot, ByteDot};
use crate::simd::avx2::Avx2;
use crate::simd::avx512::Avx512;
use crate::simd::intrinsics::{extension, intrinsics};
use crate::simd::{Floats, Ints, Simd};

extension! {
    /// Proof that the CPU has AVX-VNNI, as well as what [`Avx2`] needs.
    AvxVnni(Avx2) if is_x86_feature_detected!("avxvnni"), enables "avxvnni,avx2,fma,f16c"
}

extension! {
    /// Proof that the CPU has AVX-512 VNNI, as well as what [`Avx512`] needs.
    Avx512Vnni(Avx512) if is_x86_feature_detected!("avx512vnni"),
    enables "avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
}

extension! {
    /// Proof that the CPU has AVX-512 BF16, as well as what [`Avx512`] needs.
    Avx512Bf16(Avx512) if is_x86_feature_detected!("avx512bf16"),
    enables "avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
}

impl ByteDot for Avx2 {
    type Simd = Self;
    const OFFSET: u8 = 128;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        Simd::enable(self, kernel)
    }

    intrinsics! {
        fn add_products(self, sums: Ints<Self>, offset: Ints<Self>, signed: Ints<Self>) -> Ints<Self> {
            let mut raw = sums.raw;
            for (h, sums) in raw.iter_mut().enumerate() {
                let products = _mm256_maddubs_epi16(cast(offset.raw[h]), cast(signed.raw[h]));
                *sums = cast(_mm256_add_epi16(cast(*sums), products));
            }
            Ints::new(self, raw)
        }

        fn correction(self, sums: Ints<Self>) -> Ints<Self> {
            let mut raw = sums.raw;
            for sums in &mut raw {
                *sums = cast(_mm256_sub_epi16(_mm256_setzero_si256(), cast(*sums)));
            }
            Ints::new(self, raw)
        }

        fn widen(self, sums: Ints<Self>) -> Ints<Self> {
            let mut raw = sums.raw;
            for sums in &mut raw {
                *sums = cast(_mm256_madd_epi16(cast(*sums), _mm256_set1_epi16(1)));
            }
            Ints::new(self, raw)
        }
    }
}

impl ByteDot for AvxVnni {
    type Simd = Avx2;
    const OFFSET: u8 = 128;

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    intrinsics! {
        fn add_products(self, sums: Ints<Avx2>, offset: Ints<Avx2>, signed: Ints<Avx2>) -> Ints<Avx2> {
            let mut raw = sums.raw;
            for (h, sums) in raw.iter_mut().enumerate() {
                *sums = cast(_mm256_dpbusd_avx_epi32(cast(*sums), cast(offset.raw[h]), cast(signed.raw[h])));
            }
            Ints::new(self.0, raw)
        }
    }
}

impl ByteDot for Avx512 {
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

    intrinsics! {
        fn add_products(self, sums: Ints<Self>, offset: Ints<Self>, signed: Ints<Self>) -> Ints<Self> {
            let products = _mm512_maddubs_epi16(cast(offset.raw), cast(signed.raw));
            Ints::new(self, cast(_mm512_add_epi16(cast(sums.raw), products)))
        }

        fn correction(self, sums: Ints<Self>) -> Ints<Self> {
            Ints::new(self, cast(_mm512_sub_epi16(_mm512_setzero_si512(), cast(sums.raw))))
        }

        fn widen(self, sums: Ints<Self>) -> Ints<Self> {
            Ints::new(self, cast(_mm512_madd_epi16(cast(sums.raw), _mm512_set1_epi16(1))))
        }
    }
}

impl ByteDot for Avx512Vnni {
    type Simd = Avx512;
    const OFFSET: u8 = 128;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    intrinsics! {
        fn add_products(self, sums: Ints<Avx512>, offset: Ints<Avx512>, signed: Ints<Avx512>) -> Ints<Avx512> {
            Ints::new(self.0, cast(_mm512_dpbusd_epi32(cast(sums.raw), cast(offset.raw), cast(signed.raw))))
        }
    }
}

impl Bf16Dot for Avx512Bf16 {
    type Simd = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    #[inline(always)]
    fn add_products(self, sums: Floats<Avx512>, a: Ints<Avx512>, b: Ints<Avx512>) -> Floats<Avx512> {
        // SAFETY: `self` exists only after detection of the instruction, and any bits are valid in both types.
        let raw = unsafe {
            let [a, b] = std::mem::transmute::<[__m512; 2], [__m512bh; 2]>([a.raw, b.raw]);
            _mm512_dpbf16_ps(sums.raw, a, b)
        };
        Floats::new(self.0, raw)
    }
}
