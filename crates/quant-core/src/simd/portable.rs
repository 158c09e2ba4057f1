//! A vector as a plain array. It runs on any CPU, and the tests compare the other instruction sets with it.

use std::array::from_fn;

use half::f16;

use super::{LANES, Simd};

/// The instruction set that needs no detection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Portable;

type Raw = [u32; LANES];

#[inline(always)]
fn float(bits: u32) -> f32 {
    f32::from_bits(bits)
}

/// Defines operations lane by lane. Each is written as its result in lane `$i`.
macro_rules! lanewise {
    ($i:ident; $($name:ident($($argument:ident: $type:ty),*) = $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> Raw {
            let mut out = [0; LANES];
            for ($i, lane) in out.iter_mut().enumerate() {
                *lane = $lane;
            }
            out
        }
    )*};
}

#[inline(always)]
fn half_word(bytes: &[u8; 32], index: usize) -> u16 {
    u16::from_le_bytes([bytes[2 * index], bytes[2 * index + 1]])
}

#[inline(always)]
fn multiply_add(a: f32, b: f32, c: f32) -> f32 {
    // Without the instruction, a fused operation is a slow library call.
    if cfg!(any(target_arch = "aarch64", target_feature = "fma")) { a.mul_add(b, c) } else { a * b + c }
}

impl Simd for Portable {
    type Raw = Raw;
    const TILE_VECTORS: usize = 1;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn raw_splat(self, bits: u32) -> Raw {
        [bits; LANES]
    }

    #[inline(always)]
    fn raw_load(self, bytes: &[u8; 64]) -> Raw {
        bytemuck::must_cast(*bytes)
    }

    #[inline(always)]
    fn raw_load_quads(self, quads: [&[u8; 16]; 4]) -> Raw {
        bytemuck::must_cast(quads.map(|quad| *quad))
    }

    #[inline(always)]
    fn transpose_quarters(self, rows: [Raw; 4]) -> [Raw; 4] {
        from_fn(|column| from_fn(|lane| rows[lane % 4][lane / 4 * 4 + column]))
    }

    #[inline(always)]
    fn raw_store(self, a: Raw) -> Raw {
        a
    }

    lanewise! { i;
        raw_from_u8(bytes: &[u8; 16]) = u32::from(bytes[i]);
        raw_from_i8(bytes: &[u8; 16]) = bytes[i] as i8 as u32;
        raw_from_u16(bytes: &[u8; 32]) = u32::from(half_word(bytes, i));
        raw_from_f16(bytes: &[u8; 32]) = f16::from_bits(half_word(bytes, i)).to_f32().to_bits();
        raw_from_nibbles(bytes: &[u8; 8]) = u32::from(bytes[i / 2] >> (4 - i % 2 * 4));
        add(a: Raw, b: Raw) = (float(a[i]) + float(b[i])).to_bits();
        sub(a: Raw, b: Raw) = (float(a[i]) - float(b[i])).to_bits();
        mul(a: Raw, b: Raw) = (float(a[i]) * float(b[i])).to_bits();
        div(a: Raw, b: Raw) = (float(a[i]) / float(b[i])).to_bits();
        min(a: Raw, b: Raw) = if float(a[i]) < float(b[i]) { a[i] } else { b[i] };
        max(a: Raw, b: Raw) = if float(a[i]) > float(b[i]) { a[i] } else { b[i] };
        sqrt(a: Raw) = float(a[i]).sqrt().to_bits();
        mul_add(a: Raw, b: Raw, c: Raw) = multiply_add(float(a[i]), float(b[i]), float(c[i])).to_bits();
        select_greater(a: Raw, b: Raw, yes: Raw, no: Raw) = if float(a[i]) > float(b[i]) { yes[i] } else { no[i] };
        round_to_int(a: Raw) = float(a[i]).round_ties_even() as i32 as u32;
        int_to_float(a: Raw) = (a[i] as i32 as f32).to_bits();
        int_add(a: Raw, b: Raw) = a[i].wrapping_add(b[i]);
        int_mul(a: Raw, b: Raw) = a[i].wrapping_mul(b[i]);
        and(a: Raw, b: Raw) = a[i] & b[i];
        xor(a: Raw, b: Raw) = a[i] ^ b[i];
        shift_left(a: Raw, bits: u32) = a[i] << bits;
        shift_right(a: Raw, bits: u32) = a[i] >> bits;
        lookup(table: Raw, index: Raw) = table[index[i] as usize % LANES];
        lookup_bytes(table: &[u8; 16], indices: Raw) =
            u32::from_le_bytes(indices[i].to_le_bytes().map(|index| table[usize::from(index) % 16]));
        raw_spread(values: &[f32; 4]) = values[i / 4].to_bits();
    }

    #[inline(always)]
    fn raw_to_u8(self, a: Raw) -> [u8; 16] {
        a.map(|lane| lane as u8)
    }

    #[inline(always)]
    fn raw_to_u16(self, a: Raw) -> [u8; 32] {
        bytemuck::must_cast(a.map(|lane| lane as u16))
    }

    #[inline(always)]
    fn raw_to_f16(self, a: Raw) -> [u8; 32] {
        bytemuck::must_cast(a.map(|lane| f16::from_f32(float(lane))))
    }

    #[inline(always)]
    fn raw_to_nibbles(self, a: Raw) -> [u8; 8] {
        from_fn(|i| (a[2 * i] << 4 | a[2 * i + 1]) as u8)
    }

    #[inline(always)]
    fn sum_lanes(self, a: Raw) -> f32 {
        a.map(float).iter().sum()
    }

    #[inline(always)]
    fn max_lane(self, a: Raw) -> f32 {
        a.map(float).into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn transpose(self, rows: [Raw; LANES]) -> [Raw; LANES] {
        from_fn(|column| from_fn(|row| rows[row][column]))
    }
}
