//! Turning the stored words of weights into bytes, with a group in each lane.

use super::{BLOCK, BLOCKS_PER_RUN};
use crate::matmul::matrix::Window;
use crate::simd::{ByteDot, Ints, LANES};
use crate::tensor::ByteBlocks;

/// One block as it is stored.
pub(super) type Block<const QUADS: usize> = [[u8; 16]; QUADS];

/// A format of codes, in which a block takes `QUADS` quads.
pub(super) trait Weights<const QUADS: usize>: Copy {
    /// Which of a group's weights [`decode`](Self::decode) puts at this `byte` of this `word`.
    fn place(word: usize, byte: usize) -> usize;

    /// The offset bytes of each lane's group, from its stored `words`.
    fn decode<D: ByteDot>(&self, dot: D, words: [Ints<D::Simd>; QUADS]) -> [Ints<D::Simd>; 4];
}

/// Up to sixteen columns of weights.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a, const QUADS: usize> {
    pub columns: usize,
    pub depth_in_blocks: usize,
    /// The blocks from the first column's on.
    blocks: &'a [Block<QUADS>],
    /// The number of blocks from the start of one column to the start of the next.
    stride: usize,
    /// `[columns, depth_in_blocks]`.
    scales: &'a [f32],
}

impl<'a, const QUADS: usize> Strip<'a, QUADS> {
    /// The columns that are the stored rows of `window`. Their scales are decoded into `buffer`.
    #[inline(always)]
    pub fn new(tensor: &ByteBlocks<'a>, window: Window<'_>, buffer: &'a mut [f32]) -> Self {
        let depth_in_blocks = window.columns / BLOCK;
        let scales = &mut buffer[..window.rows * depth_in_blocks];
        tensor.read_scales(window.start, window.row_stride, window.columns, scales);
        let blocks = &tensor.codes.as_chunks().0.as_chunks().0[window.start / BLOCK..];
        Self { columns: window.rows, depth_in_blocks, blocks, stride: window.row_stride / BLOCK, scales }
    }

    /// One block of a column, and its scale.
    #[inline(always)]
    pub fn block(&self, column: usize, block: usize) -> (&'a Block<QUADS>, f32) {
        (&self.blocks[column * self.stride + block], self.scales[column * self.depth_in_blocks + block])
    }

    /// The first `count` runs of a column, and their scales.
    #[inline(always)]
    pub fn runs(&self, column: usize, count: usize) -> (&'a [Run<Block<QUADS>>], &'a [Run<f32>]) {
        let blocks = self.blocks[column * self.stride..].as_chunks().0;
        let scales = self.scales[column * self.depth_in_blocks..].as_chunks().0;
        (&blocks[..count], &scales[..count])
    }

    /// The bytes from any of its weights to the same place in the next strip.
    #[inline(always)]
    pub fn distance_to_next(&self) -> usize {
        LANES * self.stride * size_of::<Block<QUADS>>()
    }
}

/// Something for each block of a run.
type Run<T> = [T; BLOCKS_PER_RUN];

/// Symmetric 4-bit codes, each of which becomes a byte by one table lookup.
#[derive(Clone, Copy)]
pub(super) struct Nibbles {
    /// The offset byte that each code stands for.
    levels: [u8; LANES],
}

impl Nibbles {
    pub fn new<D: ByteDot>(levels: &[i8; LANES]) -> Self {
        Self { levels: levels.map(|level| level as u8 ^ D::OFFSET) }
    }
}

impl Weights<2> for Nibbles {
    /// A word of eight codes becomes a word of its high nibbles, which come first in each byte, and one of its low ones.
    #[inline(always)]
    fn place(word: usize, byte: usize) -> usize {
        8 * (word / 2) + 2 * byte + word % 2
    }

    #[inline(always)]
    fn decode<D: ByteDot>(&self, _: D, words: [Ints<D::Simd>; 2]) -> [Ints<D::Simd>; 4] {
        let mut bytes = [words[0] >> 4, words[0], words[1] >> 4, words[1]];
        for word in &mut bytes {
            *word = (*word & 0x0F0F_0F0F).lookup_bytes(&self.levels);
        }
        bytes
    }
}

/// Symmetric 8-bit codes.
#[derive(Clone, Copy)]
pub(super) struct Bytes;

impl Weights<4> for Bytes {
    #[inline(always)]
    fn place(word: usize, byte: usize) -> usize {
        4 * word + byte
    }

    #[inline(always)]
    fn decode<D: ByteDot>(&self, dot: D, mut words: [Ints<D::Simd>; 4]) -> [Ints<D::Simd>; 4] {
        for word in &mut words {
            *word = *word ^ dot.offsets();
        }
        words
    }
}
