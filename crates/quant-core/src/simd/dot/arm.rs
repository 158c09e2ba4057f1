//! The dot products of plain NEON, and of its extensions DotProd, I8MM and BF16.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::must_cast as cast;

use super::{Bf16Dot, ByteDot, Words};
use crate::simd::intrinsics::{extension, intrinsics};
use crate::simd::neon::Neon;
use crate::simd::{Floats, Ints, LANES, Simd};

extension! {
    /// Proof that the CPU has NEON and DotProd.
    NeonDotProd(Neon) if is_aarch64_feature_detected!("dotprod"), enables "dotprod"
}

extension! {
    /// Proof that the CPU has NEON, DotProd and I8MM.
    NeonI8mm(NeonDotProd) if is_aarch64_feature_detected!("i8mm"), enables "dotprod,i8mm"
}

extension! {
    /// Proof that the CPU has NEON and BF16.
    NeonBf16(Neon) if is_aarch64_feature_detected!("bf16"), enables "bf16"
}

/// Defines a function of three registers for an instruction whose intrinsic is not stable.
macro_rules! instruction {
    ($name:ident, $feature:literal, $text:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sums: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
            // SAFETY: the function is compiled with the feature, and the instruction touches only these registers.
            unsafe { asm!($text, inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)) };
            sums
        }
    };
}

instruction!(sdot, "dotprod", "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b");
instruction!(smmla, "i8mm", "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b");
instruction!(bfdot, "bf16", "bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h");

impl ByteDot for Neon {
    type Simd = Self;
    const OFFSET: u8 = 0;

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
            for (q, sums) in raw.iter_mut().enumerate() {
                let a: int8x16_t = cast(offset.raw[q]);
                let b: int8x16_t = cast(signed.raw[q]);
                let pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
                *sums = cast(vaddq_s16(cast(*sums), pairs));
            }
            Ints::new(self, raw)
        }

        fn widen(self, sums: Ints<Self>) -> Ints<Self> {
            let mut raw = sums.raw;
            for sums in &mut raw {
                *sums = cast(vpaddlq_s16(cast(*sums)));
            }
            Ints::new(self, raw)
        }
    }
}

impl ByteDot for NeonDotProd {
    type Simd = Neon;
    const OFFSET: u8 = 0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    intrinsics! {
        fn add_products(self, sums: Ints<Neon>, offset: Ints<Neon>, signed: Ints<Neon>) -> Ints<Neon> {
            let mut raw = sums.raw;
            for (q, sums) in raw.iter_mut().enumerate() {
                *sums = sdot(*sums, offset.raw[q], signed.raw[q]);
            }
            Ints::new(self.0, raw)
        }
    }
}

/// `smmla` multiplies two rows by two columns, each of two words, and gives the four sums row by row.
impl ByteDot for NeonI8mm {
    type Simd = Neon;
    const OFFSET: u8 = 0;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0.simd()
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    #[inline(always)]
    fn add_products(self, sums: Ints<Neon>, offset: Ints<Neon>, signed: Ints<Neon>) -> Ints<Neon> {
        self.0.add_products(sums, offset, signed)
    }

    /// Interleaves each two vectors, so that a register has two words of one column and then those of the next.
    #[inline(always)]
    fn arrange(self, block: &mut [Words; LANES]) {
        for pair in block.as_chunks_mut::<2>().0 {
            let steps = *pair;
            for (place, word) in pair.as_flattened_mut().iter_mut().enumerate() {
                *word = steps[place % 2][place / 2];
            }
        }
    }

    #[inline(always)]
    fn multiply_block<const ROWS: usize, const VECTORS: usize>(
        self,
        rows: &[Words; ROWS],
        blocks: [&[Words; LANES]; VECTORS],
        corrections: [Ints<Neon>; VECTORS],
    ) -> [[Ints<Neon>; VECTORS]; ROWS] {
        let mut sums = [corrections; ROWS];
        for (vector, block) in blocks.into_iter().enumerate() {
            for (row, sum) in self.multiply_in_pairs(rows, block).into_iter().enumerate() {
                sums[row][vector] = sum;
            }
        }
        sums
    }
}

impl NeonI8mm {
    /// Multiplies an even number of rows by one arranged block.
    #[inline(always)]
    fn multiply_in_pairs<const ROWS: usize>(self, rows: &[Words; ROWS], block: &[Words; LANES]) -> [Ints<Neon>; ROWS] {
        const { assert!(ROWS.is_multiple_of(2)) };
        // The vectors of a pair of rows hold the squares of its first eight columns, and then those of the others.
        let mut sums = [self.simd().splat_int(0); ROWS];
        for step in (0..LANES).step_by(2) {
            for row in (0..ROWS).step_by(2) {
                let two_rows = [rows[row][step], rows[row][step + 1], rows[row + 1][step], rows[row + 1][step + 1]];
                for half in 0..2 {
                    let columns = self.simd().load_ints(&block[step + half]);
                    sums[row + half] = self.add_squares(sums[row + half], cast(two_rows), columns);
                }
            }
        }
        for pair in sums.as_chunks_mut().0 {
            *pair = self.squares_to_rows(*pair);
        }
        sums
    }

    intrinsics! {
        fn add_squares(self, squares: Ints<Neon>, two_rows: float32x4_t, columns: Ints<Neon>) -> Ints<Neon> {
            let mut raw = squares.raw;
            for (q, square) in raw.iter_mut().enumerate() {
                *square = smmla(*square, two_rows, columns.raw[q]);
            }
            Ints::new(self.simd(), raw)
        }

        fn squares_to_rows(self, pair: [Ints<Neon>; 2]) -> [Ints<Neon>; 2] {
            let squares: [[float64x2_t; 2]; 4] = cast([pair[0].raw, pair[1].raw]);
            let mut rows = pair;
            for (q, [left, right]) in squares.into_iter().enumerate() {
                rows[0].raw[q] = cast(vzip1q_f64(left, right));
                rows[1].raw[q] = cast(vzip2q_f64(left, right));
            }
            rows
        }
    }
}

impl Bf16Dot for NeonBf16 {
    type Simd = Neon;

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.run_enabled(kernel)
    }

    intrinsics! {
        fn add_products(self, sums: Floats<Neon>, a: Ints<Neon>, b: Ints<Neon>) -> Floats<Neon> {
            let mut raw = sums.raw;
            for (q, sums) in raw.iter_mut().enumerate() {
                *sums = bfdot(*sums, a.raw[q], b.raw[q]);
            }
            Floats::new(self.0, raw)
        }
    }
}
