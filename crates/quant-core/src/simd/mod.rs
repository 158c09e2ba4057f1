//! A vector of sixteen lanes, whatever the width of the CPU's registers. Vector code is written once over it, safely.
//!
//! To write such code, make a function generic over [`Simd`], compute with [`Floats`] and [`Ints`], and call it through
//! [`dispatch!`](crate::dispatch).
//!
//! Everything beneath `dispatch!` or [`Simd::enable`], closures included, must be `#[inline(always)]`. Code that is not
//! inlined is compiled without the target features, and so calls each intrinsic as a function.
//!
//! All of the vector code's `unsafe` is in this folder. A value of a `Simd` type exists only once its instructions have
//! been detected, so holding one proves that they are safe to run.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512;
mod dispatch;
mod dot;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod intrinsics;
mod isa;
mod levels;
mod math;
#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
mod neon;
mod portable;
mod vector;

pub use dot::{Bf16Dot, ByteDot, Words};
pub use isa::{Backend, Bf16Backend, ByteBackend, Isa};
pub use levels::Levels;
pub use vector::{Floats, Ints};

/// The number of lanes in a vector.
pub const LANES: usize = 16;

/// One vector's worth of floats in memory, which is as long as a cache line.
pub type Line = [f32; LANES];

/// An instruction set.
///
/// The methods that take or return [`Raw`](Self::Raw) are what each instruction set implements. Other code starts from
/// [`splat`](Self::splat), [`load`](Self::load) or [`read`](Self::read), and goes on with [`Floats`] and [`Ints`].
pub trait Simd: Copy + Send + Sync {
    /// Sixteen lanes of 32 bits, which may hold floats or integers.
    type Raw: Copy;

    /// How many vectors wide a tile of six rows can be, and still stay in the registers.
    const TILE_VECTORS: usize;

    /// Runs `kernel` with this instruction set enabled.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Puts `bits` in every lane.
    fn raw_splat(self, bits: u32) -> Self::Raw;
    /// Loads the lanes from bytes, which need no alignment.
    fn raw_load(self, bytes: &[u8; 64]) -> Self::Raw;
    /// Loads each quarter of the lanes from bytes of its own.
    fn raw_load_quads(self, quads: [&[u8; 16]; 4]) -> Self::Raw;
    /// Puts each of four floats in a quarter of the lanes.
    fn raw_spread(self, values: &[f32; 4]) -> Self::Raw;
    /// Returns the bits of each lane.
    fn raw_store(self, a: Self::Raw) -> [u32; LANES];
    /// Widens sixteen unsigned bytes.
    fn raw_from_u8(self, bytes: &[u8; 16]) -> Self::Raw;
    /// Widens sixteen signed bytes.
    fn raw_from_i8(self, bytes: &[u8; 16]) -> Self::Raw;
    /// Widens sixteen unsigned 16-bit integers.
    fn raw_from_u16(self, bytes: &[u8; 32]) -> Self::Raw;
    /// Converts sixteen f16 values to f32.
    fn raw_from_f16(self, bytes: &[u8; 32]) -> Self::Raw;
    /// Widens sixteen nibbles, each byte's high one first. Only the low four bits of each lane are meaningful.
    fn raw_from_nibbles(self, bytes: &[u8; 8]) -> Self::Raw;
    /// Narrows the lanes to bytes. They must be in `0..256`.
    fn raw_to_u8(self, a: Self::Raw) -> [u8; 16];
    /// Narrows the lanes to 16-bit integers. They must be in `0..65536`.
    fn raw_to_u16(self, a: Self::Raw) -> [u8; 32];
    /// Rounds floats to f16, with ties to even.
    fn raw_to_f16(self, a: Self::Raw) -> [u8; 32];
    /// Narrows the lanes to nibbles, each byte's high one first. They must be in `0..16`.
    fn raw_to_nibbles(self, a: Self::Raw) -> [u8; 8];

