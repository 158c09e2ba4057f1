//! From packed bytes to vectors of floats.

use super::PackedTensor;
use super::scales::Group;
use crate::levels::{CENTRED, COUNTING, FP4, NF4};
use crate::simd::{Floats, Ints, LANES, Levels, Line, Simd, padded};
use crate::{Code, Format, Part, Scheme, Symmetry};

/// Symmetric INT4 is stored as its level plus eight.
pub(super) const INT4_BIAS: f32 = 8.0;

impl Scheme {
    /// The level of each 4-bit code.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn levels(self) -> Line {
        self.table().floats
    }

    #[inline(always)]
    pub(super) const fn table(self) -> &'static Levels {
        match (self.code(), self.symmetry()) {
            (Code::Nf4, _) => const { &Levels::new(NF4) },
            (Code::Fp4, _) => const { &Levels::new(FP4) },
            (_, Symmetry::Symmetric) => const { &Levels::new(CENTRED) },
            _ => const { &Levels::new(COUNTING) },
        }
    }
}

impl Group {
    /// Unfused, so that every instruction set decodes the same bits.
    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, levels: Floats<S>) -> Floats<S> {
        (levels - self.zero) * self.scale + self.offset
    }
}

impl PackedTensor<'_> {
    /// Hands `sink` each vector of the `len` values from `start`, with its number. Lanes past the end are zero.
    #[inline(always)]
    pub(crate) fn decode<S: Simd>(&self, s: S, start: usize, len: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        macro_rules! floats {
            ($width:literal, $load:path) => {{
                let (lines, rest) = self.part(Part::Codes)[$width * start..][..$width * len].as_chunks();
                for (line, bytes) in lines.iter().enumerate() {
                    sink(line, $load(s, bytes));
                }
                if !rest.is_empty() {
                    sink(lines.len(), $load(s, &padded(rest, 0)));
                }
            }};
        }
        match self.format() {
            Format::F32 => floats!(4, Floats::from_f32),
            Format::F16 => floats!(2, Floats::from_f16),
            Format::Bf16 => floats!(2, Floats::from_bf16),
            Format::Quantized(scheme) => self.decode_codes(s, scheme, start, len, sink),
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
        let (codes, group_len, end) = (self.part(Part::Codes), self.layout.group_len, start + len);
        let levels = s.load(&scheme.levels());
        let (mut at, mut line) = (start, 0);
        let mut index = start / group_len;
        while at < end {
            let whole_lines = (end.min((index + 1) * group_len) - at) / LANES;
            if whole_lines == 0 {
                sink(line, s.load(&self.decode_straddling(scheme, at, end.min(at + LANES))));
                (at, line) = (at + LANES, line + 1);
                index = at / group_len;
                continue;
            }
            let group = self.group(scheme, index);
            if scheme.code().bits() == 8 {
                let signed = scheme.symmetry() == Symmetry::Symmetric;
                for (step, bytes) in codes[at..][..LANES * whole_lines].as_chunks().0.iter().enumerate() {
                    let codes = if signed { Ints::from_i8(s, bytes) } else { Ints::from_u8(s, bytes) };
                    sink(line + step, group.apply(codes.to_floats()));
                }
            } else if at % 2 == 0 {
                let values = group.apply(levels);
                for (step, bytes) in codes[at / 2..][..8 * whole_lines].as_chunks().0.iter().enumerate() {
                    sink(line + step, values.lookup(Ints::from_nibbles(s, bytes)));
                }
            } else {
                let values = group.apply(levels);
                for step in 0..whole_lines {
                    let bytes = shifted_by_a_nibble(&codes[at / 2 + 8 * step..][..9]);
                    sink(line + step, values.lookup(Ints::from_nibbles(s, &bytes)));
                }
            }
            (at, line) = (at + LANES * whole_lines, line + whole_lines);
            index += usize::from(at == (index + 1) * group_len);
        }
    }

    /// The values from `start` to `end`, which fill less than a vector or lie in several groups.
    #[inline(never)]
    pub(super) fn decode_straddling(&self, scheme: Scheme, start: usize, end: usize) -> Line {
        let (codes, levels) = (self.part(Part::Codes), scheme.levels());
        let mut line = [0.0; LANES];
        for (at, value) in (start..end).zip(&mut line) {
            let level = match (scheme.code().bits(), scheme.symmetry()) {
                (4, _) => levels[usize::from(codes[at / 2] >> (4 - at % 2 * 4) & 15)],
                (_, Symmetry::Symmetric) => (codes[at] as i8).into(),
                _ => codes[at].into(),
            };
            *value = self.group(scheme, at / self.layout.group_len).value(level);
        }
        line
    }
}

/// The sixteen codes that begin in the middle of the first of nine bytes.
#[inline(always)]
fn shifted_by_a_nibble(bytes: &[u8]) -> [u8; 8] {
    (u64::from_be_bytes(padded(bytes, 0)) << 4 | u64::from(bytes[8] >> 4)).to_be_bytes()
}
