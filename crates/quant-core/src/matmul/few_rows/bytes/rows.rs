//! Rounding the rows to bytes.

use bytemuck::{Pod, Zeroable};
use ndarray::ArrayView2;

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

/// One run of one row. Each lane is a group.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct RowRun {
    /// The signed bytes that meet each of a group's four vectors of weights.
    pub words: [Words; 4],
    pub corrections: Words,
    pub scales: Line,
}

/// Rounds one `row` of `values`, which are at most a run deep. Its scales take in `unit`, which is what one level of
/// the weights' bytes is worth.
#[inline(always)]
pub(super) fn round_run<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    values: ArrayView2<'_, f32>,
    row: usize,
    unit: f32,
    run: &mut RowRun,
) {
    let s = dot.simd();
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
    let mut largest = s.splat(0.0);
    let mut for_halves = [s.splat(0.0); 2];
    for (word, values) in by_word.iter_mut().enumerate() {
        for (byte, value) in values.iter_mut().enumerate() {
            *value = places[W::place(word, byte)];
            largest = largest.max(value.abs());
            for_halves[byte / 2] = value.abs().mul_add(s.splat(1.0 / MOST_HALF), for_halves[byte / 2]);
        }
    }
    let scales = (largest / MOST_BYTE).max(for_halves[0].max(for_halves[1]));
    let factors = s.splat(1.0) / scales.max(s.splat(NEGLIGIBLE));

    let mut of_offsets = s.splat_int(0);
    for (values, words) in by_word.into_iter().zip(&mut run.words) {
        let signed = Ints::round_to_bytes(values, factors);
        of_offsets = dot.add_products(of_offsets, dot.offsets(), signed);
        *words = signed.to_array();
    }
    run.corrections = dot.correction(of_offsets).to_array();
    // This is zero unless a value is not finite, which a maximum may have passed over.
    let poison = (for_halves[0] + for_halves[1]) * 0.0;
    run.scales = (scales.if_greater(s.splat(NEGLIGIBLE), scales * unit, s.splat(0.0)) + poison).to_array();
}
