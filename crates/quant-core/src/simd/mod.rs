//! A vector of sixteen lanes, whatever the CPU's register width. Kernels are written once over it, in safe code.
//!
//! This folder holds the kernels' `unsafe`. A value of a [`Simd`] type exists only once its instructions have
//! been detected, so holding one proves that they are safe to run.
//!
//! Everything beneath [`dispatch!`](crate::dispatch), closures included, must be `#[inline(always)]`: code that is not
//! inlined is compiled without the target features, and calls each intrinsic as a function.

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512;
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

pub use isa::{Backend, Isa};
pub use levels::Levels;
pub use vector::{Floats, Ints};

/// Lanes in a vector.
pub const LANES: usize = 16;

/// One vector's worth of floats in memory.
pub type Line = [f32; LANES];

/// An instruction set. `Raw` holds sixteen 32-bit lanes; [`Floats`] and [`Ints`] give them a type.
pub trait Simd: Copy + Send + Sync {
    type Raw: Copy;

    /// Vectors across a tile of the matrix product: six rows of them must fit in the registers.
    const TILE_VECTORS: usize;

    /// Runs `kernel` with this instruction set enabled.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn raw_splat(self, bits: u32) -> Self::Raw;
    fn raw_load(self, bytes: &[u8; 64]) -> Self::Raw;
    fn raw_store(self, a: Self::Raw) -> [u32; LANES];
    fn raw_from_u8(self, bytes: &[u8; 16]) -> Self::Raw;
    fn raw_from_i8(self, bytes: &[u8; 16]) -> Self::Raw;
    fn raw_from_u16(self, bytes: &[u8; 32]) -> Self::Raw;
    fn raw_from_f16(self, bytes: &[u8; 32]) -> Self::Raw;
    /// High nibble first. Only the low four bits of each lane are meaningful.
    fn raw_from_nibbles(self, bytes: &[u8; 8]) -> Self::Raw;
    /// Lanes must be in `0..256`.
    fn raw_to_u8(self, a: Self::Raw) -> [u8; 16];
    /// Lanes must be in `0..65536`.
    fn raw_to_u16(self, a: Self::Raw) -> [u8; 32];
    fn raw_to_f16(self, a: Self::Raw) -> [u8; 32];
    /// Lanes must be in `0..16`.
    fn raw_to_nibbles(self, a: Self::Raw) -> [u8; 8];

