//! Vectors of floats and of integers, with the usual operators.

use std::ops::{Add, BitAnd, BitXor, Div, Mul, Shl, Shr, Sub};

use super::{LANES, Levels, Line, Simd, put};

/// Sixteen `f32` lanes.
#[derive(Clone, Copy)]
pub struct Floats<S: Simd> {
    pub(super) s: S,
    pub(super) raw: S::Raw,
}

/// Sixteen 32-bit integer lanes. Arithmetic wraps, and right shifts are logical.
#[derive(Clone, Copy)]
pub struct Ints<S: Simd> {
    s: S,
    pub(super) raw: S::Raw,
}

/// Implements each operator for two vectors, and for a vector and a scalar.
macro_rules! operators {
    ($vector:ident, $scalar:ty, $splat:ident: $($operator:ident $method:ident $raw:ident),*) => {$(
        impl<S: Simd> $operator for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self::new(self.s, self.s.$raw(self.raw, other.raw))
            }
        }

        impl<S: Simd> $operator<$scalar> for $vector<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: $scalar) -> Self {
                $operator::$method(self, self.s.$splat(other))
            }
        }
    )*};
}

operators!(Floats, f32, splat: Add add add, Sub sub sub, Mul mul mul, Div div div);
operators!(Ints, u32, splat_int: Add add int_add, Mul mul int_mul, BitAnd bitand and, BitXor bitxor xor);

impl<S: Simd> Shl<u32> for Ints<S> {
    type Output = Self;
    #[inline(always)]
    fn shl(self, bits: u32) -> Self {
        Self::new(self.s, self.s.shift_left(self.raw, bits))
    }
}

impl<S: Simd> Shr<u32> for Ints<S> {
    type Output = Self;
    #[inline(always)]
    fn shr(self, bits: u32) -> Self {
        Self::new(self.s, self.s.shift_right(self.raw, bits))
    }
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub(super) fn new(s: S, raw: S::Raw) -> Self {
        Self { s, raw }
    }

    /// Loads sixteen f32 values from their bytes.
    #[inline(always)]
    pub fn from_f32(s: S, bytes: &[u8; 64]) -> Self {
        Self::new(s, s.raw_load(bytes))
    }

    /// Puts each of four values in a quarter of the lanes.
    #[inline(always)]
    pub fn spread(s: S, values: &[f32; 4]) -> Self {
        Self::new(s, s.raw_spread(values))
    }

    /// Loads sixteen f16 values from their bytes.
    #[inline(always)]
    pub fn from_f16(s: S, bytes: &[u8; 32]) -> Self {
        Self::new(s, s.raw_from_f16(bytes))
    }

    /// Loads sixteen bf16 values from their bytes.
    #[inline(always)]
    pub fn from_bf16(s: S, bytes: &[u8; 32]) -> Self {
        (Ints::new(s, s.raw_from_u16(bytes)) << 16).as_floats()
    }

    /// Looks up the levels of thirty-two 4-bit codes, each byte's high nibble first.
    #[inline(always)]
    pub fn decode_nibbles(s: S, levels: &Levels, bytes: &[u8; 16]) -> [Self; 2] {
        let [low, high] = s.raw_decode_nibbles(levels, bytes);
        [Self::new(s, low), Self::new(s, high)]
    }

    /// Looks up the levels of sixty-four 4-bit codes, in the order of [`Simd::shuffled_from`].
    #[inline(always)]
    pub fn decode_shuffled(s: S, levels: &Levels, bytes: &[u8; 32]) -> [Self; 4] {
        let [[a, b], [c, d]] = s.raw_decode_shuffled(levels, bytes);
        [Self::new(s, a), Self::new(s, b), Self::new(s, c), Self::new(s, d)]
    }

    /// Reads each lane's bits as eight 4-bit codes. Vector `k` of the result has the level of each lane's code `k`.
    #[inline(always)]
    pub fn decode_lanes(self, levels: &Levels) -> [Self; 8] {
        let raw = self.s.raw_decode_lanes(levels, self.raw);
        let mut vectors = [self; 8];
        for k in 0..8 {
            vectors[k].raw = raw[k];
        }
        vectors
    }

    /// The value of each lane.
    #[inline(always)]
    pub fn to_array(self) -> Line {
        bytemuck::must_cast(self.s.raw_store(self.raw))
    }

    /// Rounds each lane to the nearest f16, with ties to even.
    #[inline(always)]
    pub fn to_f16(self) -> [u8; 32] {
        self.s.raw_to_f16(self.raw)
    }

