//! AVX2 with FMA and F16C: a vector is two registers.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;

use super::intrinsics::{by_register, intrinsics};
use super::{LANES, Levels, Simd};

/// Proof that the CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        if present { Some(Self(())) } else { None }
    }
}

/// `kernel` is inlined into this function, and so is compiled with its features.
#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

type Raw = [__m256; 2];

/// The eight bytes of half `h`, in the low end of a register.
#[inline(always)]
fn eight_bytes(bytes: &[u8; 16], h: usize) -> __m128i {
    cast([cast::<_, [u64; 2]>(*bytes)[h], 0])
}

impl Avx2 {
    intrinsics! {
        /// Transposes the square of 4 × 4 floats in each half of the registers.
        fn transpose_fours(self, r: [__m256; 4]) -> [__m256; 4] {
            let [low0, high0] = [_mm256_unpacklo_ps(r[0], r[1]), _mm256_unpackhi_ps(r[0], r[1])];
            let [low1, high1] = [_mm256_unpacklo_ps(r[2], r[3]), _mm256_unpackhi_ps(r[2], r[3])];
            [
                _mm256_shuffle_ps::<0x44>(low0, low1),
                _mm256_shuffle_ps::<0xEE>(low0, low1),
                _mm256_shuffle_ps::<0x44>(high0, high1),
                _mm256_shuffle_ps::<0xEE>(high0, high1),
            ]
        }

        /// Transposes a square of 8 × 8 floats.
        fn transpose_eight(self, r: [__m256; 8]) -> [__m256; 8] {
            let upper = self.transpose_fours([r[0], r[1], r[2], r[3]]);
            let lower = self.transpose_fours([r[4], r[5], r[6], r[7]]);
            let mut columns = r;
            for i in 0..4 {
                columns[i] = _mm256_permute2f128_ps::<0x20>(upper[i], lower[i]);
                columns[i + 4] = _mm256_permute2f128_ps::<0x31>(upper[i], lower[i]);
            }
            columns
        }

        /// Looks up thirty-two codes, a byte each, in the four planes, and interleaves the bytes into floats.
        /// Register `j` of the result has the levels of bytes `4j..4j + 4` of each half of `codes`.
        fn look_up_planes(self, levels: &Levels, codes: __m256i) -> [Raw; 2] {
            let mut p = [codes; 4];
            for (bytes, plane) in p.iter_mut().zip(&levels.planes) {
                *bytes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*plane)), codes);
            }
            // These are the low and the high 16 bits of the first eight floats of each half, and then of the rest.
            let low0 = _mm256_unpacklo_epi8(p[0], p[1]);
            let high0 = _mm256_unpacklo_epi8(p[2], p[3]);
            let low1 = _mm256_unpackhi_epi8(p[0], p[1]);
            let high1 = _mm256_unpackhi_epi8(p[2], p[3]);
            [
                [cast(_mm256_unpacklo_epi16(low0, high0)), cast(_mm256_unpackhi_epi16(low0, high0))],
                [cast(_mm256_unpacklo_epi16(low1, high1)), cast(_mm256_unpackhi_epi16(low1, high1))],
            ]
        }

        /// Packs sixteen values below 16 into nibbles: each pair becomes `16 · first + second`.
        pub(super) fn pair_nibbles(self, bytes: [u8; 16]) -> [u8; 8] {
            let pairs = _mm_maddubs_epi16(cast(bytes), _mm_set1_epi16(0x0110));
            cast(_mm_cvtsi128_si64(_mm_packus_epi16(pairs, pairs)))
        }
    }
}

