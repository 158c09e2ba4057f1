//! From floats to packed bytes.

use super::decode::INT4_BIAS;
use super::{CHUNK, PackedTensor};
use crate::levels::{FP4, FP4_ASCENDING, NF4};
use crate::simd::{Floats, Ints, LANES, Simd, put};
use crate::{Code, Format, Scheme, Symmetry};

/// The least and greatest of `values`, which must not be empty.
#[inline(always)]
pub(super) fn range<S: Simd>(s: S, values: &[f32]) -> (f32, f32) {
    let (mut low, mut high) = (s.splat(values[0]), s.splat(values[0]));
    for line in values.chunks(LANES) {
        let line = s.load_or(line, values[0]);
        (low, high) = (low.min(line), high.max(line));
    }
    (low.smallest(), high.largest())
}

/// The index of the first value that is NaN or at least `limit` in size.
#[inline(always)]
pub(crate) fn first_beyond<S: Simd>(s: S, values: &[f32], limit: f32) -> Option<usize> {
    let mut found = s.splat(0.0);
    for line in values.chunks(LANES) {
        found = s.splat(limit).if_greater(s.read(line).abs(), found, s.splat(1.0));
    }
    if found.largest() == 0.0 { None } else { values.iter().position(|value| value.is_nan() || value.abs() >= limit) }
}

impl Format {
    /// The least size that rounds to infinity.
    pub(crate) fn overflow_threshold(self) -> f32 {
        match self {
            Format::F16 => 65520.0,
            Format::Bf16 => f32::from_bits(0x7F7F_8000),
            _ => f32::INFINITY,
        }
    }
}

#[inline(always)]
pub(crate) fn encode_floats<S: Simd>(s: S, format: Format, values: &[f32], out: &mut [u8]) {
    if format == Format::F32 {
        return out.copy_from_slice(bytemuck::cast_slice(values));
    }
    for (line, out) in values.chunks(LANES).zip(out.chunks_mut(2 * LANES)) {
        put(if format == Format::F16 { s.read(line).to_f16() } else { s.read(line).to_bf16() }, out);
    }
}

/// Finds the nearest code of a scheme. An exact midpoint between float levels goes to the lower.
#[derive(Clone, Copy)]
pub(crate) struct Rounder<S: Simd> {
    scheme: Scheme,
    midpoints: Floats<S>,
    ascending_codes: Ints<S>,
    levels: Floats<S>,
}

impl<S: Simd> Rounder<S> {
    #[inline(always)]
    pub fn new(s: S, scheme: Scheme) -> Self {
        let (levels, codes) = match scheme.code() {
            Code::Fp4 => (FP4, s.load_ints(&FP4_ASCENDING)),
            _ => (NF4, Ints::lane_numbers(s)),
        };
        let ascending = s.load(&levels).lookup(codes);
        let midpoints = (ascending + ascending.lookup(Ints::lane_numbers(s) + 1)) * 0.5;
        Self { scheme, midpoints, ascending_codes: codes, levels: s.load(&scheme.levels()) }
    }

    /// The level of the code that each value gets.
    #[inline(always)]
    pub fn nearest_level(self, scaled: Floats<S>) -> Floats<S> {
        if self.scheme.code().bits() == 4 {
            self.levels.lookup(self.codes(scaled))
        } else {
            self.codes(scaled).to_floats()
        }
    }

    /// The codes for values already divided by their scale. Only a code's own bits are meaningful.
    #[inline(always)]
    pub fn codes(self, scaled: Floats<S>) -> Ints<S> {
        let (low, high) = self.scheme.level_range();
        match (self.scheme.code(), self.scheme.symmetry()) {
            (Code::Nf4, _) => self.midpoints.count_below(scaled),
            (Code::Fp4, _) => self.ascending_codes.as_floats().lookup(self.midpoints.count_below(scaled)).bits(),
            (Code::Int4, Symmetry::Symmetric) => scaled.clamp(low, high).round() + INT4_BIAS as u32,
            _ => scaled.clamp(low, high).round(),
        }
    }
}

/// Encodes at most a chunk of `values`, from even position `start` of a tensor whose scales are already set.
/// They are divided by their scales in place.
#[inline(always)]
pub(super) fn encode_codes<S: Simd>(
    s: S,
    tensor: &PackedTensor<'_>,
    scheme: Scheme,
    start: usize,
    values: &mut [f32],
    out: &mut [u8],
) {
    debug_assert!(values.len() <= CHUNK && start.is_multiple_of(2));
    let group_len = tensor.layout.group_len;
    let (mut index, mut done) = (start / group_len, 0);
    while done < values.len() {
        let end = values.len().min((index + 1) * group_len - start);
        let group = tensor.group(scheme, index);
        let reciprocal = 1.0 / group.scale;
        // bitsandbytes multiplies by the reciprocal, except in a short last block. A tiny scale has none.
        let divides = (index + 1) * group_len > tensor.len() || !reciprocal.is_normal();
        for line in values[done..end].chunks_mut(LANES) {
            let centred = s.read(line) - group.offset;
            (if divides { centred / group.divisor() } else { centred * reciprocal } + group.zero).write(line);
        }
        (index, done) = (index + 1, end);
    }

    // An odd count is padded with zero's code, which is what the lanes past the end get.
    let rounder = Rounder::new(s, scheme);
    let line_bytes = LANES * scheme.code().bits() / 8;
    for (line, out) in values.chunks(LANES).zip(out.chunks_mut(line_bytes)) {
        let codes = rounder.codes(s.read(line));
        if scheme.code().bits() == 8 { put(codes.to_bytes(), out) } else { put(codes.to_nibbles(), out) }
    }
}