    /// Rounds each lane to the nearest bf16, with ties to even.
    #[inline(always)]
    pub fn to_bf16(self) -> [u8; 32] {
        self.to_bf16_adding(self.carry_to_nearest_bf16())
    }

    /// Like [`to_bf16`](Self::to_bf16), but the results stay f32.
    #[inline(always)]
    pub fn nearest_bf16(self) -> Self {
        (self.with_carry(self.carry_to_nearest_bf16()) & 0xFFFF_0000).as_floats()
    }

    /// Rounds to bf16 by adding `carry`, which is below 2¹⁶, to the bits and keeping their upper half. A random carry
    /// gives stochastic rounding. NaN stays NaN.
    #[inline(always)]
    pub fn to_bf16_adding(self, carry: Ints<S>) -> [u8; 32] {
        self.s.raw_to_u16((self.with_carry(carry) >> 16).raw)
    }

    #[inline(always)]
    fn carry_to_nearest_bf16(self) -> Ints<S> {
        let is_odd = self.bits() >> 16 & 1;
        is_odd + 0x7FFF
    }

    /// The bits plus `carry`, or those of a plain NaN, whose payload cannot overflow.
    #[inline(always)]
    fn with_carry(self, carry: Ints<S>) -> Ints<S> {
        let rounded = (self.bits() + carry).as_floats();
        // Only NaN fails this comparison.
        self.abs().if_greater(self.s.splat(-1.0), rounded, self.s.splat(f32::NAN)).bits()
    }

    /// Stores as many lanes as fit at the start of `out`.
    #[inline(always)]
    pub fn write(self, out: &mut [f32]) {
        put(self.to_array(), out);
    }

    /// The bits of each float, as an integer.
    #[inline(always)]
    pub fn bits(self) -> Ints<S> {
        Ints::new(self.s, self.raw)
    }

    /// Rounds each lane to the nearest integer, with ties to even.
    #[inline(always)]
    pub fn round(self) -> Ints<S> {
        Ints::new(self.s, self.s.round_to_int(self.raw))
    }

    /// Computes `self * factor + addend`, with one rounding where the CPU can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self::new(self.s, self.s.mul_add(self.raw, factor.raw, addend.raw))
    }

    /// The lesser of each two lanes, or `other` where either is NaN.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self::new(self.s, self.s.min(self.raw, other.raw))
    }

    /// The greater of each two lanes, or `other` where either is NaN.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self::new(self.s, self.s.max(self.raw, other.raw))
    }

    /// Limits each lane to `low..=high`. NaN stays NaN.
    #[inline(always)]
    pub fn clamp(self, low: f32, high: f32) -> Self {
        self.s.splat(high).min(self.s.splat(low).max(self))
    }

    /// The absolute value of each lane.
    #[inline(always)]
    pub fn abs(self) -> Self {
        (self.bits() & 0x7FFF_FFFF).as_floats()
    }

    /// The square root of each lane.
    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self::new(self.s, self.s.sqrt(self.raw))
    }

    /// Computes `if self > other { yes } else { no }` in each lane. NaN compares as false.
    #[inline(always)]
    pub fn if_greater(self, other: Self, yes: Self, no: Self) -> Self {
        Self::new(self.s, self.s.select_greater(self.raw, other.raw, yes.raw, no.raw))
    }

    /// The sum of the lanes. Its order differs among instruction sets.
    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.s.sum_lanes(self.raw)
    }

    /// The greatest of the lanes.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        self.s.max_lane(self.raw)
    }

    /// The least of the lanes.
    #[inline(always)]
    pub fn smallest(self) -> f32 {
        -(self * -1.0).largest()
    }

    /// Uses `self` as a table, and looks up `self[index & 15]` for each lane.
    #[inline(always)]
    pub fn lookup(self, index: Ints<S>) -> Self {
        Self::new(self.s, self.s.lookup(self.raw, index.raw))
    }

    /// Like [`lookup`](Self::lookup) for indices below 8, which some instruction sets do faster.
    #[inline(always)]
    pub fn lookup_low(self, index: Ints<S>) -> Self {
        Self::new(self.s, self.s.lookup_low(self.raw, index.raw))
    }

    /// Counts, by binary search, how many of the first fifteen lanes of `self` lie below each of `values`. Those lanes
    /// must ascend.
    #[inline(always)]
    pub fn count_below(self, values: Self) -> Ints<S> {
        let mut count = self.s.splat_int(0);
        for step in [8, 4, 2, 1] {
            let bound = self.lookup(count + (step - 1));
            count = values.if_greater(bound, (count + step).as_floats(), count.as_floats()).bits();
        }
        count
    }

    /// Transposes a square of 16 × 16 floats.
    #[inline(always)]
    pub fn transpose(rows: [Self; LANES]) -> [Self; LANES] {
        let s = rows[0].s;
        let mut raw = [rows[0].raw; LANES];
        for index in 0..LANES {
            raw[index] = rows[index].raw;
        }
        let raw = s.transpose(raw);
        let mut columns = rows;
        for index in 0..LANES {
            columns[index].raw = raw[index];
        }
        columns
    }
}

