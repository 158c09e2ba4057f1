//! Instructions that multiply bytes or bf16 values, and add the products into 32-bit lanes.
//!
//! As with [`Simd`], a value of one of these types proves that the CPU has its instructions.

#[cfg(target_arch = "aarch64")]
#[allow(unsafe_code)]
pub(super) mod arm;
mod portable;
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
pub(super) mod x86;

use super::{Floats, Ints, LANES, Simd};

/// One vector's worth of 32-bit words in memory. A word holds four bytes, or two bf16 values.
pub type Words = [u32; LANES];

/// Dot products of bytes, four to a lane.
///
/// x86 multiplies an unsigned byte by a signed one. So the first operand is stored plus [`OFFSET`](Self::OFFSET), and
/// a sum starts from a [`correction`](Self::correction) that takes the offset's share away again.
///
/// Without VNNI, a lane is two sums of 16 bits: one for its first two bytes, and one for its last two. That is almost
/// twice as fast as widening each product, and is exact under two conditions:
///
/// - Each signed byte is from -64 to 64, so that no two products saturate.
/// - The true value of each of the two sums fits in an `i16` at the end. Until then it may wrap.
pub trait ByteDot: Copy + Send + Sync {
    /// The vectors that the instructions work on.
    type Simd: Simd;

    /// What is added to each byte of the first operand: 128 or nothing.
    const OFFSET: u8;
    /// How many vectors wide a tile of six rows is.
    const TILE_VECTORS: usize = 1;

    /// The instruction set that these instructions extend.
    fn simd(self) -> Self::Simd;

    /// Runs `kernel` with these instructions enabled.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Adds the products of each lane's four bytes to that lane of `sums`.
    fn add_products(
        self,
        sums: Ints<Self::Simd>,
        offset: Ints<Self::Simd>,
        signed: Ints<Self::Simd>,
    ) -> Ints<Self::Simd>;

    /// Turns the sum of [`offsets`](Self::offsets) times some signed bytes into the start of a sum over those bytes.
    #[inline(always)]
    fn correction(self, sums: Ints<Self::Simd>) -> Ints<Self::Simd> {
        (sums ^ u32::MAX) + 1
    }

    /// Turns finished sums into one `i32` for each lane.
    #[inline(always)]
    fn widen(self, sums: Ints<Self::Simd>) -> Ints<Self::Simd> {
        sums
    }

    /// [`OFFSET`](Self::OFFSET) in every byte, which is how zeros are stored in the first operand.
    #[inline(always)]
    fn offsets(self) -> Ints<Self::Simd> {
        self.simd().splat_int(u32::from_le_bytes([Self::OFFSET; 4]))
    }

    /// Rearranges a block of signed bytes, once, for [`multiply_block`](Self::multiply_block).
    #[inline(always)]
    fn arrange(self, _block: &mut [Words; LANES]) {}

    /// Multiplies each of `rows` by each of `blocks`, and returns the widened sums.
    ///
    /// A row is sixteen words of offset bytes. Word `t` of it meets vector `t` of a block, whose lanes are columns.
    #[inline(always)]
    fn multiply_block<const ROWS: usize, const VECTORS: usize>(
        self,
        rows: &[Words; ROWS],
        blocks: [&[Words; LANES]; VECTORS],
        corrections: [Ints<Self::Simd>; VECTORS],
    ) -> [[Ints<Self::Simd>; VECTORS]; ROWS] {
        let s = self.simd();
        let mut sums = [corrections; ROWS];
        #[allow(clippy::needless_range_loop, reason = "the step is the inner index")]
        for step in 0..LANES {
            let mut signed = corrections;
            for vector in 0..VECTORS {
                signed[vector] = s.load_ints(&blocks[vector][step]);
            }
            for row in 0..ROWS {
                let offset = s.splat_int(rows[row][step]);
                for vector in 0..VECTORS {
                    sums[row][vector] = self.add_products(sums[row][vector], offset, signed[vector]);
                }
            }
        }
        for sum in sums.as_flattened_mut() {
            *sum = self.widen(*sum);
        }
        sums
    }
}

/// Dot products of bf16 values, two to a lane, which are summed in f32.
pub trait Bf16Dot: Copy + Send + Sync {
    /// The vectors that the instruction works on.
    type Simd: Simd;

    /// The instruction set that the instruction extends.
    fn simd(self) -> Self::Simd;

    /// Runs `kernel` with the instruction enabled.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Adds the products of each lane's two values to that lane of `sums`.
    fn add_products(self, sums: Floats<Self::Simd>, a: Ints<Self::Simd>, b: Ints<Self::Simd>) -> Floats<Self::Simd>;
}
