//! Blocks of the second moment that one grid cannot serve.
//!
//! Beside a huge gradient, a single grid would raise the other second moments to its lowest level, and their weights
//! would stall. It would do the same to a zero. Such a block gets two grids, one over its small values and one over its
//! large ones, and no level is spent on the gap between them. Their ends fit in the bytes of the block's two scales, so
//! a split costs no memory.

use tightfit_quant_core::dispatch;
use tightfit_quant_core::simd::{Ints, LANES, Line, Simd};

use super::grid::{Geometric, Grid, is_too_wide, widest_range};
use super::scales::{BlockSet, Scales};
use super::{Codec, Dither, line_of_codes};

/// Every change of grids rounds a block's values once more, so a split stays until another would leave less than this
/// share of its squared error.
const CHANGE_BELOW: f32 = 0.5;

/// The sign of a block's largest value, which is otherwise clear.
const SPLIT_FLAG: u32 = 1 << 31;
/// The largest finite float's top sixteen bits.
const HIGHEST_END: u32 = 0x7F7F;

/// Whether a block whose first scale this is has two grids.
#[inline(always)]
pub(super) fn is_split(first_scale: f32) -> bool {
    first_scale.to_bits() & SPLIT_FLAG != 0
}

/// The two grids of a block.
#[derive(Clone, Copy)]
struct Split {
    /// The bits of the lower grid's lowest and highest level, and then of the upper grid's.
    ends: [u32; 4],
    /// The lower grid's share of the levels, from 1 to 7 eighths.
    eighths: u32,
}

impl Split {
    /// From the top bit down: the flag, the share in three bits, and the top of each end without its sign in fifteen.
    ///
    /// The ends are rounded after the codes were chosen, by adding `carry` to the bits that are dropped. It is random
    /// whatever the format's rounding, since a step changes an end by less than those bits hold.
    fn to_scales(self, carry: u16) -> [f32; 2] {
        let word = self.ends.iter().fold(u64::from(0b1000 | self.eighths), |word, &end| {
            let least = u32::from(end > 0);
            word << 15 | u64::from((end.saturating_add(carry.into()) >> 16).clamp(least, HIGHEST_END))
        });
        [(word >> 32) as u32, word as u32].map(f32::from_bits)
    }

    #[inline(always)]
    fn from_scales([first, second]: [f32; 2]) -> Option<Self> {
        if !is_split(first) {
            return None;
        }
        let word = u64::from(first.to_bits()) << 32 | u64::from(second.to_bits());
        let ends = [45, 30, 15, 0].map(|shift| ((word >> shift) as u32 & 0x7FFF) << 16);
        Some(Self { ends, eighths: ((word >> 60) as u32 & 7).max(1) })
    }

    /// The lower and the upper grid, and the first code of the upper, out of `levels` in all.
    #[inline(always)]
    fn grids(self, levels: u32) -> (Geometric, Geometric, u32) {
        let [lowest, below_gap, above_gap, highest] = self.ends;
        let first_upper = levels / 8 * self.eighths;
        let lower = Geometric::spanning(lowest, below_gap, first_upper);
        let upper = Geometric::spanning(above_gap, highest, levels - first_upper);
        (lower, upper, first_upper)
    }

    /// Replaces `values` with their codes.
    #[inline(always)]
    fn encode<S: Simd>(self, s: S, codec: Codec, dither: Dither, values: &mut [Line]) {
        let (lower, upper, first_upper) = self.grids(1 << codec.format.bits());
        let below_gap = s.splat_int(self.ends[1]).as_floats();
        let mut thresholds = dither.thresholds(s, codec.format.rounding);
        for line in values {
            let value = s.load(line);
            let threshold = thresholds.next();
            let in_upper = (upper.code(value, threshold) + first_upper).as_floats();
            *line = value.if_greater(below_gap, in_upper, lower.code(value, threshold).as_floats()).to_array();
        }
    }

