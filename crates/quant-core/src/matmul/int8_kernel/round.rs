//! Rounding the operands to bytes.

use super::{ColumnGroup, GROUP, MOST_GROUPS, PanelGroup, RowGroup};
use crate::matmul::kernel::TILE_ROWS;
use crate::matmul::staging::Decoded;
use crate::simd::{ByteDot, Floats, Ints, LANES, Line, Simd, padded};

/// What one operand's bytes stay within.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The largest magnitude of a byte.
    pub byte: f32,
    /// The greatest length of half a group, before it is rounded.
    pub length: f32,
}

pub(super) const ROW_LIMITS: Limits = Limits { byte: 127.0, length: 200.0 };
pub(super) const COLUMN_LIMITS: Limits = Limits { byte: 64.0, length: 158.0 };

/// The length of half a group of ones, which is √32.
const LENGTH_OF_ONES: f32 = 4.0 * std::f32::consts::SQRT_2;
/// Rounding moves each value by up to a half, and so adds at most this to a length.
const ROUNDING_SLACK: f32 = LENGTH_OF_ONES / 2.0;
const _: () = assert!((ROW_LIMITS.length + ROUNDING_SLACK) * (COLUMN_LIMITS.length + ROUNDING_SLACK) < 32_700.0);

/// The squares of values below this may underflow.
const TOO_SMALL_TO_SQUARE: f32 = 1e-17;

impl Limits {
    /// The least scale at which a group keeps within the limits, in each lane. `largest` is the group's largest
    /// magnitude, and `squares` are the sums of the squares of its halves. A group with NaN gets NaN.
    #[inline(always)]
    fn scale<S: Simd>(self, s: S, largest: Floats<S>, squares: [Floats<S>; 2]) -> Floats<S> {
        // Where the squares have overflowed or underflowed, the worst case stands in for the length.
        let worst_case = largest * (LENGTH_OF_ONES / self.length);
        let measured = squares[0].max(squares[1]).sqrt() * (1.0 / self.length);
        let for_length = largest.if_greater(s.splat(TOO_SMALL_TO_SQUARE), measured.min(worst_case), worst_case);
        let scale = for_length.max(largest * (1.0 / self.byte)).max(s.splat(f32::MIN_POSITIVE));
        // The maxima above may have passed over a NaN, but a sum does not.
        (squares[0] + squares[1]).if_greater(s.splat(-1.0), scale, s.splat(f32::NAN))
    }
}

/// Rounds the first `vectors` of a panel.
#[inline(always)]
pub(super) fn round_columns<D: ByteDot>(dot: D, decoded: Decoded<'_>, vectors: usize, groups: &mut [PanelGroup]) {
    let s = dot.simd();
    for (first, across) in (0..decoded.depth).step_by(GROUP).zip(groups) {
        for (vector, group) in across[..vectors].iter_mut().enumerate() {
            // Only the last group can be short, and the others are spared the check.
            if first + GROUP <= decoded.depth {
                round_column_group(dot, group, decoded.steps(s, first, GROUP, vector));
            } else {
                round_column_group(
                    dot,
                    group,
                    #[inline(always)]
                    |step| decoded.at_or_zero(s, first + step, vector),
                );
            }
        }
    }
}

/// `at` gives the sixteen columns' values at each step of the group.
#[inline(always)]
fn round_column_group<D: ByteDot>(dot: D, group: &mut ColumnGroup, at: impl Fn(usize) -> Floats<D::Simd>) {
    let s = dot.simd();
    let mut largest = s.splat(0.0);
    let mut squares = [s.splat(0.0); 4];
    for word in 0..LANES {
        let [a, b, c, d] = [at(word), at(word + LANES), at(word + 2 * LANES), at(word + 3 * LANES)];
        largest = largest.max(a.abs().max(b.abs()).max(c.abs().max(d.abs())));
        for (sum, value) in squares.iter_mut().zip([a, b, c, d]) {
            *sum = value.mul_add(value, *sum);
        }
    }
    let scales = COLUMN_LIMITS.scale(s, largest, [squares[0] + squares[1], squares[2] + squares[3]]);
    let factors = s.splat(1.0) / scales;

    let mut of_offsets = s.splat_int(0);
    for (word, out) in group.words.iter_mut().enumerate() {
        let values = [at(word), at(word + LANES), at(word + 2 * LANES), at(word + 3 * LANES)];
        let signed = Ints::round_to_bytes(values, factors);
        of_offsets = dot.add_products(of_offsets, dot.offsets(), signed);
        *out = signed.to_array();
    }
    dot.arrange(&mut group.words);
    group.correction = dot.correction(of_offsets).to_array();
    group.scales = scales.to_array();
}

