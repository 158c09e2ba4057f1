//! The fast way to decode the usual 4-bit tensors, with every choice made once.

use super::PackedTensor;
use super::scales::Scales;
use crate::simd::{Floats, LANES, Levels, Line, Simd, padded};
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

    /// Whether [`dot`](Self::dot) can take its blocks.
    #[inline(always)]
    pub fn has_double_runs(&self) -> bool {
        self.shift > 0
    }

    /// The dot product of the values from `start`, a multiple of two runs, with `x`. Each two runs of `x` are in the
    /// order of [`Simd::shuffled_from`].
    #[inline(always)]
    pub fn dot<S: Simd>(&self, s: S, start: usize, x: &[[Line; 4]]) -> f32 {
        let (first, mut total) = (start / Self::RUN, s.splat(0.0));
        let codes = &self.runs[first..].as_flattened().as_chunks().0[..x.len()];
        for (step, (bytes, x)) in codes.iter().zip(x).enumerate() {
            let levels = Floats::decode_shuffled(s, self.levels, bytes);
            let mut sum = levels[0] * s.load(&x[0]);
            for line in 1..4 {
                sum = levels[line].mul_add(s.load(&x[line]), sum);
            }
            total = sum.mul_add(s.splat(self.scales.get((first + 2 * step) >> self.shift)), total);
        }
        total.sum()
    }

    /// Decodes `len` values, at most `MOST_RUNS` runs, from each of up to sixteen `starts` into one lane each. `sink` is
    /// given eight vectors at a time, with the place of the first. It is the codes that are transposed, being smaller.
    #[inline(always)]
    pub fn decode_across<S: Simd, const MOST_RUNS: usize>(
        &self,
        s: S,
        starts: impl Iterator<Item = usize>,
        len: usize,
        mut sink: impl FnMut(usize, [Floats<S>; 8]),
    ) {
        let (runs, mut codes, mut scales) = (len / Self::RUN, [&[][..]; LANES], [[0.0; LANES]; MOST_RUNS]);
        for (lane, start) in (0..LANES).zip(starts) {
            let (first, mut scale) = (start / Self::RUN, 0.0);
            codes[lane] = self.runs[first..][..runs].as_flattened();
            for (run, scales) in (first..).zip(&mut scales[..runs]) {
                if run == first || run & ((1 << self.shift) - 1) == 0 {
                    scale = self.scales.get(run >> self.shift);
                }
                scales[lane] = scale;
            }
        }
        for (square, scales) in scales[..runs].chunks(4).enumerate() {
            let mut rows = [s.splat(0.0); LANES];
            for lane in 0..LANES {
                let bytes = codes[lane].get(64 * square..).unwrap_or_default();
                rows[lane] = match bytes.first_chunk() {
                    Some(whole) => Floats::from_f32(s, whole),
                    None => Floats::from_f32(s, &padded(bytes, 0)),
                };
            }
            for (number, words) in Floats::transpose(rows)[..4 * scales.len()].iter().enumerate() {
                let (mut values, scale) = (words.decode_lanes(self.levels), s.load(&scales[number / 4]));
                for value in &mut values {
                    *value = value.mul_add(scale, s.splat(0.0));
                }
                sink(128 * square + 8 * number, values);
            }
        }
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
