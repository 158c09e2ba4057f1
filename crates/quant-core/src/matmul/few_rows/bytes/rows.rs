//! Rounding the rows to bytes.
//!
//! Models have a few channels that are far larger than the rest, and most of the error would come from their groups.
//! So what rounding leaves over of such a group, its *remainder*, is rounded and multiplied too.

use bytemuck::{Pod, Zeroable};
use ndarray::{ArrayView2, Axis};

use super::weights::Weights;
use super::{BLOCK, GROUPS_PER_BLOCK, RUN};
use crate::matmul::rows::Rows;
use crate::simd::{ByteDot, Floats, Ints, LANES, Line, Simd, Words};

/// The largest magnitude of a row's byte. The weights take all eight bits, so no two products saturate.
const MOST_BYTE: f32 = 63.0;
/// The most that the magnitudes in half a group may add up to, before rounding adds up to a half to each of the eight.
/// Times weights of up to 128, the half's sum then fits in 16 bits.
const MOST_HALF: f32 = 251.0;
/// A group whose scale would be less than this counts as zeros, which avoids subnormal numbers, as those are slow.
const NEGLIGIBLE: f32 = 1e-32;
/// A group has a remainder if its scale is this many times the mean of its row's. About one group in twenty does, which
/// cuts the harm to a model's predictions to a quarter.
const LARGE: f32 = 2.5;

/// One run of one row. Each lane is a group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowRun {
    /// The signed bytes that meet each of a group's four vectors of weights.
    pub words: [Words; 4],
    pub corrections: Words,
    /// They take in what one level of the weights' bytes is worth.
    pub scales: Line,
}

/// The rows of a piece.
pub(super) struct Rounded<'a> {
    /// `[runs, rows]`.
    pub runs: &'a mut [RowRun],
    /// `[runs, rows]`. An entry is valid if any of its groups has a remainder, and is zero in the others.
    pub remainders: &'a mut [RowRun],
    /// For each run and group, a bit for each row that has a remainder there.
    pub rows_with_remainder: &'a mut [Words],
    /// A bit for each run that has any remainder.
    pub runs_with_remainder: u32,
}

/// A run's values by word and byte, with a group in each lane.
type Values<S> = [[Floats<S>; 4]; 4];

impl Rounded<'_> {
    /// Rounds `lhs`, for weights whose bytes have levels that are worth `unit`.
    #[inline(always)]
    pub fn fill<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
        &mut self,
        dot: D,
        lhs: ArrayView2<'_, f32>,
        unit: f32,
    ) {
        let s = dot.simd();
        let (rows, depth) = lhs.dim();
        self.rows_with_remainder.fill([0; LANES]);
        for row in 0..rows {
            let mut scales = s.splat(0.0);
            for (run, values) in lhs.axis_chunks_iter(Axis(1), RUN).enumerate() {
                let rounded = &mut self.runs[run * rows + row];
                round(dot, read::<_, W, QUADS>(s, values, row), unit, rounded);
                scales = scales + s.load(&rounded.scales);
            }
            let large = LARGE * scales.sum() / (depth / LANES) as f32;

            for (run, values) in lhs.axis_chunks_iter(Axis(1), RUN).enumerate() {
                let rounded = &self.runs[run * rows + row];
                if rounded.scales.iter().any(|&scale| scale > large) {
                    let remainder = remainder(s, read::<_, W, QUADS>(s, values, row), rounded, unit, large);
                    round(dot, remainder, unit, &mut self.remainders[run * rows + row]);
                    for (bits, scale) in self.rows_with_remainder[run].iter_mut().zip(rounded.scales) {
                        *bits |= u32::from(scale > large) << row;
                    }
                    self.runs_with_remainder |= 1 << run;
                }
            }
        }
    }
}

/// Reads one `row` of `values`, which are at most a run deep.
#[inline(always)]
fn read<S: Simd, W: Weights<QUADS>, const QUADS: usize>(s: S, values: ArrayView2<'_, f32>, row: usize) -> Values<S> {
    let mut lines = [[0.0; LANES]; RUN / LANES];
    values.read(
        s,
        row,
        #[inline(always)]
        |line, values| lines[line] = values.to_array(),
    );
    // A group is one word of each of its block's quads.
    let per_word = LANES / QUADS;
    let mut groups = [s.splat(0.0); LANES];
    for (index, group) in groups.iter_mut().enumerate() {
        let first = index / GROUPS_PER_BLOCK * BLOCK + index % GROUPS_PER_BLOCK * per_word;
        let mut line = [0.0; LANES];
        for (quad, word) in line.chunks_exact_mut(per_word).enumerate() {
            word.copy_from_slice(&lines.as_flattened()[first + quad * BLOCK / QUADS..][..per_word]);
        }
        *group = s.load(&line);
    }
    let places = Floats::transpose(groups);

    let mut by_word = [[s.splat(0.0); 4]; 4];
    for (word, values) in by_word.iter_mut().enumerate() {
        for (byte, value) in values.iter_mut().enumerate() {
            *value = places[W::place(word, byte)];
        }
    }
    by_word
}

#[inline(always)]
fn round<D: ByteDot>(dot: D, values: Values<D::Simd>, unit: f32, run: &mut RowRun) {
    let s = dot.simd();
    let mut largest = s.splat(0.0);
    let mut for_halves = [s.splat(0.0); 2];
    for values in &values {
        for (byte, value) in values.iter().enumerate() {
            largest = largest.max(value.abs());
            for_halves[byte / 2] = value.abs().mul_add(s.splat(1.0 / MOST_HALF), for_halves[byte / 2]);
        }
    }
    let scales = (largest / MOST_BYTE).max(for_halves[0].max(for_halves[1]));
    let factors = s.splat(1.0) / scales.max(s.splat(NEGLIGIBLE));

    let mut of_offsets = s.splat_int(0);
    for (values, words) in values.into_iter().zip(&mut run.words) {
        let signed = Ints::round_to_bytes(values, factors);
        of_offsets = dot.add_products(of_offsets, dot.offsets(), signed);
        *words = signed.to_array();
    }
    run.corrections = dot.correction(of_offsets).to_array();
    // This is zero unless a value is not finite, which a maximum may have passed over.
    let poison = (for_halves[0] + for_halves[1]) * 0.0;
    run.scales = (scales.if_greater(s.splat(NEGLIGIBLE), scales * unit, s.splat(0.0)) + poison).to_array();
}

/// What `rounded` lacks of `values` in the groups whose scales are above `large`, and zero in the others.
#[inline(always)]
fn remainder<S: Simd>(s: S, mut values: Values<S>, rounded: &RowRun, unit: f32, large: f32) -> Values<S> {
    let scales = s.load(&rounded.scales);
    let steps = scales / unit;
    for (values, words) in values.iter_mut().zip(&rounded.words) {
        let unsigned = s.load_ints(words) ^ 0x8080_8080;
        for (byte, value) in values.iter_mut().enumerate() {
            let level = ((unsigned >> (8 * byte as u32)) & 0xFF).to_floats() - 128.0;
            *value = scales.if_greater(s.splat(large), *value - level * steps, s.splat(0.0));
        }
    }
    values
}