/// Room for the groups of one row, without their outliers.
pub(super) type Rest = [[Line; 4]; MOST_GROUPS];

/// Rounds `values` into one `row` of a tile's `groups`.
///
/// Each stage goes over all the groups before the next begins. One group's stages wait for each other, and the CPU
/// would not look far enough ahead to start on the next group meanwhile.
#[inline(always)]
pub(super) fn round_row<D: ByteDot>(dot: D, values: &[f32], row: usize, groups: &mut [RowGroup], rest: &mut Rest) {
    let s = dot.simd();
    let count = values.len().div_ceil(GROUP);
    for (index, values) in values.chunks(GROUP).enumerate() {
        let step = match values.first_chunk() {
            Some(whole) => take_outlier(s, whole, &mut rest[index]),
            None => take_outlier(s, &padded(values, 0.0), &mut rest[index]),
        };
        groups[index].outliers[row] = values.get(step).copied().unwrap_or(0.0);
        groups[index].outlier_steps[row] = (index * GROUP + step.min(values.len() - 1)) as u32;
    }

    // A lane of these is one group.
    let mut largest = [0.0; LANES];
    let mut squares = [[0.0; LANES]; 2];
    for (index, lines) in rest[..count].iter().enumerate() {
        let [a, b, c, d] = load_group(s, lines);
        largest[index] = a.abs().max(b.abs()).max(c.abs().max(d.abs())).largest();
        squares[0][index] = a.mul_add(a, b * b).sum();
        squares[1][index] = c.mul_add(c, d * d).sum();
    }
    let scales = ROW_LIMITS.scale(s, s.load(&largest), [s.load(&squares[0]), s.load(&squares[1])]);
    let factors = (s.splat(1.0) / scales).to_array();
    let scales = scales.to_array();

    for (index, lines) in rest[..count].iter().enumerate() {
        let signed = Ints::round_to_bytes(load_group(s, lines), s.splat(factors[index]));
        groups[index].words[row] = (signed ^ dot.offsets()).to_array();
        groups[index].scales[row] = scales[index];
    }
}

#[inline(always)]
fn load_group<S: Simd>(s: S, lines: &[Line; 4]) -> [Floats<S>; 4] {
    [s.load(&lines[0]), s.load(&lines[1]), s.load(&lines[2]), s.load(&lines[3])]
}

/// Copies a group to `rest` with its largest value set to zero, and returns that value's step.
#[inline(always)]
fn take_outlier<S: Simd>(s: S, group: &[f32; GROUP], rest: &mut [Line; 4]) -> usize {
    // A key is a magnitude whose lowest bits count down with the step, so the greatest key tells where it lies.
    const STEP_BITS: u32 = GROUP as u32 - 1;
    let values = load_group(s, bytemuck::must_cast_ref(group));
    let mut keys = values;
    for (line, key) in (0..).zip(&mut keys) {
        let steps = Ints::lane_numbers(s) + line * LANES as u32;
        *key = ((key.bits() & (0x7FFF_FFFF - STEP_BITS)) ^ (steps ^ STEP_BITS)).as_floats();
    }
    let greatest = keys[0].max(keys[1]).max(keys[2].max(keys[3])).largest().to_bits();
    // A NaN fails this comparison, so it stays among the rest and reaches the result through their scale.
    let just_below = s.splat(f32::from_bits(greatest.wrapping_sub(1)));
    for line in 0..4 {
        rest[line] = keys[line].if_greater(just_below, s.splat(0.0), values[line]).to_array();
    }
    (!greatest & STEP_BITS) as usize
}

/// A short last tile is multiplied whole. Zeros in its missing rows keep stale bytes from being read as subnormal
/// floats, which are slow.
pub(super) fn clear_missing_rows((rows, depth): (usize, usize), groups: &mut [RowGroup]) {
    let groups_per_tile = depth.div_ceil(GROUP);
    let first_missing = (rows - 1) % TILE_ROWS + 1;
    for group in &mut groups[(rows - 1) / TILE_ROWS * groups_per_tile..][..groups_per_tile] {
        group.scales[first_missing..].fill(0.0);
        group.outliers[first_missing..].fill(0.0);
        group.outlier_steps[first_missing..].fill(0);
    }
}
