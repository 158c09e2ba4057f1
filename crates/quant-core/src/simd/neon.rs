//! NEON: a vector is four registers.

use std::arch::aarch64::*;

use bytemuck::must_cast as cast;

use super::intrinsics::{by_register, intrinsics};
use super::{LANES, Levels, Simd};

/// Proof that the CPU has NEON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        if std::arch::is_aarch64_feature_detected!("neon") { Some(Self(())) } else { None }
    }

    intrinsics! {
        /// Widens sixteen bytes, which are `signed` or not, to 16 bits each.
        fn widen(self, bytes: &[u8; 16], signed: bool) -> [int16x4_t; 4] {
            if signed {
                cast([vmovl_s8(vget_low_s8(cast(*bytes))), vmovl_high_s8(cast(*bytes))])
            } else {
                cast([vmovl_u8(vget_low_u8(cast(*bytes))), vmovl_high_u8(cast(*bytes))])
            }
        }

        /// Gives each of thirty-two nibbles a byte of its own, each byte's high one first.
        fn split_nibbles(self, bytes: uint8x16_t) -> [uint8x16_t; 2] {
            let high = vshrq_n_u8::<4>(bytes);
            let low = vandq_u8(bytes, vdupq_n_u8(15));
            [vzip1q_u8(high, low), vzip2q_u8(high, low)]
        }

        /// Looks up sixteen codes, a byte each, in the four planes, and interleaves the bytes into floats.
        fn look_up_planes(self, levels: &Levels, codes: uint8x16_t) -> Raw {
            let [a, b, c, d]: [uint8x16_t; 4] = cast(levels.planes);
            let a = vqtbl1q_u8(a, codes);
            let b = vqtbl1q_u8(b, codes);
            let c = vqtbl1q_u8(c, codes);
            let d = vqtbl1q_u8(d, codes);
            let [low0, high0, low1, high1]: [uint16x8_t; 4] =
                cast([vzip1q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(a, b), vzip2q_u8(c, d)]);
            cast([vzip1q_u16(low0, high0), vzip2q_u16(low0, high0), vzip1q_u16(low1, high1), vzip2q_u16(low1, high1)])
        }

        /// Transposes a square of 4 × 4 floats.
        fn transpose_four(self, r: Raw) -> Raw {
            let [even0, odd0, even1, odd1]: [float64x2_t; 4] =
                cast([vtrn1q_f32(r[0], r[1]), vtrn2q_f32(r[0], r[1]), vtrn1q_f32(r[2], r[3]), vtrn2q_f32(r[2], r[3])]);
            cast([vtrn1q_f64(even0, even1), vtrn1q_f64(odd0, odd1), vtrn2q_f64(even0, even1), vtrn2q_f64(odd0, odd1)])
        }
    }
}

type Raw = [float32x4_t; 4];

/// Quarter `q` of sixteen 16-bit values.
#[inline(always)]
fn quarter(bytes: &[u8; 32], q: usize) -> uint16x4_t {
    cast::<_, [uint16x4_t; 4]>(*bytes)[q]
}

impl Simd for Neon {
    type Raw = Raw;
    const TILE_VECTORS: usize = 1;

    // NEON is part of the target, so there is nothing to enable.
    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn raw_splat(self, bits: u32) -> Raw {
        cast([bits; LANES])
    }

    #[inline(always)]
    fn raw_load(self, bytes: &[u8; 64]) -> Raw {
        cast(*bytes)
    }

    #[inline(always)]
    fn raw_load_quads(self, quads: [&[u8; 16]; 4]) -> Raw {
        cast([*quads[0], *quads[1], *quads[2], *quads[3]])
    }

    #[inline(always)]
    fn transpose_quarters(self, [a, b, c, d]: [Raw; 4]) -> [Raw; 4] {
        let mut rows = [a; 4];
        for q in 0..4 {
            for (row, quarter) in rows.iter_mut().zip(self.transpose_four([a[q], b[q], c[q], d[q]])) {
                row[q] = quarter;
            }
        }
        rows
    }

    #[inline(always)]
    fn raw_store(self, a: Raw) -> [u32; LANES] {
        cast(a)
    }

    #[inline(always)]
    fn raw_from_nibbles(self, bytes: &[u8; 8]) -> Raw {
        self.raw_from_u8(&cast(self.split_nibbles(cast([*bytes; 2]))[0]))
    }

    #[inline(always)]
    fn raw_decode_nibbles(self, levels: &Levels, bytes: &[u8; 16]) -> [Raw; 2] {
        let [first, second] = self.split_nibbles(cast(*bytes));
        [self.look_up_planes(levels, first), self.look_up_planes(levels, second)]
    }

