//! Blocks of the second moment that one grid cannot serve.
//!
//! Beside a huge gradient, a single grid would raise the other second moments to its lowest level, and their weights
//! would stall. It would do the same to a zero. Such a block gets two grids, one over its small values and one over its
//! large ones, and no level is spent on the gap between them. Their ends fit in the bytes of the block's two scales, so
//! a split costs no memory.

use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::{Ints, LANES, Line, Simd};

use super::grid::{BitRange, Geometric, Grid, widest_range};
use super::scales::{BlockSet, Scales};
use super::{Codec, Dither, line_of_codes};

/// Every change of grids rounds a block's values once more, so a split stays until another would leave less than this
/// share of its squared error.
const CHANGE_BELOW: f32 = 0.5;

/// The bit that marks a split block. It is the sign of the block's first scale, which is otherwise clear.
const SPLIT_FLAG: u32 = 1 << 31;
/// The largest finite float's top sixteen bits.
const HIGHEST_END: u32 = 0x7F7F;

/// Whether a block whose first scale this is has two grids.
#[inline(always)]
pub(super) fn is_split(first_scale: f32) -> bool {
    first_scale.to_bits() & SPLIT_FLAG != 0
}

/// How a block's levels are divided between its small and its large values.
#[derive(Clone, Copy)]
struct Split {
    lower: BitRange,
    upper: BitRange,
    /// The lower grid's share of the levels, from 1 to 7 eighths.
    eighths: u32,
}

/// The two grids of a [`Split`].
struct SplitGrids {
    lower: Geometric,
    upper: Geometric,
    first_upper_code: u32,
}

impl Split {
    /// Packs it into the 64 bits of two scales. From the top down, they hold the flag, the share in three bits, and
    /// each of the four ends in fifteen: the top half of its float, without the sign.
    ///
    /// The ends are rounded after the codes were chosen, by adding `carry` to the bits that are dropped. It is random
    /// whatever the format's rounding, since a step changes an end by less than those bits hold.
    fn to_scales(self, carry: u16) -> [f32; 2] {
        let mut word = u64::from(0b1000 | self.eighths);
        for end in [self.lower.lowest, self.lower.highest, self.upper.lowest, self.upper.highest] {
            // A positive end must not be rounded to zero.
            let least = u32::from(end > 0);
            let rounded = (end.saturating_add(carry.into()) >> 16).clamp(least, HIGHEST_END);
            word = word << 15 | u64::from(rounded);
        }
        [f32::from_bits((word >> 32) as u32), f32::from_bits(word as u32)]
    }

    /// Unpacks what [`to_scales`](Self::to_scales) made. Returns `None` for the scales of an ordinary block.
    #[inline(always)]
    fn from_scales([first, second]: [f32; 2]) -> Option<Self> {
        if !is_split(first) {
            return None;
        }
        let word = u64::from(first.to_bits()) << 32 | u64::from(second.to_bits());
        let end_at = |shift: u32| ((word >> shift) as u32 & 0x7FFF) << 16;
        Some(Self {
            lower: BitRange { lowest: end_at(45), highest: end_at(30) },
            upper: BitRange { lowest: end_at(15), highest: end_at(0) },
            eighths: ((word >> 60) as u32 & 7).max(1),
        })
    }

    #[inline(always)]
    fn grids(self, codec: Codec) -> SplitGrids {
        let levels: u32 = 1 << codec.format.bits();
        let lower_levels = levels / 8 * self.eighths;
        SplitGrids {
            lower: Geometric::spanning(self.lower, lower_levels),
            upper: Geometric::spanning(self.upper, levels - lower_levels),
            first_upper_code: lower_levels,
        }
    }
}

/// Replaces the `values` of a split block with their codes.
#[inline(always)]
fn encode_block<S: Simd>(s: S, split: Split, codec: Codec, dither: Dither, values: &mut [Line]) {
    let SplitGrids { lower, upper, first_upper_code } = split.grids(codec);
    let below_gap = s.splat_int(split.lower.highest).as_floats();
    let mut thresholds = dither.thresholds(s, codec.format.rounding);
    for line in values {
        let value = s.load(line);
        let threshold = thresholds.next();
        let in_upper = (upper.code(value, threshold) + first_upper_code).as_floats();
        let in_lower = lower.code(value, threshold).as_floats();
        *line = value.if_greater(below_gap, in_upper, in_lower).to_array();
    }
}

#[inline(always)]
fn decode_block<S: Simd>(s: S, split: Split, codec: Codec, codes: &[u8], out: &mut [Line]) {
    let SplitGrids { lower, upper, first_upper_code } = split.grids(codec);
    let last_lower_code = s.splat((first_upper_code - 1) as f32);
    for (line, bytes) in out.iter_mut().zip(codes.chunks(line_bytes(codec))) {
        let codes = line_of_codes(s, bytes);
        let in_upper = upper.value(codes + first_upper_code.wrapping_neg());
        *line = codes.to_floats().if_greater(last_lower_code, in_upper, lower.value(codes)).to_array();
    }
}

