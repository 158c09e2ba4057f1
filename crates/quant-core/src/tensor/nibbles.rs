//! Fast decoding of the usual 4-bit tensors. Every choice that depends on the format is made once, outside the loops.

use super::PackedTensor;
use super::scales::Scales;
use crate::simd::{Floats, LANES, Levels, Line, Simd, padded};
use crate::{Part, Symmetry};

/// A view of symmetric 4-bit codes, in blocks whose length is a power of two.
///
/// The codes are decoded a *run* at a time. A run is [`RUN`](Self::RUN) values, and a block is a whole number of runs.
#[derive(Clone, Copy)]
pub(crate) struct NibbleBlocks<'a> {
    /// The bytes of each run.
    runs: &'a [[u8; LANES]],
    levels: &'static Levels,
    scales: Scales<'a>,
    /// The base-2 logarithm of the number of runs in a block.
    block_shift: u32,
}

impl PackedTensor<'_> {
    /// The tensor as [`NibbleBlocks`], if its format is of that kind.
    #[inline(always)]
    pub(crate) fn nibble_blocks(&self) -> Option<NibbleBlocks<'_>> {
        let scheme = self.format().scheme()?;
        if scheme.code().bits() != 4 || scheme.symmetry() != Symmetry::Symmetric {
            return None;
        }
        let block_len = self.layout.group_len;
        if !block_len.is_power_of_two() || block_len < NibbleBlocks::RUN {
            return None;
        }
        Some(NibbleBlocks {
            runs: self.part(Part::Codes).as_chunks().0,
            levels: scheme.level_table(),
            scales: self.scales(scheme),
            block_shift: (block_len / NibbleBlocks::RUN).ilog2(),
        })
    }
}

