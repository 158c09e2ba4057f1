//! The fast way to decode the usual 4-bit tensors, with every choice made once.

use super::PackedTensor;
use super::scales::Scales;
use crate::simd::{Floats, LANES, Levels, Simd};
use crate::{Part, Symmetry};

/// Symmetric 4-bit codes in blocks whose length is a power of two.
#[derive(Clone, Copy)]
pub(crate) struct NibbleBlocks<'a> {
    runs: &'a [[u8; LANES]],
    levels: &'static Levels,
    scales: Scales<'a>,
    /// A block is two to this many runs.
    shift: u32,
}

impl PackedTensor<'_> {
    #[inline(always)]
    pub(crate) fn nibble_blocks(&self) -> Option<NibbleBlocks<'_>> {
        let (scheme, len) = (self.format().scheme()?, self.layout.group_len);
        let suits = scheme.code().bits() == 4 && scheme.symmetry() == Symmetry::Symmetric;
        (suits && len.is_power_of_two() && len >= NibbleBlocks::RUN).then(|| NibbleBlocks {
            runs: self.part(Part::Codes).as_chunks().0,
            levels: scheme.table(),
            scales: self.scales(scheme),
            shift: (len / NibbleBlocks::RUN).ilog2(),
        })
    }
}

impl NibbleBlocks<'_> {
    /// Values that are decoded together.
    pub const RUN: usize = 2 * LANES;

    /// Hints that the start of these values, which need not exist, will be decoded soon.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, s: S, start: usize, len: usize) {
        let codes = self.runs.as_ptr().addr() + start / 2;
        for offset in [0, 64, 128, 192] {
            s.prefetch(codes + offset.min(len / 2));
        }
        s.prefetch(self.scales.address_of((start / Self::RUN) >> self.shift));
    }

    /// As [`PackedTensor::decode`], where `start` and `len` are multiples of [`RUN`](Self::RUN).
    #[inline(always)]
    pub fn decode<S: Simd>(&self, s: S, start: usize, len: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        let (first, within) = (start / Self::RUN, (1 << self.shift) - 1);
        let mut scale = s.splat(0.0);
        for (step, bytes) in self.runs[first..][..len / Self::RUN].iter().enumerate() {
            if (first + step) & within == 0 || step == 0 {
                scale = s.splat(self.scales.get((first + step) >> self.shift));
            }
            let [low, high] = Floats::decode_nibbles(s, self.levels, bytes);
            // Adding zero turns -0 into 0, as the general way does.
            sink(2 * step, low.mul_add(scale, s.splat(0.0)));
            sink(2 * step + 1, high.mul_add(scale, s.splat(0.0)));
        }
    }
}