    fn add(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn sub(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn mul(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn div(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// `b` where either is NaN.
    fn min(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    /// `b` where either is NaN.
    fn max(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn sqrt(self, a: Self::Raw) -> Self::Raw;
    fn mul_add(self, a: Self::Raw, b: Self::Raw, c: Self::Raw) -> Self::Raw;
    /// `if a > b { yes } else { no }`, comparing floats.
    fn select_greater(self, a: Self::Raw, b: Self::Raw, yes: Self::Raw, no: Self::Raw) -> Self::Raw;
    /// To the nearest integer, ties to even.
    fn round_to_int(self, a: Self::Raw) -> Self::Raw;
    fn int_to_float(self, a: Self::Raw) -> Self::Raw;
    fn sum_lanes(self, a: Self::Raw) -> f32;
    fn max_lane(self, a: Self::Raw) -> f32;

    fn int_add(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn int_mul(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn and(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn xor(self, a: Self::Raw, b: Self::Raw) -> Self::Raw;
    fn shift_left(self, a: Self::Raw, bits: u32) -> Self::Raw;
    fn shift_right(self, a: Self::Raw, bits: u32) -> Self::Raw;

    /// `table[index & 15]` in each lane.
    fn lookup(self, table: Self::Raw, index: Self::Raw) -> Self::Raw;

    /// The same for indices below 8, which some instruction sets do faster.
    #[inline(always)]
    fn lookup_low(self, table: Self::Raw, index: Self::Raw) -> Self::Raw {
        self.lookup(table, index)
    }

    fn transpose(self, rows: [Self::Raw; LANES]) -> [Self::Raw; LANES];

    /// The levels of thirty-two codes, high nibble first.
    #[inline(always)]
    fn raw_decode_nibbles(self, levels: &Levels, bytes: &[u8; 16]) -> [Self::Raw; 2] {
        let table = self.raw_load(bytemuck::must_cast_ref(&levels.floats));
        let [low, high]: &[[u8; 8]; 2] = bytemuck::must_cast_ref(bytes);
        [self.lookup(table, self.raw_from_nibbles(low)), self.lookup(table, self.raw_from_nibbles(high))]
    }

    /// The levels of sixty-four codes, in whatever order is cheapest. See [`shuffled_from`](Self::shuffled_from).
    #[inline(always)]
    fn raw_decode_shuffled(self, levels: &Levels, bytes: &[u8; 32]) -> [[Self::Raw; 2]; 2] {
        let [first, second]: &[[u8; 16]; 2] = bytemuck::must_cast_ref(bytes);
        [self.raw_decode_nibbles(levels, first), self.raw_decode_nibbles(levels, second)]
    }

    /// The code whose level that puts at `place`.
    #[inline(always)]
    fn shuffled_from(place: usize) -> usize {
        place
    }

    /// Each lane of `words` is eight codes, as four bytes hold them. Vector `k` has the level of each lane's code `k`.
    #[inline(always)]
    fn raw_decode_lanes(self, levels: &Levels, words: Self::Raw) -> [Self::Raw; 8] {
        let (table, mut vectors) = (self.raw_load(bytemuck::must_cast_ref(&levels.floats)), [words; 8]);
        for (k, vector) in (0..).zip(&mut vectors) {
            *vector = self.lookup(table, self.shift_right(words, 4 * (k ^ 1)));
        }
        vectors
    }

    /// Hints that the byte at `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    #[inline(always)]
    fn splat(self, value: f32) -> Floats<Self> {
        Floats::new(self, self.raw_splat(value.to_bits()))
    }

    #[inline(always)]
    fn splat_int(self, value: u32) -> Ints<Self> {
        Ints::new(self, self.raw_splat(value))
    }

    #[inline(always)]
    fn load(self, line: &Line) -> Floats<Self> {
        Floats::new(self, self.raw_load(bytemuck::must_cast_ref(line)))
    }

    #[inline(always)]
    fn load_ints(self, line: &[u32; LANES]) -> Ints<Self> {
        Ints::new(self, self.raw_load(bytemuck::must_cast_ref(line)))
    }

    /// The first sixteen of `values`, with `fill` in the lanes past their end.
    #[inline(always)]
    fn load_or(self, values: &[f32], fill: f32) -> Floats<Self> {
        match values.first_chunk() {
            Some(line) => self.load(line),
            None => self.load(&padded(values, fill)),
        }
    }

    /// The first sixteen of `values`, with zero in the lanes past their end.
    #[inline(always)]
    fn read(self, values: &[f32]) -> Floats<Self> {
        self.load_or(values, 0.0)
    }
}

/// The first `N` of `values`, with `fill` past their end.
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

/// Calls `kernel(simd, arguments…)` on an [`Isa`], by default the current one.
#[doc(hidden)]
#[macro_export]
macro_rules! dispatch {
    ($kernel:ident($($argument:expr),* $(,)?)) => {
        $crate::dispatch!($crate::Isa::current() => $kernel($($argument),*))
    };
    ($isa:expr => $kernel:ident($($argument:expr),* $(,)?)) => {
        match $isa.backend() {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Backend::Avx512(s) => {
                $crate::simd::Simd::enable(s, #[inline(always)] || $kernel(s, $($argument),*))
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Backend::Avx2(s) => {
                $crate::simd::Simd::enable(s, #[inline(always)] || $kernel(s, $($argument),*))
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Backend::Neon(s) => {
                $crate::simd::Simd::enable(s, #[inline(always)] || $kernel(s, $($argument),*))
            }
            $crate::simd::Backend::Portable(s) => {
                $crate::simd::Simd::enable(s, #[inline(always)] || $kernel(s, $($argument),*))
            }
        }
    };
}
