//! How many bytes each buffer of a packed tensor has. Footprints and allocations both come from here.

use crate::{Error, Format, Grouping, Part, Symmetry};

/// The number of scales that share one second-level scale under double quantization.
pub(crate) const NESTED_BLOCK: usize = 256;

/// A format applied to a shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Layout {
    pub format: Format,
    /// The number of values.
    pub len: usize,
    /// The number of values that share a scale. It is at least 1, and the last group may be shorter.
    pub group_len: usize,
    /// The number of groups, which is 0 in a format without a scheme.
    pub groups: usize,
}

impl Layout {
    pub fn new(format: Format, shape: &[usize]) -> Result<Self, Error> {
        // If there is room for 64 bits a value, no later sum or product needs a check.
        let most_bits = shape.iter().try_fold(64usize, |product, &side| product.checked_mul(side.max(1)));
        if most_bits.is_none() {
            return Err(Error::ShapeOverflow { shape: shape.to_vec() });
        }
        let len: usize = shape.iter().product();
        if let Format::Blocks(blocks) = format
            && !blocks.holds(shape.last().copied().unwrap_or(1))
        {
            return Err(Error::Unsupported {
                reason: "the rows of a tensor in llama.cpp's formats must be whole blocks",
            });
        }
        let Some(scheme) = format.scheme() else {
            return Ok(Self { format, len, group_len: len.max(1), groups: 0 });
        };
        scheme.validate()?;
        let group_len = match scheme.grouping() {
            Grouping::Tensor => len,
            Grouping::Channel => shape.iter().skip(1).product(),
            Grouping::Block(size) => size,
        };
        let group_len = group_len.max(1);
        Ok(Self { format, len, group_len, groups: len.div_ceil(group_len) })
    }

    /// The bytes of one part. The map of double quantization counts as empty, since it is optional.
    pub fn bytes(&self, part: Part) -> usize {
        if part == Part::Codes {
            return self.format.code_bytes(self.len);
        }
        let Some(scheme) = self.format.scheme() else { return 0 };
        match part {
            Part::Scales | Part::Offsets if scheme.symmetry() == Symmetry::Affine => 2 * self.groups,
            Part::Scales if scheme.double_quant() => self.groups,
            Part::Scales => 4 * self.groups,
            Part::Offsets if scheme.symmetry() == Symmetry::ZeroPoint => self.groups,
            Part::NestedScales if scheme.double_quant() => 4 * self.groups.div_ceil(NESTED_BLOCK),
            Part::NestedOffset if scheme.double_quant() => 4,
            _ => 0,
        }
    }
}