impl Simd for Avx2 {
    type Raw = Raw;
    const TILE_VECTORS: usize = 1;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only after `detect` has found these features.
        unsafe { enabled(kernel) }
    }

    #[inline(always)]
    fn raw_load(self, bytes: &[u8; 64]) -> Raw {
        // SAFETY: AVX was detected, and both unaligned loads lie inside the 64 bytes.
        unsafe { [_mm256_loadu_ps(bytes.as_ptr().cast()), _mm256_loadu_ps(bytes[32..].as_ptr().cast())] }
    }

    #[inline(always)]
    fn raw_load_quads(self, quads: [&[u8; 16]; 4]) -> Raw {
        let [a, b, c, d] = [quads[0].as_ptr(), quads[1].as_ptr(), quads[2].as_ptr(), quads[3].as_ptr()];
        // SAFETY: AVX was detected, and each unaligned load covers exactly its 16 bytes.
        unsafe { [_mm256_loadu2_m128(b.cast(), a.cast()), _mm256_loadu2_m128(d.cast(), c.cast())] }
    }

    #[inline(always)]
    fn transpose_quarters(self, [a, b, c, d]: [Raw; 4]) -> [Raw; 4] {
        let low = self.transpose_fours([a[0], b[0], c[0], d[0]]);
        let high = self.transpose_fours([a[1], b[1], c[1], d[1]]);
        [[low[0], high[0]], [low[1], high[1]], [low[2], high[2]], [low[3], high[3]]]
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: every x86-64 CPU has SSE, and a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }

    #[inline(always)]
    fn raw_store(self, a: Raw) -> [u32; LANES] {
        cast(a)
    }

    by_register! { h in [0, 1];
        raw_from_u8(bytes: &[u8; 16]) = _mm256_cvtepu8_epi32(eight_bytes(bytes, h));
        raw_from_i8(bytes: &[u8; 16]) = _mm256_cvtepi8_epi32(eight_bytes(bytes, h));
        raw_from_u16(bytes: &[u8; 32]) = _mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(*bytes)[h]);
        raw_from_f16(bytes: &[u8; 32]) = _mm256_cvtph_ps(cast::<_, [__m128i; 2]>(*bytes)[h]);
        raw_from_nibbles(bytes: &[u8; 8]) = _mm256_srlv_epi32(
            _mm256_set1_epi32(cast::<_, [i32; 2]>(*bytes)[h]),
            _mm256_setr_epi32(4, 0, 12, 8, 20, 16, 28, 24),
        );
        add(a: Raw, b: Raw) = _mm256_add_ps(a[h], b[h]);
        sub(a: Raw, b: Raw) = _mm256_sub_ps(a[h], b[h]);
        mul(a: Raw, b: Raw) = _mm256_mul_ps(a[h], b[h]);
        div(a: Raw, b: Raw) = _mm256_div_ps(a[h], b[h]);
        min(a: Raw, b: Raw) = _mm256_min_ps(a[h], b[h]);
        max(a: Raw, b: Raw) = _mm256_max_ps(a[h], b[h]);
        sqrt(a: Raw) = _mm256_sqrt_ps(a[h]);
        mul_add(a: Raw, b: Raw, c: Raw) = _mm256_fmadd_ps(a[h], b[h], c[h]);
        select_greater(a: Raw, b: Raw, yes: Raw, no: Raw) =
            _mm256_blendv_ps(no[h], yes[h], _mm256_cmp_ps::<_CMP_GT_OQ>(a[h], b[h]));
        round_to_int(a: Raw) = _mm256_cvtps_epi32(a[h]);
        int_to_float(a: Raw) = _mm256_cvtepi32_ps(cast(a[h]));
        int_add(a: Raw, b: Raw) = _mm256_add_epi32(cast(a[h]), cast(b[h]));
        int_mul(a: Raw, b: Raw) = _mm256_mullo_epi32(cast(a[h]), cast(b[h]));
        and(a: Raw, b: Raw) = _mm256_and_ps(a[h], b[h]);
        xor(a: Raw, b: Raw) = _mm256_xor_ps(a[h], b[h]);
        shift_left(a: Raw, bits: u32) = _mm256_sllv_epi32(cast(a[h]), _mm256_set1_epi32(bits as i32));
        shift_right(a: Raw, bits: u32) = _mm256_srlv_epi32(cast(a[h]), _mm256_set1_epi32(bits as i32));
        raw_spread(values: &[f32; 4]) = _mm256_set_m128(_mm_set1_ps(values[2 * h + 1]), _mm_set1_ps(values[2 * h]));
        lookup_bytes(table: &[u8; 16], indices: Raw) =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*table)), cast(indices[h]));
        lookup_low(table: Raw, index: Raw) = _mm256_permutevar8x32_ps(table[0], cast(index[h]));
        lookup(table: Raw, index: Raw) = _mm256_blendv_ps(
            _mm256_permutevar8x32_ps(table[0], cast(index[h])),
            _mm256_permutevar8x32_ps(table[1], cast(index[h])),
            cast(_mm256_slli_epi32::<28>(cast(index[h]))),
        );
    }

    #[inline(always)]
    fn shuffled_from(place: usize) -> usize {
        // All the high nibbles come first, and then the low ones. Both are in the order of `look_up_planes`.
        let nibble = place / 32;
        let register = place % 32 / 8;
        let half = place % 8 / 4;
        let byte = 16 * half + 4 * register + place % 4;
        2 * byte + nibble
    }

    #[inline(always)]
    fn raw_to_nibbles(self, a: Raw) -> [u8; 8] {
        self.pair_nibbles(self.raw_to_u8(a))
    }

    intrinsics! {
        fn raw_splat(self, bits: u32) -> Raw {
            [_mm256_set1_ps(f32::from_bits(bits)); 2]
        }

        fn raw_decode_nibbles(self, levels: &Levels, bytes: &[u8; 16]) -> [Raw; 2] {
            // Bytes are spread so that the unpacking below, which stays within each half of a register, ends in order.
            const SPREAD: [i16; 16] = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15];
            let spread = _mm256_or_si256(cast(SPREAD), _mm256_set1_epi16(i16::MIN));
            let words = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(*bytes)), spread);
            // The product and the shift give each nibble a byte of its own, with the high one first.
            let codes = _mm256_srli_epi16::<4>(_mm256_mullo_epi16(words, _mm256_set1_epi16(0x1001)));
            self.look_up_planes(levels, codes)
        }

        fn raw_decode_shuffled(self, levels: &Levels, bytes: &[u8; 32]) -> [[Raw; 2]; 2] {
            let pairs: __m256i = cast(*bytes);
            let mask = _mm256_set1_epi8(15);
            let high = _mm256_and_si256(_mm256_srli_epi16::<4>(pairs), mask);
            let low = _mm256_and_si256(pairs, mask);
            [self.look_up_planes(levels, high), self.look_up_planes(levels, low)]
        }

        fn raw_decode_lanes(self, levels: &Levels, words: Raw) -> [Raw; 8] {
            // This order gathers the first byte of each lane, then the second, and so on.
            const BY_BYTE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
            let mut vectors = [words; 8];
            for h in 0..2 {
                let bytes = _mm256_shuffle_epi8(cast(words[h]), cast([BY_BYTE; 2]));
                let nibbles = self.raw_decode_shuffled(levels, &cast(bytes));
                for (k, vector) in vectors.iter_mut().enumerate() {
                    vector[h] = nibbles[k % 2].as_flattened()[k / 2];
                }
            }
            vectors
        }

        fn raw_to_u8(self, a: Raw) -> [u8; 16] {
            let [low, high]: [__m128i; 2] = cast(self.raw_to_u16(a));
            cast(_mm_packus_epi16(low, high))
        }

        fn raw_to_u16(self, a: Raw) -> [u8; 32] {
            cast(_mm256_permute4x64_epi64::<0xD8>(_mm256_packus_epi32(cast(a[0]), cast(a[1]))))
        }

        fn raw_to_f16(self, a: Raw) -> [u8; 32] {
            cast([_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[0]), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[1])])
        }

        fn sum_lanes(self, a: Raw) -> f32 {
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        fn max_lane(self, a: Raw) -> f32 {
            let eight = _mm256_max_ps(a[0], a[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: [Raw; LANES]) -> [Raw; LANES] {
        let mut columns = rows;
        for down in 0..2 {
            for across in 0..2 {
                let mut quarter = [rows[0][0]; 8];
                for i in 0..8 {
                    quarter[i] = rows[8 * down + i][across];
                }
                let quarter = self.transpose_eight(quarter);
                for i in 0..8 {
                    columns[8 * across + i][down] = quarter[i];
                }
            }
        }
        columns
    }
}
