//! Writing and reading the buffers that hold each group's scale and offset.

use std::ops::Range;

use bytemuck::pod_read_unaligned;
use half::bf16;

use super::group::Group;
use super::{PackedTensor, TASK_LEN};
use crate::layout::NESTED_BLOCK;
use crate::levels::DYNAMIC_MAP;
use crate::pages::try_zeros;
use crate::{Error, Part, Scheme, Symmetry};

/// The scales of a tensor that is not affine. Each f32 is held as its four bytes, since it need not be aligned.
#[derive(Clone, Copy)]
pub(super) enum Scales<'a> {
    Plain(&'a [[u8; 4]]),
    DoubleQuantized { codes: &'a [u8], levels: &'a [[u8; 4]; 256], nested_scales: &'a [[u8; 4]], offset: f32 },
}

impl Scales<'_> {
    /// The address to prefetch for the scale of group `index`, which need not exist.
    #[inline(always)]
    pub fn address_of(self, index: usize) -> usize {
        match self {
            Scales::Plain(scales) => scales.as_ptr().addr() + 4 * index,
            Scales::DoubleQuantized { codes, .. } => codes.as_ptr().addr() + index,
        }
    }

    /// The scale of group `index`.
    #[inline(always)]
    pub fn get(self, index: usize) -> f32 {
        match self {
            Scales::Plain(scales) => f32::from_le_bytes(scales[index]),
            Scales::DoubleQuantized { codes, levels, nested_scales, offset } => {
                let level = f32::from_le_bytes(levels[usize::from(codes[index])]);
                level * f32::from_le_bytes(nested_scales[index / NESTED_BLOCK]) + offset
            }
        }
    }

    /// Fills `out` with the scales of the groups from `first` on. This is faster than one [`get`](Self::get) for each.
    #[inline(always)]
    pub fn read(self, first: usize, out: &mut [f32]) {
        match self {
            Scales::Plain(scales) => {
                for (&scale, out) in scales[first..].iter().zip(out) {
                    *out = f32::from_le_bytes(scale);
                }
            }
            Scales::DoubleQuantized { codes, levels, nested_scales, offset } => {
                look_up(levels, &codes[first..], bytemuck::cast_slice_mut(out));
                let mut index = first;
                let mut remaining = out;
                while !remaining.is_empty() {
                    let len = remaining.len().min(NESTED_BLOCK - index % NESTED_BLOCK);
                    let nested_scale = f32::from_le_bytes(nested_scales[index / NESTED_BLOCK]);
                    for out in remaining.split_off_mut(..len).expect("it has that many") {
                        *out = *out * nested_scale + offset;
                    }
                    index += len;
                }
            }
        }
    }
}

/// Copies the level of each code to `out`. This cannot be vectorised, and in a function of its own it keeps its few
/// values in registers.
#[inline(never)]
fn look_up(levels: &[[u8; 4]; 256], codes: &[u8], out: &mut [[u8; 4]]) {
    for (&code, out) in codes.iter().zip(out) {
        *out = levels[usize::from(code)];
    }
}

/// Writes the scales and offsets of some consecutive groups. Each thread's task has one.
pub(super) struct ScaleWriter<'a> {
    pub scheme: Scheme,
    /// The indices of the groups in the whole tensor.
    pub groups: Range<usize>,
    scales: &'a mut [u8],
    offsets: &'a mut [u8],
}

impl ScaleWriter<'_> {
    /// Stores the group that has `index` in the whole tensor.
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
    /// Allocates the scales and offsets, and divides them among writers.
    ///
    /// The tensor's format becomes `scheme` without double quantization, which comes later if at all.
    pub(super) fn allocate_scales(
        &mut self,
        scheme: Scheme,
    ) -> Result<impl Iterator<Item = ScaleWriter<'_>> + Send, Error> {
        let scheme = scheme.with_double_quant(false);
        self.layout.format = scheme.into();
        let layout = self.layout;
        for part in [Part::Scales, Part::Offsets] {
            self.set_part(part, try_zeros::<u8>(layout.bytes(part))?);
        }
        let [_codes, scales, offsets, ..] = &mut self.parts;
        let mut scales = scales.to_mut().as_mut_slice();
        let mut offsets = offsets.to_mut().as_mut_slice();

        let groups_per_task = (TASK_LEN / layout.group_len).max(1);
        Ok((0..layout.groups).step_by(groups_per_task).map(move |first| {
            let groups = first..layout.groups.min(first + groups_per_task);
            let bytes = |part| layout.bytes(part) / layout.groups * groups.len();
            let scales = scales.split_off_mut(..bytes(Part::Scales)).expect("the layout has room for every group");
            let offsets = offsets.split_off_mut(..bytes(Part::Offsets)).expect("the layout has room for every group");
            ScaleWriter { scheme, groups, scales, offsets }
        }))
    }

    /// Reads group `index`. `scheme` is the tensor's own.
    #[inline(always)]
    pub(super) fn group(&self, scheme: Scheme, index: usize) -> Group {
        let zero = match scheme.symmetry() {
            Symmetry::Affine => return self.affine_group(scheme, index),
            Symmetry::ZeroPoint => f32::from(self.part(Part::Offsets)[index]),
            Symmetry::Symmetric => 0.0,
        };
        Group { scale: self.scales(scheme).get(index), zero, offset: 0.0 }
    }

    #[inline(always)]
    fn affine_group(&self, scheme: Scheme, index: usize) -> Group {
        let scale = bf16_at(self.part(Part::Scales), index);
        let offset = bf16_at(self.part(Part::Offsets), index);
        // With a huge negative offset, `level · scale` can overflow although the value is finite. Counting the levels
        // from the one that stands for zero avoids that.
        let (_, top) = scheme.level_range();
        if offset < 0.0 && scale.abs() > f32::MAX / top / 2.0 {
            return Group { scale, zero: -offset / scale, offset: 0.0 };
        }
        Group { scale, zero: 0.0, offset }
    }

    /// The scales of a tensor whose `scheme` is not affine.
    #[inline(always)]
    pub(super) fn scales(&self, scheme: Scheme) -> Scales<'_> {
        let scales = self.part(Part::Scales);
        if !scheme.double_quant() {
            return Scales::Plain(scales.as_chunks().0);
        }
        let own_levels = self.part(Part::NestedMap).as_chunks().0.first_chunk();
        Scales::DoubleQuantized {
            codes: scales,
            levels: own_levels.unwrap_or_else(|| bytemuck::must_cast_ref(&*DYNAMIC_MAP)),
            nested_scales: self.part(Part::NestedScales).as_chunks().0,
            offset: pod_read_unaligned(&self.part(Part::NestedOffset)[..4]),
        }
    }
}

#[inline(always)]
fn bf16_at(bytes: &[u8], index: usize) -> f32 {
    let upper_half: u16 = pod_read_unaligned(&bytes[2 * index..][..2]);
    f32::from_bits(u32::from(upper_half) << 16)
}