impl<S: Simd> Ints<S> {
    #[inline(always)]
    pub(super) fn new(s: S, raw: S::Raw) -> Self {
        Self { s, raw }
    }

    /// The numbers from 0 to 15.
    #[inline(always)]
    pub fn lane_numbers(s: S) -> Self {
        s.load_ints(&[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15])
    }

    /// Loads each quarter of the lanes from bytes of its own.
    #[inline(always)]
    pub fn from_quads(s: S, quads: [&[u8; 16]; 4]) -> Self {
        Self::new(s, s.raw_load_quads(quads))
    }

    /// Loads four words from each of sixteen places. Vector `k` of the result has word `k` of each, in its lane.
    #[inline(always)]
    pub fn from_columns(s: S, columns: [&[u8; 16]; LANES]) -> [Self; 4] {
        let mut rows = [s.raw_splat(0); 4];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = s.raw_load_quads([columns[index], columns[index + 4], columns[index + 8], columns[index + 12]]);
        }
        let [a, b, c, d] = s.transpose_quarters(rows);
        [Self::new(s, a), Self::new(s, b), Self::new(s, c), Self::new(s, d)]
    }

    /// Rounds four vectors, each times `factor`, into the four signed bytes of each lane. They must fit.
    #[inline(always)]
    pub fn round_to_bytes(values: [Floats<S>; 4], factor: Floats<S>) -> Self {
        // Floats of this size have no bits below the point, so adding it rounds a value into the lowest bits.
        const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
        const FOUR_ROUNDERS: u32 = ROUNDER.to_bits().wrapping_mul(0x0101_0101);
        let rounder = factor.s.splat(ROUNDER);
        // A negative byte borrows from the one above it. Adding 128 to each repays that, and is then undone.
        let mut word = values[0].mul_add(factor, rounder).bits() + 0x8080_8080_u32.wrapping_sub(FOUR_ROUNDERS);
        for byte in 1..4 {
            word = word + (values[byte as usize].mul_add(factor, rounder).bits() << (8 * byte));
        }
        word ^ 0x8080_8080
    }

    /// Replaces each of the sixty-four bytes, which are below 16, with its entry in `table`.
    #[inline(always)]
    pub fn lookup_bytes(self, table: &[u8; 16]) -> Self {
        Self::new(self.s, self.s.lookup_bytes(table, self.raw))
    }

    /// Widens sixteen unsigned bytes.
    #[inline(always)]
    pub fn from_u8(s: S, bytes: &[u8; 16]) -> Self {
        Self::new(s, s.raw_from_u8(bytes))
    }

    /// Widens sixteen signed bytes.
    #[inline(always)]
    pub fn from_i8(s: S, bytes: &[u8; 16]) -> Self {
        Self::new(s, s.raw_from_i8(bytes))
    }

    /// Widens sixteen nibbles, each byte's high one first. Only the low four bits of each lane are meaningful, which
    /// is enough for [`Floats::lookup`].
    #[inline(always)]
    pub fn from_nibbles(s: S, bytes: &[u8; 8]) -> Self {
        Self::new(s, s.raw_from_nibbles(bytes))
    }

    /// The value of each lane.
    #[inline(always)]
    pub fn to_array(self) -> [u32; LANES] {
        self.s.raw_store(self.raw)
    }

    /// The low byte of each lane.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; 16] {
        self.s.raw_to_u8((self & 0xFF).raw)
    }

    /// Packs the low nibble of each lane, with the first of each two in the high half of their byte.
    #[inline(always)]
    pub fn to_nibbles(self) -> [u8; 8] {
        self.s.raw_to_nibbles((self & 0xF).raw)
    }

    /// Converts each lane, as a signed integer, to a float.
    #[inline(always)]
    pub fn to_floats(self) -> Floats<S> {
        Floats::new(self.s, self.s.int_to_float(self.raw))
    }

    /// Reads the bits of each lane as a float.
    #[inline(always)]
    pub fn as_floats(self) -> Floats<S> {
        Floats::new(self.s, self.raw)
    }
}