    /// Adds floats.
    fn add(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Subtracts floats.
    fn sub(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Multiplies floats.
    fn mul(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Divides floats.
    fn div(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Takes the lesser float, or `b` where either is NaN.
    fn min(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Takes the greater float, or `b` where either is NaN.
    fn max(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Takes the square root of each float.
    fn sqrt(self, a: Self::Raw) -> Self::Raw;
    /// Computes `a * b + c` on floats, with one rounding where the CPU can.
    fn mul_add(self, a: Self::Raw, b: Self::Raw, c: Self::Raw) -> Self::Raw;
    /// Computes `if a > b { yes } else { no }` in each lane, where `a` and `b` are floats.
    fn select_greater(self, a: Self::Raw, b: Self::Raw, yes: Self::Raw, no: Self::Raw) -> Self::Raw;
    /// Rounds floats to the nearest integers, with ties to even.
    fn round_to_int(self, a: Self::Raw) -> Self::Raw;
    /// Converts signed integers to floats.
    fn int_to_float(self, a: Self::Raw) -> Self::Raw;
    /// Sums the floats. The order of the sum differs among instruction sets.
    fn sum_lanes(self, a: Self::Raw) -> f32;
    /// Finds the greatest of the floats.
    fn max_lane(self, a: Self::Raw) -> f32;

    /// Adds integers, which wrap.
    fn int_add(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Multiplies integers, which wrap.
    fn int_mul(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Computes `a & b`.
    fn and(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Computes `a ^ b`.
    fn xor(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// Computes `a << bits`.
    fn shift_left(self, a: Self::Raw, bits: u32) -> Self::Raw;
    /// Computes `a >> bits`, shifting in zeros.
    fn shift_right(self, a: Self::Raw, bits: u32) -> Self::Raw;

    /// Looks up `table[index & 15]` for each lane.
    fn lookup(self, table: Self::Raw, index: Self::Raw) -> Self::Raw;

    /// Like [`lookup`](Self::lookup) for indices below 8, which some instruction sets do faster.
    #[inline(always)]
    fn lookup_low(self, table: Self::Raw, index: Self::Raw) -> Self::Raw {
        self.lookup(table, index)
    }

    /// Looks up `table[index]` for each of the sixty-four bytes of `indices`, which are below 16.
    fn lookup_bytes(self, table: &[u8; 16], indices: Self::Raw) -> Self::Raw;

    /// Transposes the square of 4 × 4 lanes in each quarter of four vectors.
    fn transpose_quarters(self, rows: [Self::Raw; 4]) -> [Self::Raw; 4];

    /// Transposes a square of 16 × 16 lanes.
    fn transpose(self, rows: [Self::Raw; LANES]) -> [Self::Raw; LANES];

    /// Looks up the levels of thirty-two 4-bit codes, each byte's high nibble first.
    #[inline(always)]
    fn raw_decode_nibbles(self, levels: &Levels, bytes: &[u8; 16]) -> [Self::Raw; 2] {
        let table = self.raw_load(bytemuck::must_cast_ref(&levels.floats));
        let [low, high]: &[[u8; 8]; 2] = bytemuck::must_cast_ref(bytes);
        [self.lookup(table, self.raw_from_nibbles(low)), self.lookup(table, self.raw_from_nibbles(high))]
    }

    /// Looks up the levels of sixty-four 4-bit codes, and leaves them in whatever order is cheapest.
    /// [`shuffled_from`](Self::shuffled_from) tells the order.
    #[inline(always)]
    fn raw_decode_shuffled(self, levels: &Levels, bytes: &[u8; 32]) -> [[Self::Raw; 2]; 2] {
        let [first, second]: &[[u8; 16]; 2] = bytemuck::must_cast_ref(bytes);
        [self.raw_decode_nibbles(levels, first), self.raw_decode_nibbles(levels, second)]
    }

    /// The index of the code whose level [`raw_decode_shuffled`](Self::raw_decode_shuffled) puts at `place`.
    #[inline(always)]
    fn shuffled_from(place: usize) -> usize {
        place
    }

    /// Reads each lane of `words` as four bytes of 4-bit codes. Vector `k` of the result has the level of each lane's
    /// code `k`.
    #[inline(always)]
    fn raw_decode_lanes(self, levels: &Levels, words: Self::Raw) -> [Self::Raw; 8] {
        let table = self.raw_load(bytemuck::must_cast_ref(&levels.floats));
        let mut vectors = [words; 8];
        for (k, vector) in (0..).zip(&mut vectors) {
            // A byte's high nibble comes first, so the codes of each pair change places.
            *vector = self.lookup(table, self.shift_right(words, 4 * (k ^ 1)));
        }
        vectors
    }

    /// Hints that the byte at `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// Puts `value` in every lane.
    #[inline(always)]
    fn splat(self, value: f32) -> Floats<Self> {
        Floats::new(self, self.raw_splat(value.to_bits()))
    }

    /// Puts the integer `value` in every lane.
    #[inline(always)]
    fn splat_int(self, value: u32) -> Ints<Self> {
        Ints::new(self, self.raw_splat(value))
    }

    /// Loads sixteen floats.
    #[inline(always)]
    fn load(self, line: &Line) -> Floats<Self> {
        Floats::new(self, self.raw_load(bytemuck::must_cast_ref(line)))
    }

    /// Loads sixteen integers.
    #[inline(always)]
    fn load_ints(self, line: &[u32; LANES]) -> Ints<Self> {
        Ints::new(self, self.raw_load(bytemuck::must_cast_ref(line)))
    }

    /// Loads the first sixteen of `values`, with `fill` in the lanes past their end.
    #[inline(always)]
    fn load_or(self, values: &[f32], fill: f32) -> Floats<Self> {
        match values.first_chunk() {
            Some(line) => self.load(line),
            None => self.load(&padded(values, fill)),
        }
    }

    /// Loads the first sixteen of `values`, with zero in the lanes past their end.
    #[inline(always)]
    fn read(self, values: &[f32]) -> Floats<Self> {
        self.load_or(values, 0.0)
    }
}

/// Copies the first `N` of `values`, with `fill` past their end.
#[inline(always)]
pub fn padded<T: Copy, const N: usize>(values: &[T], fill: T) -> [T; N] {
    match values.first_chunk() {
        Some(whole) => *whole,
        None => {
            let mut line = [fill; N];
            line[..values.len()].copy_from_slice(values);
            line
        }
    }
}

/// Copies as much of `values` as fits to the start of `out`.
#[inline(always)]
pub fn put<T: Copy, const N: usize>(values: [T; N], out: &mut [T]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = values,
        None => {
            let len = out.len();
            out.copy_from_slice(&values[..len]);
        }
    }
}