/// The bytes that one line of codes takes.
#[inline(always)]
fn line_bytes(codec: Codec) -> usize {
    LANES * codec.format.bits() / 8
}

/// Finds the split of the values in `range` with the least squared error in their logarithms, unless
/// `previous` is nearly as good. Each lane tries one place for the cut, and the last lane that of `previous`.
#[inline(always)]
fn search<S: Simd>(s: S, values: &[Line], range: BitRange, previous: Option<Split>) -> Split {
    const LAST: usize = LANES - 1;
    let BitRange { lowest, highest } = range;
    let spacing = (highest - lowest) / LAST as u32;
    let mut cuts = (Ints::lane_numbers(s) * spacing + (lowest + spacing / 2)).to_array();
    cuts[LAST] = match previous {
        Some(split) => split.lower.highest.midpoint(split.upper.lowest),
        None => cuts[0],
    };
    let cuts = s.load_ints(&cuts).as_floats();

    // For each cut, find the nearest value on either side of it, and count the values below it.
    let low = s.splat_int(lowest).as_floats();
    let high = s.splat_int(highest).as_floats();
    let mut below_gap = low;
    let mut above_gap = high;
    let mut lower_count = s.splat(0.0);
    for &value in values.as_flattened() {
        let value = s.splat(value);
        below_gap = below_gap.max(value.if_greater(cuts, low, value));
        above_gap = above_gap.min(value.if_greater(cuts, value, high));
        lower_count = lower_count + value.if_greater(cuts, s.splat(0.0), s.splat(1.0));
    }
    // A limit on the scales may have cut into the values.
    let below_gap = below_gap.min(high).bits();
    let above_gap = above_gap.max(low).bits();

    // A grid's squared error is in proportion to its count of values times the square of its step.
    let lower_width = (below_gap + lowest.wrapping_neg()).to_floats();
    let upper_width = (above_gap + highest.wrapping_neg()).to_floats();
    let upper_count = s.splat((values.len() * LANES) as f32) - lower_count;
    let lower_weight = lower_count * lower_width * lower_width;
    let upper_weight = upper_count * upper_width * upper_width;

    let mut best_error = f32::INFINITY;
    let mut best_lane = 0;
    let mut best_eighths = 1;
    for eighths in 1..8 {
        // The steps are counted as if there were sixteen levels.
        let lower_steps = (2 * eighths - 1) as f32;
        let upper_steps = (15 - 2 * eighths) as f32;
        let mut errors = (lower_weight / lower_steps.powi(2) + upper_weight / upper_steps.powi(2)).to_array();
        if previous.is_some_and(|split| split.eighths == eighths) {
            errors[LAST] *= CHANGE_BELOW;
        }
        let least = s.load(&errors).smallest();
        if least < best_error {
            best_error = least;
            best_lane = errors.iter().position(|&error| error == least).unwrap_or(0);
            best_eighths = eighths;
        }
    }
    Split {
        lower: BitRange { lowest, highest: below_gap.to_array()[best_lane] },
        upper: BitRange { lowest: above_gap.to_array()[best_lane], highest },
        eighths: best_eighths,
    }
}

/// Splits the blocks of a span that need it: their `values` become codes, and their `scales` their grids. `stored` is
/// the scales of the step before.
pub(super) fn encode(
    codec: Codec,
    values: &mut [Line],
    scales: &mut Scales,
    with_zeros: BlockSet,
    stored: &[u8],
    dither: Dither,
) {
    let widest = widest_range(codec.format.bits());
    let blocks = values.chunks_mut(codec.format.block / LANES).zip(scales.as_chunks_mut::<2>().0);
    for (index, ((values, scales), stored)) in blocks.zip(stored.as_chunks::<8>().0).enumerate() {
        let [largest, smallest] = *scales;
        let range = BitRange { lowest: smallest.to_bits(), highest: largest.to_bits() };
        let previous = Split::from_scales(bytemuck::must_cast(*stored));
        // A split whose lower grid is all zero was made for its zeros, and not for its width.
        let was_too_wide = previous.is_some_and(|split| split.lower.lowest > 0);
        let split = if range.is_too_wide(widest, was_too_wide) {
            dispatch!(search(values, range, previous))
        } else if with_zeros >> index & 1 == 1 {
            Split { lower: BitRange { lowest: 0, highest: 0 }, upper: range, eighths: 1 }
        } else {
            continue;
        };
        dispatch!(encode_block(split, codec, dither.at(index * codec.format.block), values));
        *scales = split.to_scales(dither.for_scales().at(index).carry());
    }
}

/// Decodes the split blocks of a span, and leaves the others in `out` as they are.
#[inline(always)]
pub(super) fn decode<S: Simd>(s: S, codec: Codec, scales: &Scales, codes: &[u8], out: &mut [Line]) {
    let lines = codec.format.block / LANES;
    for (index, (out, &scales)) in out.chunks_mut(lines).zip(scales.as_chunks::<2>().0).enumerate() {
        if let Some(split) = Split::from_scales(scales) {
            decode_block(s, split, codec, &codes[index * lines * line_bytes(codec)..], out);
        }
    }
}
