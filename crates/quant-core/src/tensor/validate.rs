//! Checking a tensor's buffers, so that reading them later needs no checks.

use super::PackedTensor;
use super::blocks::first_invalid_block;
use super::dense::unravel_index;
use crate::convert::first_not_finite;
use crate::simd::LANES;
use crate::{Error, Format, Part, Scheme, Symmetry};

impl PackedTensor<'_> {
    /// Checks that each buffer is as long as the layout says.
    pub(super) fn check_lengths(&self) -> Result<(), Error> {
        let is_double_quantized = self.format().scheme().is_some_and(Scheme::double_quant);
        for part in Part::ALL {
            let actual = self.part(part).len();
            let is_own_map = part == Part::NestedMap && is_double_quantized && actual > 0;
            let expected = if is_own_map { 256 * size_of::<f32>() } else { self.layout.bytes(part) };
            if actual != expected {
                return Err(Error::PartLength { part, shape: self.shape().to_vec(), expected, actual });
            }
        }
        Ok(())
    }

    /// Checks that every value decodes to something finite.
    pub(super) fn check_values(&self) -> Result<(), Error> {
        if let Some(scheme) = self.format().scheme() {
            return self.check_groups(scheme);
        }
        if let Some(block_type) = self.format().block_type() {
            let invalid = first_invalid_block(block_type, self.part(Part::Codes));
            return invalid.map_or(Ok(()), |index| Err(Error::PartValue { part: Part::Scales, index }));
        }
        match first_not_finite(self.format(), self.part(Part::Codes)) {
            Some((index, value)) => Err(Error::NotFinite { position: unravel_index(self.shape(), index), value }),
            None => Ok(()),
        }
    }

    fn check_groups(&self, scheme: Scheme) -> Result<(), Error> {
        for part in [Part::NestedScales, Part::NestedOffset, Part::NestedMap] {
            if let Some((index, _)) = first_not_finite(Format::F32, self.part(part)) {
                return Err(Error::PartValue { part, index });
            }
        }
        // A signed code can hold one level below the lowest that packing gives.
        let (_, highest) = scheme.level_range();
        let lowest = if scheme.symmetry() == Symmetry::Symmetric { -highest - 1.0 } else { 0.0 };
        for index in 0..self.layout.groups {
            let group = self.group(scheme, index);
            if !group.scale.is_finite() {
                return Err(Error::PartValue { part: Part::Scales, index });
            }
            let zero_is_no_level = scheme.symmetry() == Symmetry::ZeroPoint && group.zero > highest;
            if !group.offset.is_finite() || !group.zero.is_finite() || zero_is_no_level {
                return Err(Error::PartValue { part: Part::Offsets, index });
            }
            let every_level_is_finite = group.value(lowest).is_finite() && group.value(highest).is_finite();
            if !every_level_is_finite {
                self.check_codes_of_group(scheme, index)?;
            }
        }
        Ok(())
    }

    /// Decodes a group in which some level would overflow, to see whether any of its codes has such a level.
    #[cold]
    fn check_codes_of_group(&self, scheme: Scheme, index: usize) -> Result<(), Error> {
        let group_start = index * self.layout.group_len;
        let group_end = self.len().min(group_start + self.layout.group_len);
        for start in (group_start..group_end).step_by(LANES) {
            let values = self.decode_one_by_one(scheme, start, group_end.min(start + LANES));
            if !values.iter().all(|value| value.is_finite()) {
                return Err(Error::PartValue { part: Part::Scales, index });
            }
        }
        Ok(())
    }
}
