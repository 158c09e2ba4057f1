//! The scale and offset of each group: chosen from its range, stored, and read back.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use half::bf16;

use super::{PackedTensor, TASK, position};
use crate::convert::first_not_finite;
use crate::format::NESTED_BLOCK;
use crate::levels::DYNAMIC_MAP;
use crate::pages::zero_vec;
use crate::simd::LANES;
use crate::{Code, Error, Format, Part, Scheme, Symmetry};

/// A group's values are `(level − zero) · scale + offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Group {
    pub scale: f32,
    pub zero: f32,
    pub offset: f32,
}

/// A tensor's scales. Floats are bytes, as they need not be aligned.
#[derive(Clone, Copy)]
pub(super) enum Scales<'a> {
    Plain(&'a [[u8; 4]]),
    Nested { codes: &'a [u8], levels: &'a [[u8; 4]; 256], scales: &'a [[u8; 4]], offset: f32 },
}

impl Scales<'_> {
    #[inline(always)]
    pub fn address_of(self, index: usize) -> usize {
        match self {
            Scales::Plain(scales) => scales.as_ptr().addr() + 4 * index,
            Scales::Nested { codes, .. } => codes.as_ptr().addr() + index,
        }
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self {
            Scales::Plain(scales) => f32::from_le_bytes(scales[index]),
            Scales::Nested { codes, levels, scales, offset } => {
                let level = f32::from_le_bytes(levels[usize::from(codes[index])]);
                level * f32::from_le_bytes(scales[index / NESTED_BLOCK]) + offset
            }
        }
    }
}

#[inline(always)]
fn f32_at(bytes: &[u8], index: usize) -> f32 {
    pod_read_unaligned(&bytes[4 * index..][..4])
}

#[inline(always)]
fn bf16_at(bytes: &[u8], index: usize) -> f32 {
    f32::from_bits(u32::from(pod_read_unaligned::<u16>(&bytes[2 * index..][..2])) << 16)
}

/// The nearest bf16 at or above `value`, short of infinity.
fn bf16_at_least(value: f32) -> f32 {
    let carry = if value > 0.0 { 0xFFFF } else { 0 };
    f32::from_bits((value.to_bits() + carry) & 0xFFFF_0000).min(bf16::MAX.to_f32())
}

/// The nearest bf16 at or below a positive `value`.
fn bf16_at_most(value: f32) -> f32 {
    f32::from_bits(value.to_bits() & 0xFFFF_0000)
}

/// The most that the top of an integer grid may reach. What is left to the largest float absorbs rounding errors.
const LARGEST_LEVEL: f32 = f32::MAX * (1.0 - 8.0 * f32::EPSILON);

impl Scheme {
    /// The levels of double-quantized scales, unless a tensor brings its own.
    #[doc(hidden)]
    pub fn nested_levels() -> &'static [f32; 256] {
        &DYNAMIC_MAP
    }

    /// The lowest and highest level that a code is given.
    #[inline(always)]
    pub(crate) fn level_range(self) -> (f32, f32) {
        let codes = (1 << self.code().bits()) as f32;
        match (self.code(), self.symmetry()) {
            (Code::Nf4 | Code::Fp4, _) => (-1.0, 1.0),
            (_, Symmetry::Symmetric) => (1.0 - codes / 2.0, codes / 2.0 - 1.0),
            _ => (0.0, codes - 1.0),
        }
    }

    /// The group whose levels cover `low..=high`, as far as a scale within `limits` can with every level finite.
    #[inline(always)]
    pub(super) fn fit(self, low: f32, high: f32, limits: (f32, f32)) -> Group {
        let top = self.level_range().1;
        // A step that underflows would zero the group.
        let step = |span: f64| {
            let scale = ((span / f64::from(top)) as f32).max(if span > 0.0 { f32::from_bits(1) } else { 0.0 });
            scale.clamp(limits.0, limits.1)
        };
        match self.symmetry() {
            Symmetry::Symmetric => {
                let most = if self.code().is_integer() { LARGEST_LEVEL / top } else { f32::MAX };
                Group { scale: step(low.abs().max(high.abs()).into()).min(most), zero: 0.0, offset: 0.0 }
            }
            Symmetry::ZeroPoint => {
                let (low, high) = (f64::from(low.min(0.0)), f64::from(high.max(0.0)));
                // A share of the levels, not low / scale, so that a clamped scale clips both ends alike.
                let zero = if low < 0.0 { (f64::from(top) * low / (low - high)).round_ties_even() } else { 0.0 };
                let zero = zero as f32;
                let most = LARGEST_LEVEL / zero.max(top - zero);
                Group { scale: step(high - low).min(most), zero, offset: 0.0 }
            }
            Symmetry::Affine => {
                let offset = 0.0 - bf16_at_least(-low);
                let scale = bf16_at_least(step(f64::from(high) - f64::from(offset)));
                let most = bf16_at_most(LARGEST_LEVEL / top - offset / top);
                Group { scale: scale.min(most), zero: 0.0, offset }
            }
        }
    }
}

impl Group {
    /// What to divide by in place of the scale: under a scale of zero, every value is at level zero.
    #[inline(always)]
    pub fn divisor(self) -> f32 {
        if self.scale == 0.0 { f32::INFINITY } else { self.scale }
    }

    #[inline(always)]
    pub fn value(self, level: f32) -> f32 {
        (level - self.zero) * self.scale + self.offset
    }
}

/// The scales and offsets of some groups, to be filled in.
pub(super) struct ScaleTask<'a> {
    pub scheme: Scheme,
    pub groups: Range<usize>,
    scales: &'a mut [u8],
    offsets: &'a mut [u8],
}

