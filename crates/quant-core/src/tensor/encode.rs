//! The vector code that turns floats into packed bytes.

use super::decode::INT4_BIAS;
use super::{CHUNK_LEN, PackedTensor};
use crate::levels::{FP4, FP4_ASCENDING, NF4};
use crate::simd::{Floats, Ints, LANES, Simd, put};
use crate::{Code, Format, Scheme, Symmetry};

/// The least and the greatest of `values`, which must not be empty.
#[inline(always)]
pub(super) fn min_max<S: Simd>(s: S, values: &[f32]) -> (f32, f32) {
    let mut low = s.splat(values[0]);
    let mut high = low;
    for line in values.chunks(LANES) {
        let line = s.load_or(line, values[0]);
        low = low.min(line);
        high = high.max(line);
    }
    (low.smallest(), high.largest())
}

/// The index of the first value that would not be finite in `format`.
#[inline(always)]
pub(super) fn first_unrepresentable<S: Simd>(s: S, format: Format, values: &[f32]) -> Option<usize> {
    // This is the least magnitude that rounds to infinity.
    let limit = match format {
        Format::F16 => 65520.0,
        Format::Bf16 => f32::from_bits(0x7F7F_8000),
        _ => f32::INFINITY,
    };
    let mut found = s.splat(0.0);
    for line in values.chunks(LANES) {
        found = s.splat(limit).if_greater(s.read(line).abs(), found, s.splat(1.0));
    }
    if found.largest() == 0.0 {
        return None;
    }
    values.iter().position(|value| value.is_nan() || value.abs() >= limit)
}

/// Writes `values` to `out` in a float format.
#[inline(always)]
pub(super) fn encode_floats<S: Simd>(s: S, format: Format, values: &[f32], out: &mut [u8]) {
    if format == Format::F32 {
        out.copy_from_slice(bytemuck::cast_slice(values));
        return;
    }
    for (line, out) in values.chunks(LANES).zip(out.chunks_mut(2 * LANES)) {
        let line = s.read(line);
        let bytes = if format == Format::F16 { line.to_f16() } else { line.to_bf16() };
        put(bytes, out);
    }
}

/// Finds the nearest code of a scheme. A value exactly between two levels of NF4 or FP4 goes to the lower.
#[derive(Clone, Copy)]
pub(super) struct Rounder<S: Simd> {
    scheme: Scheme,
    /// For NF4 and FP4, the points halfway between neighbouring levels, in ascending order.
    midpoints: Floats<S>,
    /// For NF4 and FP4, the codes in ascending order of their levels.
    ascending_codes: Ints<S>,
    /// The level of each 4-bit code.
    levels: Floats<S>,
}

impl<S: Simd> Rounder<S> {
    #[inline(always)]
    pub fn new(s: S, scheme: Scheme) -> Self {
        let is_fp4 = scheme.code() == Code::Fp4;
        let float_levels = if is_fp4 { FP4 } else { NF4 };
        let ascending_codes = if is_fp4 { s.load_ints(&FP4_ASCENDING) } else { Ints::lane_numbers(s) };
        let ascending_levels = s.load(&float_levels).lookup(ascending_codes);
        let next_levels = ascending_levels.lookup(Ints::lane_numbers(s) + 1);
        let midpoints = (ascending_levels + next_levels) * 0.5;
        Self { scheme, midpoints, ascending_codes, levels: s.load(&scheme.levels()) }
    }

    /// The nearest level to each value, which has already been divided by its scale.
    #[inline(always)]
    pub fn nearest_level(self, scaled: Floats<S>) -> Floats<S> {
        if self.scheme.code().bits() == 4 {
            self.levels.lookup(self.codes(scaled))
        } else {
            self.codes(scaled).to_floats()
        }
    }

    /// The code of each value, which has already been divided by its scale. Only a code's own bits are meaningful.
    #[inline(always)]
    pub fn codes(self, scaled: Floats<S>) -> Ints<S> {
        let (low, high) = self.scheme.level_range();
        match (self.scheme.code(), self.scheme.symmetry()) {
            (Code::Nf4, _) => self.midpoints.count_below(scaled),
            (Code::Fp4, _) => {
                let rank = self.midpoints.count_below(scaled);
                self.ascending_codes.as_floats().lookup(rank).bits()
            }
            (Code::Int4, Symmetry::Symmetric) => scaled.clamp(low, high).round() + INT4_BIAS as u32,
            _ => scaled.clamp(low, high).round(),
        }
    }
}

/// Writes the codes of `values` to `out`, and overwrites `values` as it works.
///
/// The values are at most a chunk, and start at the even position `start` of `tensor`, whose scales are already set.
#[inline(always)]
pub(super) fn encode_codes<S: Simd>(
    s: S,
    tensor: &PackedTensor<'_>,
    scheme: Scheme,
    start: usize,
    values: &mut [f32],
    out: &mut [u8],
) {
    debug_assert!(values.len() <= CHUNK_LEN && start.is_multiple_of(2));
    divide_by_scales(s, tensor, scheme, start, values);

    // An odd count is padded with zero's code, which is what the lanes past the end get.
    let rounder = Rounder::new(s, scheme);
    let line_bytes = LANES * scheme.code().bits() / 8;
    for (line, out) in values.chunks(LANES).zip(out.chunks_mut(line_bytes)) {
        let codes = rounder.codes(s.read(line));
        if scheme.code().bits() == 8 {
            put(codes.to_bytes(), out);
        } else {
            put(codes.to_nibbles(), out);
        }
    }
}

/// Replaces each value with the level, not yet rounded, that would stand for it in its group.
#[inline(always)]
fn divide_by_scales<S: Simd>(s: S, tensor: &PackedTensor<'_>, scheme: Scheme, start: usize, values: &mut [f32]) {
    let group_len = tensor.layout.group_len;
    let mut group_index = start / group_len;
    let mut done = 0;
    while done < values.len() {
        let group_end = (group_index + 1) * group_len;
        let end = values.len().min(group_end - start);
        let group = tensor.group(scheme, group_index);
        // bitsandbytes multiplies by the reciprocal, except in a short last block. A tiny scale has no reciprocal.
        let reciprocal = 1.0 / group.scale;
        let must_divide = group_end > tensor.len() || !reciprocal.is_normal();
        for line in values[done..end].chunks_mut(LANES) {
            let centred = s.read(line) - group.offset;
            let scaled = if must_divide { centred / group.divisor() } else { centred * reciprocal };
            (scaled + group.zero).write(line);
        }
        group_index += 1;
        done = end;
    }
}