    #[inline(always)]
    fn decode<S: Simd>(self, s: S, codec: Codec, codes: &[u8], out: &mut [Line]) {
        let (lower, upper, first_upper) = self.grids(1 << codec.format.bits());
        let last_lower = s.splat((first_upper - 1) as f32);
        for (line, bytes) in out.iter_mut().zip(codes.chunks(line_bytes(codec))) {
            let codes = line_of_codes(s, bytes);
            let in_upper = upper.value(codes + first_upper.wrapping_neg());
            *line = codes.to_floats().if_greater(last_lower, in_upper, lower.value(codes)).to_array();
        }
    }
}

#[inline(always)]
fn line_bytes(codec: Codec) -> usize {
    LANES * codec.format.bits() / 8
}

/// The split of the values from `lowest` to `highest` with the least squared error in their logarithms, unless
/// `previous` is nearly as good. Each lane tries one place for the cut, and the last lane that of `previous`.
#[inline(always)]
fn search<S: Simd>(s: S, values: &[Line], [lowest, highest]: [u32; 2], previous: Option<Split>) -> Split {
    const LAST: usize = LANES - 1;
    let spacing = (highest - lowest) / LAST as u32;
    let mut cuts = (Ints::lane_numbers(s) * spacing + (lowest + spacing / 2)).to_array();
    cuts[LAST] = previous.map_or(cuts[0], |split| split.ends[1].midpoint(split.ends[2]));
    let cuts = s.load_ints(&cuts).as_floats();

    let [low, high] = [s.splat_int(lowest).as_floats(), s.splat_int(highest).as_floats()];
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

    let lower_width = (below_gap + lowest.wrapping_neg()).to_floats();
    let upper_width = (above_gap + highest.wrapping_neg()).to_floats();
    let upper_count = s.splat((values.len() * LANES) as f32) - lower_count;
    let lower_weight = lower_count * lower_width * lower_width;
    let upper_weight = upper_count * upper_width * upper_width;

    let mut best = (f32::INFINITY, 0, 1);
    for eighths in 1..8 {
        // As if there were sixteen levels.
        let [lower_gaps, upper_gaps] = [2 * eighths - 1, 15 - 2 * eighths].map(|gaps| gaps as f32);
        let mut errors = (lower_weight / lower_gaps.powi(2) + upper_weight / upper_gaps.powi(2)).to_array();
        if previous.is_some_and(|split| split.eighths == eighths) {
            errors[LAST] *= CHANGE_BELOW;
        }
        let least = s.load(&errors).smallest();
        if least < best.0 {
            best = (least, errors.iter().position(|&error| error == least).unwrap_or(0), eighths);
        }
    }
    let (_, lane, eighths) = best;
    Split { ends: [lowest, below_gap.to_array()[lane], above_gap.to_array()[lane], highest], eighths }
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
        let [highest, lowest] = scales.map(f32::to_bits);
        let previous = Split::from_scales(bytemuck::must_cast(*stored));
        let was_too_wide = previous.is_some_and(|split| split.ends[0] > 0);
        let split = if is_too_wide([lowest, highest], widest, was_too_wide) {
            dispatch!(search(values, [lowest, highest], previous))
        } else if with_zeros >> index & 1 == 1 {
            Split { ends: [0, 0, lowest, highest], eighths: 1 }
        } else {
            continue;
        };
        dispatch!(encode_block(split, codec, dither.at(index * codec.format.block), values));
        *scales = split.to_scales(dither.for_scales().at(index).carry());
    }
}

#[inline(always)]
fn encode_block<S: Simd>(s: S, split: Split, codec: Codec, dither: Dither, values: &mut [Line]) {
    split.encode(s, codec, dither, values);
}

/// Decodes the split blocks of a span, and leaves the others in `out` as they are.
#[inline(always)]
pub(super) fn decode<S: Simd>(s: S, codec: Codec, scales: &Scales, codes: &[u8], out: &mut [Line]) {
    let lines = codec.format.block / LANES;
    for (index, (out, &scales)) in out.chunks_mut(lines).zip(scales.as_chunks::<2>().0).enumerate() {
        if let Some(split) = Split::from_scales(scales) {
            split.decode(s, codec, &codes[index * lines * line_bytes(codec)..], out);
        }
    }
}
