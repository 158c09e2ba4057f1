//! Measuring, storing and loading a span's scales. Each is stored as an f32 or, under double quantization, as a byte
//! that places it below the largest.

use tightfit_quant_core::internal::simd::{Ints, LANES, Line, Simd, padded, put};

use super::grid::{BitRange, Geometric, Grid, widest_range};
use super::{Codec, Dither, for_blocks};
use crate::format::{Moment, SPAN};

/// The scales of a span: each block's largest absolute value and, if the format has it, its smallest positive value.
pub(super) type Scales = [f32; 2 * SPAN / LANES];

/// A set of a span's blocks, with a bit for each.
pub(super) type BlockSet = u128;
const _: () = assert!(SPAN / LANES <= BlockSet::BITS as usize);

#[inline(always)]
fn smallest_positive<S: Simd>(s: S, values: &[Line]) -> f32 {
    let mut low = s.splat(f32::MAX);
    for line in values {
        // One less in the bits turns zero into a NaN, which `min` passes over.
        low = (s.load(line).bits() + u32::MAX).as_floats().min(low);
    }
    f32::from_bits(low.smallest().to_bits() + 1)
}

/// Sets the `scales` of `values`. If the format keeps each block's smallest value, it returns the blocks that hold both
/// zeros and positive values.
#[inline(always)]
pub(super) fn measure<S: Simd>(s: S, codec: Codec, values: &mut [Line], scales: &mut Scales) -> BlockSet {
    let mut with_zeros = 0;
    let zero = s.splat(0.0);
    let per_block = codec.scales_per_block();
    if per_block == 1 {
        for_blocks(
            codec,
            values,
            #[inline(always)]
            |index, _, block| {
                let mut high = zero;
                for line in block {
                    high = high.max(s.load(line).abs());
                }
                scales[index] = high.largest();
            },
        );
    } else {
        for_blocks(
            codec,
            values,
            #[inline(always)]
            |index, _, block| {
                let mut high = zero;
                let mut low = s.splat(f32::MAX);
                for line in &*block {
                    high = high.max(s.load(line));
                    low = s.load(line).min(low);
                }
                let largest = high.largest();
                let mut smallest = low.smallest();
                if smallest == 0.0 && largest > 0.0 {
                    smallest = smallest_positive(s, block);
                    with_zeros |= 1 << index;
                }
                scales[2 * index] = largest;
                scales[2 * index + 1] = smallest;
            },
        );
    }
    let blocks = values.len().div_ceil(codec.format.block / LANES);
    apply_limits(s, codec, scales, blocks * per_block);
    with_zeros
}

/// Brings the first `count` scales within the format's limits. A block of zeros keeps scales of zero.
#[inline(always)]
fn apply_limits<S: Simd>(s: S, codec: Codec, scales: &mut Scales, count: usize) {
    let zero = s.splat(0.0);
    let (min, max) = codec.format.scale_limits;
    // For each lane, this is the lane that holds the largest value of the same block.
    let largest_lanes = Ints::lane_numbers(s) & !(codec.scales_per_block() as u32 - 1);
    for line in &mut scales.as_chunks_mut().0[..count.div_ceil(LANES)] {
        let largest = s.load(line).lookup(largest_lanes);
        let limited = largest.if_greater(zero, largest.clamp(min, max), zero);
        let is_smallest = (Ints::lane_numbers(s) ^ largest_lanes).to_floats();
        *line = is_smallest.if_greater(zero, s.load(line).min(limited), limited).to_array();
    }
}

/// The number of bytes before double-quantized scales. They hold the largest scale, or [`WIDENED`].
pub(super) const NESTED_HEADER: usize = size_of::<f32>();
/// This header says that floats follow, for the blocks of [`Codec::widened`].
const WIDENED: [u8; NESTED_HEADER] = (-1f32).to_le_bytes();

#[inline(always)]
pub(super) fn is_widened(bytes: &[u8]) -> bool {
    bytes.starts_with(&WIDENED)
}

/// Writes the header of a widened span, and returns the room after it.
pub(super) fn mark_widened(bytes: &mut [u8]) -> &mut [u8] {
    let (header, rest) = bytes.split_at_mut(NESTED_HEADER);
    header.copy_from_slice(&WIDENED);
    rest
}

/// Whether a span's values lie further apart than a 4-bit grid reaches, which byte-sized scales also cover safely.
/// `stored` is the double-quantized scales of the step before.
pub(super) fn too_wide_to_nest(scales: &Scales, stored: &[u8]) -> bool {
    let measured = &scales[..stored.len() - NESTED_HEADER];
    let mut range = BitRange { lowest: u32::MAX, highest: 0 };
    for scale in measured {
        let bits = scale.to_bits();
        if bits > 0 {
            range.lowest = range.lowest.min(bits);
            range.highest = range.highest.max(bits);
        }
    }
    range.is_too_wide(widest_range(4), is_widened(stored))
}

/// The levels of double-quantized scales. The first moment's scales are alike, so they get finer levels over fewer
/// octaves.
fn nested_grid(codec: Codec, largest: f32) -> Geometric {
    let octaves = if codec.moment == Moment::First { 16 } else { 32 };
    Geometric::descending(largest, octaves)
}

/// Writes `scales` to `bytes`. Double quantization rounds them after the codes were chosen, and stochastically, so the
/// decoded values stay right on average.
#[inline(always)]
pub(super) fn store<S: Simd>(s: S, codec: Codec, scales: &Scales, dither: Dither, bytes: &mut [u8]) {
    if !codec.format.double_quant {
        bytes.copy_from_slice(&bytemuck::cast_slice(scales)[..bytes.len()]);
        return;
    }
    let (header, codes) = bytes.split_at_mut(NESTED_HEADER);
    let zero = s.splat(0.0);
    let lines = &scales.as_chunks().0[..codes.len().div_ceil(LANES)];
    let mut largest = zero;
    for line in lines {
        largest = largest.max(s.load(line));
    }
    let largest = largest.largest();
    header.copy_from_slice(&largest.to_le_bytes());
    let grid = nested_grid(codec, largest);
    let mut thresholds = dither.for_scales().thresholds(s, codec.format.rounding);
    for (line, codes) in lines.iter().zip(codes.chunks_mut(LANES)) {
        // Code 0 stands for a scale of zero, so the levels start at code 1.
        let code = grid.code(s.load(line), thresholds.next()) + 1;
        put(s.load(line).if_greater(zero, code.as_floats(), zero).bits().to_bytes(), codes);
    }
}

/// Reads what [`store`] wrote.
#[inline(always)]
pub(super) fn load<S: Simd>(s: S, codec: Codec, bytes: &[u8], scales: &mut Scales) {
    if !codec.format.double_quant {
        bytemuck::cast_slice_mut(scales)[..bytes.len()].copy_from_slice(bytes);
        return;
    }
    let zero = s.splat(0.0);
    let largest = f32::from_le_bytes(padded(bytes, 0));
    let grid = nested_grid(codec, largest);
    for (codes, scales) in bytes[NESTED_HEADER..].chunks(LANES).zip(scales.chunks_mut(LANES)) {
        let codes = Ints::from_u8(s, &padded(codes, 0));
        let levels = codes + u32::MAX; // This wraps around, and so subtracts 1.
        codes.to_floats().if_greater(zero, grid.value(levels), zero).write(scales);
    }
}