impl ScaleTask<'_> {
    #[inline(always)]
    pub fn store(&mut self, index: usize, group: Group) {
        let index = index - self.groups.start;
        if self.scheme.symmetry() == Symmetry::Affine {
            self.scales[2 * index..][..2].copy_from_slice(&bf16::from_f32(group.scale).to_le_bytes());
            self.offsets[2 * index..][..2].copy_from_slice(&bf16::from_f32(group.offset).to_le_bytes());
            return;
        }
        self.scales[4 * index..][..4].copy_from_slice(&group.scale.to_le_bytes());
        if self.scheme.symmetry() == Symmetry::ZeroPoint {
            self.offsets[index] = group.zero as u8;
        }
    }
}

impl PackedTensor<'_> {
    /// Allocates the scales and offsets, which are not yet double-quantized, and divides them into tasks.
    pub(super) fn blank_scales(&mut self, scheme: Scheme) -> Result<impl Iterator<Item = ScaleTask<'_>> + Send, Error> {
        let (layout, [_, scales, offsets, ..]) = (self.layout, &mut self.parts);
        *scales = zero_vec(layout.bytes(Part::Scales))?.into();
        *offsets = zero_vec(layout.bytes(Part::Offsets))?.into();
        let (mut scales, mut offsets) = (scales.to_mut().as_mut_slice(), offsets.to_mut().as_mut_slice());
        let per_task = (TASK / layout.group_len).max(1);
        Ok((0..layout.groups).step_by(per_task).map(move |first| {
            let groups = first..layout.groups.min(first + per_task);
            let bytes = |part| ..layout.bytes(part) / layout.groups * groups.len();
            let scales = scales.split_off_mut(bytes(Part::Scales)).expect("sized by the layout");
            let offsets = offsets.split_off_mut(bytes(Part::Offsets)).expect("sized by the layout");
            ScaleTask { scheme, groups, scales, offsets }
        }))
    }

    #[inline(always)]
    pub(crate) fn group(&self, scheme: Scheme, index: usize) -> Group {
        let (scales, offsets) = (self.part(Part::Scales), self.part(Part::Offsets));
        let zero = match scheme.symmetry() {
            Symmetry::Affine => {
                let scale = bf16_at(scales, index);
                let offset = bf16_at(offsets, index);
                // Levels from a huge negative offset up can span more than a float holds. From their zero they do not.
                let spans_too_much = offset < 0.0 && scale.abs() > f32::MAX / scheme.level_range().1 / 2.0;
                if spans_too_much {
                    return Group { scale, zero: -offset / scale, offset: 0.0 };
                }
                return Group { scale, zero: 0.0, offset };
            }
            Symmetry::ZeroPoint => offsets[index].into(),
            Symmetry::Symmetric => 0.0,
        };
        Group { scale: self.scales(scheme).get(index), zero, offset: 0.0 }
    }

    /// The scales of a scheme that is not affine.
    #[inline(always)]
    pub(super) fn scales(&self, scheme: Scheme) -> Scales<'_> {
        let scales = self.part(Part::Scales);
        if !scheme.double_quant() {
            return Scales::Plain(scales.as_chunks().0);
        }
        let own_levels = self.part(Part::NestedMap).as_chunks().0.first_chunk();
        Scales::Nested {
            codes: scales,
            levels: own_levels.unwrap_or_else(|| bytemuck::must_cast_ref(&*DYNAMIC_MAP)),
            scales: self.part(Part::NestedScales).as_chunks().0,
            offset: f32_at(self.part(Part::NestedOffset), 0),
        }
    }

    /// Checks that every value decodes to something finite.
    pub(super) fn validate(&self) -> Result<(), Error> {
        let Some(scheme) = self.format().scheme() else {
            let Some((index, value)) = first_not_finite(self.format(), self.part(Part::Codes)) else { return Ok(()) };
            return Err(Error::NotFinite { position: position(self.shape(), index), value });
        };
        for part in [Part::NestedScales, Part::NestedOffset, Part::NestedMap] {
            if let Some((index, _)) = first_not_finite(Format::F32, self.part(part)) {
                return Err(Error::PartValue { part, index });
            }
        }
        // A signed code can hold one level less than is ever packed.
        let highest = scheme.level_range().1;
        let lowest = if scheme.symmetry() == Symmetry::Symmetric { -highest - 1.0 } else { 0.0 };
        for index in 0..self.layout.groups {
            let group = self.group(scheme, index);
            if !group.scale.is_finite() {
                return Err(Error::PartValue { part: Part::Scales, index });
            }
            let is_beyond_levels = scheme.symmetry() == Symmetry::ZeroPoint && group.zero > highest;
            if !group.offset.is_finite() || !group.zero.is_finite() || is_beyond_levels {
                return Err(Error::PartValue { part: Part::Offsets, index });
            }
            if ![lowest, highest].iter().all(|&level| group.value(level).is_finite()) {
                self.check_values(scheme, index)?;
            }
        }
        Ok(())
    }

    /// Checks the values of a group in which some code would overflow. It need not have such a code.
    #[cold]
    fn check_values(&self, scheme: Scheme, group: usize) -> Result<(), Error> {
        let start = group * self.layout.group_len;
        let end = self.len().min(start + self.layout.group_len);
        for at in (start..end).step_by(LANES) {
            if !self.decode_straddling(scheme, at, end.min(at + LANES)).iter().all(|value| value.is_finite()) {
                return Err(Error::PartValue { part: Part::Scales, index: group });
            }
        }
        Ok(())
    }
}