impl NibbleBlocks<'_> {
    /// The number of values that are decoded together: sixteen bytes of codes become two vectors.
    pub const RUN: usize = 2 * LANES;

    /// The index of the block that `run` lies in.
    #[inline(always)]
    fn block_of(&self, run: usize) -> usize {
        run >> self.block_shift
    }

    #[inline(always)]
    fn starts_a_block(&self, run: usize) -> bool {
        run & ((1 << self.block_shift) - 1) == 0
    }

    /// Hints that the `len` values from `start`, which need not exist, will be decoded soon. Only the first four cache
    /// lines of their codes are fetched.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, s: S, start: usize, len: usize) {
        let codes = self.runs.as_ptr().addr() + start / 2;
        for offset in [0, 64, 128, 192] {
            s.prefetch(codes + offset.min(len / 2));
        }
        s.prefetch(self.scales.address_of(self.block_of(start / Self::RUN)));
    }

    /// Whether a block is at least two runs long, as [`dot`](Self::dot) needs.
    #[inline(always)]
    pub fn has_double_runs(&self) -> bool {
        self.block_shift > 0
    }

    /// The dot products of some rows with the values from `start`, which is a multiple of two runs. Each element of
    /// `x` has two runs of each row, in the order of [`Simd::shuffled_from`].
    #[inline(always)]
    pub fn dot<S: Simd, const ROWS: usize>(&self, s: S, start: usize, x: &[[[Line; 4]; ROWS]]) -> [f32; ROWS] {
        let first_run = start / Self::RUN;
        let codes = &self.runs[first_run..].as_flattened().as_chunks().0[..x.len()];
        let mut totals = [s.splat(0.0); ROWS];
        // This runs once for each output, so it indexes `codes`: the constructor of a `zip` is not always inlined.
        for (step, x) in x.iter().enumerate() {
            let levels = Floats::decode_shuffled(s, self.levels, &codes[step]);
            let scale = s.splat(self.scales.get(self.block_of(first_run + 2 * step)));
            for row in 0..ROWS {
                let mut sum = levels[0] * s.load(&x[row][0]);
                for line in 1..4 {
                    sum = levels[line].mul_add(s.load(&x[row][line]), sum);
                }
                totals[row] = sum.mul_add(scale, totals[row]);
            }
        }
        let mut sums = [0.0; ROWS];
        for row in 0..ROWS {
            sums[row] = totals[row].sum();
        }
        sums
    }

    /// Decodes up to sixteen rows of `len` values, and transposes them: the row from each of `starts` takes one lane.
    ///
    /// `sink` is called with each multiple `k` of eight, and the eight vectors that hold the rows' values from `k` on.
    /// The starts and `len` are multiples of a run, and `len` is at most `MOST_RUNS` runs. The codes are transposed
    /// before they are decoded, since they are an eighth of the size of the floats.
    #[inline(always)]
    pub fn decode_transposed<S: Simd, const MOST_RUNS: usize>(
        &self,
        s: S,
        starts: impl Iterator<Item = usize>,
        len: usize,
        mut sink: impl FnMut(usize, [Floats<S>; 8]),
    ) {
        // A lane holds a word of eight codes. A square is sixteen words from each of the sixteen rows.
        const WORD_CODES: usize = 8;
        const RUN_WORDS: usize = NibbleBlocks::RUN / WORD_CODES;
        const SQUARE_CODES: usize = LANES * WORD_CODES;

        let runs = len / Self::RUN;
        let mut codes: [&[u8]; LANES] = [&[]; LANES]; // [lanes, len / 2]
        let mut scales = [[0.0; LANES]; MOST_RUNS]; // [runs, lanes]
        for (lane, start) in (0..LANES).zip(starts) {
            let first_run = start / Self::RUN;
            codes[lane] = self.runs[first_run..][..runs].as_flattened();
            let mut scale = 0.0;
            for (run, scales) in (first_run..).zip(&mut scales[..runs]) {
                if run == first_run || self.starts_a_block(run) {
                    scale = self.scales.get(self.block_of(run));
                }
                scales[lane] = scale;
            }
        }

        for (square, scales) in scales[..runs].chunks(LANES / RUN_WORDS).enumerate() {
            let mut rows = [s.splat(0.0); LANES];
            for lane in 0..LANES {
                let bytes = codes[lane].get(SQUARE_CODES / 2 * square..).unwrap_or_default();
                rows[lane] = match bytes.first_chunk() {
                    Some(whole) => Floats::from_f32(s, whole),
                    None => Floats::from_f32(s, &padded(bytes, 0)),
                };
            }
            for (index, words) in Floats::transpose(rows)[..RUN_WORDS * scales.len()].iter().enumerate() {
                let mut values = words.decode_lanes(self.levels);
                let scale = s.load(&scales[index / RUN_WORDS]);
                for value in &mut values {
                    *value = scaled(s, *value, scale);
                }
                sink(SQUARE_CODES * square + WORD_CODES * index, values);
            }
        }
    }

    /// Like [`PackedTensor::decode`], where `start` and `len` are multiples of a run.
    #[inline(always)]
    pub fn decode<S: Simd>(&self, s: S, start: usize, len: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        let first_run = start / Self::RUN;
        let mut scale = s.splat(0.0);
        for (step, bytes) in self.runs[first_run..][..len / Self::RUN].iter().enumerate() {
            let run = first_run + step;
            if self.starts_a_block(run) || step == 0 {
                scale = s.splat(self.scales.get(self.block_of(run)));
            }
            let [first, second] = Floats::decode_nibbles(s, self.levels, bytes);
            sink(2 * step, scaled(s, first, scale));
            sink(2 * step + 1, scaled(s, second, scale));
        }
    }
}

/// Multiplies `levels` by `scale`. Adding zero turns -0 into 0, so that the bits are those of the general decoder.
#[inline(always)]
fn scaled<S: Simd>(s: S, levels: Floats<S>, scale: Floats<S>) -> Floats<S> {
    levels.mul_add(scale, s.splat(0.0))
}