    by_register! { q in [0, 1, 2, 3];
        raw_from_u8(bytes: &[u8; 16]) = vmovl_s16(Neon(()).widen(bytes, false)[q]);
        raw_from_i8(bytes: &[u8; 16]) = vmovl_s16(Neon(()).widen(bytes, true)[q]);
        raw_from_u16(bytes: &[u8; 32]) = vmovl_u16(quarter(bytes, q));
        raw_from_f16(bytes: &[u8; 32]) = vcvt_f32_f16(vreinterpret_f16_u16(quarter(bytes, q)));
        add(a: Raw, b: Raw) = vaddq_f32(a[q], b[q]);
        sub(a: Raw, b: Raw) = vsubq_f32(a[q], b[q]);
        mul(a: Raw, b: Raw) = vmulq_f32(a[q], b[q]);
        div(a: Raw, b: Raw) = vdivq_f32(a[q], b[q]);
        // NEON's own minimum and maximum treat NaN differently.
        min(a: Raw, b: Raw) = vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q]);
        max(a: Raw, b: Raw) = vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q]);
        sqrt(a: Raw) = vsqrtq_f32(a[q]);
        mul_add(a: Raw, b: Raw, c: Raw) = vfmaq_f32(c[q], a[q], b[q]);
        select_greater(a: Raw, b: Raw, yes: Raw, no: Raw) = vbslq_f32(vcgtq_f32(a[q], b[q]), yes[q], no[q]);
        round_to_int(a: Raw) = vcvtnq_s32_f32(a[q]);
        int_to_float(a: Raw) = vcvtq_f32_s32(cast(a[q]));
        int_add(a: Raw, b: Raw) = vaddq_u32(cast(a[q]), cast(b[q]));
        int_mul(a: Raw, b: Raw) = vmulq_u32(cast(a[q]), cast(b[q]));
        and(a: Raw, b: Raw) = vandq_u32(cast(a[q]), cast(b[q]));
        xor(a: Raw, b: Raw) = veorq_u32(cast(a[q]), cast(b[q]));
        shift_left(a: Raw, bits: u32) = vshlq_u32(cast(a[q]), vdupq_n_s32(bits as i32));
        shift_right(a: Raw, bits: u32) = vshlq_u32(cast(a[q]), vdupq_n_s32(-(bits as i32)));
        raw_spread(values: &[f32; 4]) = vdupq_n_f32(values[q]);
        lookup_bytes(table: &[u8; 16], indices: Raw) = vqtbl1q_u8(cast(*table), cast(indices[q]));
        // Each index becomes the numbers of its entry's four bytes.
        lookup(table: Raw, index: Raw) = vqtbl4q_u8(
            uint8x16x4_t(cast(table[0]), cast(table[1]), cast(table[2]), cast(table[3])),
            cast(vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vandq_u32(cast(index[q]), vdupq_n_u32(15)), 0x0404_0404)),
        );
    }

    intrinsics! {
        fn raw_to_u8(self, a: Raw) -> [u8; 16] {
            let [low, high]: [uint8x16_t; 2] = cast(self.raw_to_u16(a));
            cast(vuzp1q_u8(low, high))
        }

        fn raw_to_u16(self, a: Raw) -> [u8; 32] {
            cast([vuzp1q_u16(cast(a[0]), cast(a[1])), vuzp1q_u16(cast(a[2]), cast(a[3]))])
        }

        fn raw_to_f16(self, a: Raw) -> [u8; 32] {
            let mut halves = [vdup_n_u16(0); 4];
            for q in 0..4 {
                halves[q] = vreinterpret_u16_f16(vcvt_f16_f32(a[q]));
            }
            cast(halves)
        }

        fn raw_to_nibbles(self, a: Raw) -> [u8; 8] {
            let [low, high]: [uint8x8_t; 2] = cast(self.raw_to_u8(a));
            cast(vsli_n_u8::<4>(vuzp2_u8(low, high), vuzp1_u8(low, high)))
        }

        fn sum_lanes(self, a: Raw) -> f32 {
            vaddvq_f32(vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3])))
        }

        fn max_lane(self, a: Raw) -> f32 {
            vmaxnmvq_f32(vmaxnmq_f32(vmaxnmq_f32(a[0], a[2]), vmaxnmq_f32(a[1], a[3])))
        }
    }

    #[inline(always)]
    fn transpose(self, rows: [Raw; LANES]) -> [Raw; LANES] {
        let mut columns = rows;
        for down in 0..4 {
            for across in 0..4 {
                let r = &rows[4 * down..];
                let square = self.transpose_four([r[0][across], r[1][across], r[2][across], r[3][across]]);
                for i in 0..4 {
                    columns[4 * across + i][down] = square[i];
                }
            }
        }
        columns
    }
}
