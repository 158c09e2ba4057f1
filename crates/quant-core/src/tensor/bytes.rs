//! Symmetric quantized tensors as signed bytes and scales, for multiplying them in integers.

use super::PackedTensor;
use super::scales::Scales;
use crate::simd::LANES;
use crate::{Part, Symmetry};

const BLOCK: usize = ByteBlocks::BLOCK;

/// A view of a tensor whose groups are whole blocks. A value is its byte, times its scale, times `unit`.
#[derive(Clone, Copy)]
pub(crate) struct ByteBlocks<'a> {
    /// The signed bytes themselves, or 4-bit codes with each byte's high one first.
    pub codes: &'a [u8],
    /// The byte that each 4-bit code stands for.
    pub levels: Option<&'static [i8; LANES]>,
    pub unit: f32,
    scales: Scales<'a>,
    group_len: usize,
}

impl PackedTensor<'_> {
    /// The tensor as [`ByteBlocks`], if its format is of that kind.
    #[inline(always)]
    pub(crate) fn byte_blocks(&self) -> Option<ByteBlocks<'_>> {
        let scheme = self.format().scheme()?;
        let group_len = self.layout.group_len;
        if scheme.symmetry() != Symmetry::Symmetric || !group_len.is_multiple_of(BLOCK) {
            return None;
        }
        let codes = self.part(Part::Codes);
        let scales = self.scales(scheme);
        if scheme.code().bits() == 8 {
            return Some(ByteBlocks { codes, levels: None, unit: 1.0, scales, group_len });
        }
        let table = scheme.level_table();
        Some(ByteBlocks { codes, levels: Some(&table.bytes), unit: table.byte_unit, scales, group_len })
    }
}

impl ByteBlocks<'_> {
    /// The number of values in a block.
    pub const BLOCK: usize = 64;

    /// Fills `out` with the scale of each block of some rows of `len` values. The first row is at position `start`, and
    /// each is `stride` after the one before.
    #[inline(always)]
    pub fn read_scales(&self, start: usize, stride: usize, len: usize, out: &mut [f32]) {
        // Rows with no gaps between them are read as one.
        let span = if stride == len { out.len() } else { len / BLOCK };
        for (row, out) in out.chunks_mut(span).enumerate() {
            let position = start + row * stride;
            if self.group_len == BLOCK {
                self.scales.read(position / BLOCK, out);
                continue;
            }
            let mut group = position / self.group_len;
            let mut blocks_left = (self.group_len - position % self.group_len) / BLOCK;
            for out in out {
                if blocks_left == 0 {
                    group += 1;
                    blocks_left = self.group_len / BLOCK;
                }
                *out = self.scales.get(group);
                blocks_left -= 1;
            }
        }
    }
}
