//! AVX-512: a vector is one register.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;

use super::avx2::Avx2;
use super::intrinsics::intrinsics;
use super::{LANES, Simd};

/// Proof that the CPU has AVX-512 F, BW, DQ and VL, as well as what [`Avx2`] needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(Avx2);

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        if present { Avx2::detect().map(Self) } else { None }
    }
}

/// `kernel` is inlined into this function, and so is compiled with its features.
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

type Raw = __m512;

/// Defines operations that are each one expression over whole registers.
macro_rules! registerwise {
    ($($name:ident($($argument:ident: $type:ty),*) = $value:expr;)*) => {
        intrinsics! {$(fn $name(self, $($argument: $type),*) -> Raw { cast($value) })*}
    };
}

impl Simd for Avx512 {
    type Raw = Raw;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only after `detect` has found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn raw_load(self, bytes: &[u8; 64]) -> Raw {
        // SAFETY: AVX-512 was detected, and the unaligned load covers exactly the 64 bytes.
        unsafe { _mm512_loadu_ps(bytes.as_ptr().cast()) }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn raw_store(self, a: Raw) -> [u32; LANES] {
        cast(a)
    }

    registerwise! {
        raw_splat(bits: u32) = _mm512_set1_ps(f32::from_bits(bits));
        raw_from_u8(bytes: &[u8; 16]) = _mm512_cvtepu8_epi32(cast(*bytes));
        raw_from_i8(bytes: &[u8; 16]) = _mm512_cvtepi8_epi32(cast(*bytes));
        raw_from_u16(bytes: &[u8; 32]) = _mm512_cvtepu16_epi32(cast(*bytes));
        raw_from_f16(bytes: &[u8; 32]) = _mm512_cvtph_ps(cast(*bytes));
        raw_from_nibbles(bytes: &[u8; 8]) = _mm512_srlv_epi32(
            _mm512_mask_set1_epi32(
                _mm512_set1_epi32(cast::<_, [i32; 2]>(*bytes)[0]),
                0xFF00,
                cast::<_, [i32; 2]>(*bytes)[1],
            ),
            _mm512_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24),
        );
        add(a: Raw, b: Raw) = _mm512_add_ps(a, b);
        sub(a: Raw, b: Raw) = _mm512_sub_ps(a, b);
        mul(a: Raw, b: Raw) = _mm512_mul_ps(a, b);
        div(a: Raw, b: Raw) = _mm512_div_ps(a, b);
        min(a: Raw, b: Raw) = _mm512_min_ps(a, b);
        max(a: Raw, b: Raw) = _mm512_max_ps(a, b);
        sqrt(a: Raw) = _mm512_sqrt_ps(a);
        mul_add(a: Raw, b: Raw, c: Raw) = _mm512_fmadd_ps(a, b, c);
        select_greater(a: Raw, b: Raw, yes: Raw, no: Raw) =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes);
        round_to_int(a: Raw) = _mm512_cvtps_epi32(a);
        int_to_float(a: Raw) = _mm512_cvtepi32_ps(cast(a));
        int_add(a: Raw, b: Raw) = _mm512_add_epi32(cast(a), cast(b));
        int_mul(a: Raw, b: Raw) = _mm512_mullo_epi32(cast(a), cast(b));
        and(a: Raw, b: Raw) = _mm512_and_ps(a, b);
        xor(a: Raw, b: Raw) = _mm512_xor_ps(a, b);
        shift_left(a: Raw, bits: u32) = _mm512_sllv_epi32(cast(a), _mm512_set1_epi32(bits as i32));
        shift_right(a: Raw, bits: u32) = _mm512_srlv_epi32(cast(a), _mm512_set1_epi32(bits as i32));
        lookup(table: Raw, index: Raw) = _mm512_permutexvar_ps(cast(index), table);
        lookup_bytes(table: &[u8; 16], indices: Raw) =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), cast(indices));
        raw_spread(values: &[f32; 4]) = _mm512_permutexvar_ps(
            _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3),
            _mm512_castps128_ps512(cast(*values)),
        );
    }

    #[inline(always)]
    fn raw_to_nibbles(self, a: Raw) -> [u8; 8] {
        self.0.pair_nibbles(self.raw_to_u8(a))
    }

    intrinsics! {
        fn raw_load_quads(self, quads: [&[u8; 16]; 4]) -> Raw {
            let [low, high] = self.0.raw_load_quads(quads);
            _mm512_insertf32x8::<1>(_mm512_castps256_ps512(low), high)
        }

        fn transpose_quarters(self, r: [Raw; 4]) -> [Raw; 4] {
            let [low0, high0] = [_mm512_unpacklo_ps(r[0], r[1]), _mm512_unpackhi_ps(r[0], r[1])];
            let [low1, high1] = [_mm512_unpacklo_ps(r[2], r[3]), _mm512_unpackhi_ps(r[2], r[3])];
            [
                _mm512_shuffle_ps::<0x44>(low0, low1),
                _mm512_shuffle_ps::<0xEE>(low0, low1),
                _mm512_shuffle_ps::<0x44>(high0, high1),
                _mm512_shuffle_ps::<0xEE>(high0, high1),
            ]
        }

        fn raw_to_u8(self, a: Raw) -> [u8; 16] {
            cast(_mm512_cvtepi32_epi8(cast(a)))
        }

        fn raw_to_u16(self, a: Raw) -> [u8; 32] {
            cast(_mm512_cvtepi32_epi16(cast(a)))
        }

        fn raw_to_f16(self, a: Raw) -> [u8; 32] {
            cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }

        fn sum_lanes(self, a: Raw) -> f32 {
            self.0.sum_lanes([_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)])
        }

        fn max_lane(self, a: Raw) -> f32 {
            self.0.max_lane([_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a)])
        }

        fn transpose(self, rows: [Raw; LANES]) -> [Raw; LANES] {
            // Each of the four rounds of shuffles reads one of these arrays and writes the other.
            let mut a = rows;
            let mut b = rows;
            for i in [0, 2, 4, 6, 8, 10, 12, 14] {
                b[i] = _mm512_unpacklo_ps(a[i], a[i + 1]);
                b[i + 1] = _mm512_unpackhi_ps(a[i], a[i + 1]);
            }
            for i in [0, 4, 8, 12] {
                for j in 0..2 {
                    a[i + 2 * j] = _mm512_shuffle_ps::<0x44>(b[i + j], b[i + j + 2]);
                    a[i + 2 * j + 1] = _mm512_shuffle_ps::<0xEE>(b[i + j], b[i + j + 2]);
                }
            }
            for i in [0, 1, 2, 3, 8, 9, 10, 11] {
                b[i] = _mm512_shuffle_f32x4::<0x88>(a[i], a[i + 4]);
                b[i + 4] = _mm512_shuffle_f32x4::<0xDD>(a[i], a[i + 4]);
            }
            for i in 0..8 {
                a[i] = _mm512_shuffle_f32x4::<0x88>(b[i], b[i + 8]);
                a[i + 8] = _mm512_shuffle_f32x4::<0xDD>(b[i], b[i + 8]);
            }
            a
        }
    }
}
