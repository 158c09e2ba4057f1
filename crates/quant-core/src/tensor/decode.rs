//! Decoding packed bytes into vectors of floats, in any format.

use super::{PackedTensor, blocks};
use crate::levels::{FP4, INT4, NF4, UINT4};
use crate::simd::{Floats, Ints, LANES, Levels, Line, Simd, padded};
use crate::{Code, Format, Part, Scheme, Symmetry};

/// Symmetric INT4 is stored as its level plus eight.
pub(super) const INT4_BIAS: f32 = 8.0;

impl Scheme {
    /// The level of each 4-bit code.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn levels(self) -> Line {
        self.level_table().floats
    }

    /// The same levels, in the form that vector code looks them up in.
    #[inline(always)]
    pub(super) const fn level_table(self) -> &'static Levels {
        match (self.code(), self.symmetry()) {
            (Code::Nf4, _) => const { &Levels::new(NF4) },
            (Code::Fp4, _) => const { &Levels::new(FP4) },
            (_, Symmetry::Symmetric) => const { &Levels::new(INT4) },
            _ => const { &Levels::new(UINT4) },
        }
    }
}

impl PackedTensor<'_> {
    /// Decodes the `len` values from position `start`, and calls `sink` with the index and the values of each vector.
    /// Lanes past the end are zero.
    #[inline(always)]
    pub(crate) fn decode<S: Simd>(&self, s: S, start: usize, len: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        macro_rules! decode_floats {
            ($float_bytes:literal, $load:path) => {{
                let (lines, rest) = self.part(Part::Codes)[$float_bytes * start..][..$float_bytes * len].as_chunks();
                for (line, bytes) in lines.iter().enumerate() {
                    sink(line, $load(s, bytes));
                }
                if !rest.is_empty() {
                    sink(lines.len(), $load(s, &padded(rest, 0)));
                }
            }};
        }
        match self.format() {
            Format::F32 => decode_floats!(4, Floats::from_f32),
            Format::F16 => decode_floats!(2, Floats::from_f16),
            Format::Bf16 => decode_floats!(2, Floats::from_bf16),
            Format::Quantized(scheme) => self.decode_codes(s, scheme, start, len, sink),
            Format::Blocks(format) => blocks::decode(s, format, self.part(Part::Codes), start, len, sink),
        }
    }

    #[inline(always)]
    fn decode_codes<S: Simd>(
        &self,
        s: S,
        scheme: Scheme,
        start: usize,
        len: usize,
        mut sink: impl FnMut(usize, Floats<S>),
    ) {
        let codes = self.part(Part::Codes);
        let group_len = self.layout.group_len;
        let end = start + len;
        let levels = s.load(&scheme.levels());
        let mut position = start;
        let mut line = 0;
        let mut group_index = start / group_len;
        while position < end {
            let group_end = (group_index + 1) * group_len;
            let whole_lines = (end.min(group_end) - position) / LANES;
            if whole_lines == 0 {
                sink(line, s.load(&self.decode_one_by_one(scheme, position, end.min(position + LANES))));
                position += LANES;
                line += 1;
                group_index = position / group_len;
                continue;
            }

            let group = self.group(scheme, group_index);
            if scheme.code().bits() == 8 {
                let signed = scheme.symmetry() == Symmetry::Symmetric;
                for (step, bytes) in codes[position..][..LANES * whole_lines].as_chunks().0.iter().enumerate() {
                    let codes = if signed { Ints::from_i8(s, bytes) } else { Ints::from_u8(s, bytes) };
                    sink(line + step, group.values(codes.to_floats()));
                }
            } else if position.is_multiple_of(2) {
                let table = group.values(levels);
                for (step, bytes) in codes[position / 2..][..8 * whole_lines].as_chunks().0.iter().enumerate() {
                    sink(line + step, table.lookup(Ints::from_nibbles(s, bytes)));
                }
            } else {
                // The first code is in the middle of a byte.
                let table = group.values(levels);
                for step in 0..whole_lines {
                    let bytes = shifted_by_a_nibble(&codes[position / 2 + 8 * step..][..9]);
                    sink(line + step, table.lookup(Ints::from_nibbles(s, &bytes)));
                }
            }
            position += LANES * whole_lines;
            line += whole_lines;
            if position == group_end {
                group_index += 1;
            }
        }
    }

    /// Decodes the values from `start` to `end`, at most sixteen, without vectors. This serves where they fill less
    /// than a vector or lie in several groups.
    #[inline(never)]
    pub(super) fn decode_one_by_one(&self, scheme: Scheme, start: usize, end: usize) -> Line {
        let codes = self.part(Part::Codes);
        let levels = scheme.levels();
        let mut line = [0.0; LANES];
        for (position, value) in (start..end).zip(&mut line) {
            let level = if scheme.code().bits() == 4 {
                let byte = codes[position / 2];
                let code = if position.is_multiple_of(2) { byte >> 4 } else { byte & 15 };
                levels[usize::from(code)]
            } else if scheme.symmetry() == Symmetry::Symmetric {
                f32::from(codes[position] as i8)
            } else {
                f32::from(codes[position])
            };
            *value = self.group(scheme, position / self.layout.group_len).value(level);
        }
        line
    }
}

/// The sixteen codes that begin in the middle of the first of nine bytes.
#[inline(always)]
fn shifted_by_a_nibble(bytes: &[u8]) -> [u8; 8] {
    let first_eight = u64::from_be_bytes(padded(bytes, 0));
    let last_code = u64::from(bytes[8] >> 4);
    (first_eight << 4 | last_code).to_be_bytes()
}
