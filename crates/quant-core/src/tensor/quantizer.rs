//! The settings for packing a tensor, and the public ways to pack one.

use ndarray::{AsArray, Dimension};

use super::dense::copy_span;
use super::encode::min_max;
use super::group::{Group, ScaleLimits};
use super::{PackedTensor, pack};
use crate::layout::Layout;
use crate::simd::Simd;
use crate::{Error, Format, Scheme};

/// Packs values into a [`Format`].
#[derive(Clone, Debug)]
pub struct Quantizer {
    pub(super) format: Format,
    pub(super) scale_limits: ScaleLimits,
    /// One static range for all groups, or one for each. It is empty if each group's range comes from its values.
    ranges: Vec<(f32, f32)>,
}

impl Quantizer {
    /// A quantizer that takes each group's range from the group's own values.
    pub fn new(format: impl Into<Format>) -> Self {
        Self { format: format.into(), scale_limits: ScaleLimits::NONE, ranges: Vec::new() }
    }

    /// Keeps every scale between `min` and `max`, and clips the values that the levels then cannot reach.
    ///
    /// A scale is what multiplies a level: the step of an integer code, or the largest magnitude in NF4 and FP4. The
    /// limits apply before a scale is rounded to bf16 or double-quantized.
    ///
    /// # Errors
    /// [`Error::Setting`] unless `min` is finite, `0 ≤ min ≤ max` and `max > 0`.
    pub fn with_scale_limits(self, min: f32, max: f32) -> Result<Self, Error> {
        if !(min >= 0.0 && min.is_finite() && max >= min && max > 0.0) {
            return Err(Error::Setting {
                name: "the scales' range",
                value: format!("{min} to {max}"),
                needed: "ascending, from 0 or more",
            });
        }
        Ok(Self { scale_limits: ScaleLimits { min, max: max.min(f32::MAX) }, ..self })
    }

    /// Uses static ranges, such as an [`Observer`](crate::Observer) finds, and clips the values outside them. Give one
    /// range for all groups, or one for each group.
    ///
    /// # Errors
    /// [`Error::Setting`] if a range is not finite or runs backwards, and [`Error::Shape`] if there is no range.
    pub fn with_ranges(self, ranges: impl IntoIterator<Item = (f32, f32)>) -> Result<Self, Error> {
        let ranges: Vec<(f32, f32)> = ranges.into_iter().collect();
        if ranges.is_empty() {
            return Err(Error::Shape { what: "the list of ranges", expected: vec![1], actual: vec![0] });
        }
        for &(low, high) in &ranges {
            if !(low.is_finite() && high.is_finite() && low <= high) {
                return Err(Error::Setting {
                    name: "a range",
                    value: format!("{low} to {high}"),
                    needed: "finite and ascending",
                });
            }
        }
        Ok(Self { ranges, ..self })
    }

    /// The heap bytes that packing a tensor of `shape` takes for a moment, beyond those of the result.
    ///
    /// # Errors
    /// The same as those of [`Format::footprint`].
    pub fn working_bytes(&self, shape: &[usize]) -> Result<usize, Error> {
        let layout = Layout::new(self.format, shape)?;
        // Double quantization starts from the scales in f32.
        let is_double_quantized = self.format.scheme().is_some_and(Scheme::double_quant);
        Ok(if is_double_quantized { layout.groups * size_of::<f32>() } else { 0 })
    }

    /// Packs any array or view, in row-major order.
    ///
    /// # Errors
    /// - Those of [`Format::footprint`].
    /// - [`Error::NotFinite`] if a value is NaN or infinite, and [`Error::TooLarge`] if it overflows f16 or bf16.
    /// - [`Error::Unsupported`] if ranges or scale limits are set for a format without a scheme.
    /// - [`Error::Shape`] if there are several ranges, but not one for each group.
    /// - [`Error::PartValue`] if a double-quantized scale would make a value near the largest float infinite.
    /// - [`Error::OutOfMemory`] if the result cannot be allocated.
    pub fn pack<'v, D: Dimension>(&self, values: impl AsArray<'v, f32, D>) -> Result<PackedTensor<'static>, Error> {
        let values = values.into().into_dyn();
        self.pack_with(values.shape(), |start, out| {
            copy_span(&values, start, out);
            Ok(())
        })
    }

    /// Packs values that are never all in memory at once.
    ///
    /// `read(start, out)` must fill `out` with the values from row-major position `start`. It is called from several
    /// threads, and up to twice for each value.
    ///
    /// # Errors
    /// Those of [`pack`](Self::pack), and any that `read` returns.
    pub fn pack_with<E: From<Error> + Send>(
        &self,
        shape: &[usize],
        read: impl Fn(usize, &mut [f32]) -> Result<(), E> + Sync,
    ) -> Result<PackedTensor<'static>, E> {
        pack::pack(self, shape, &read)
    }

    /// Fits scales to each group's range, for a device that writes the codes itself. It returns two tensors that have no
    /// codes: one with the scales that the codes are rounded against, and one with those that are stored.
    ///
    /// # Errors
    /// Those of [`pack`](Self::pack).
    #[doc(hidden)]
    pub fn scales_for_ranges(
        scheme: Scheme,
        shape: &[usize],
        ranges: &[(f32, f32)],
    ) -> Result<[PackedTensor<'static>; 2], Error> {
        let layout = Layout::new(scheme.into(), shape)?;
        Error::check_shape("the list of ranges", &[ranges.len()], &[layout.groups])?;
        let mut exact = PackedTensor::without_parts(shape, layout);
        for mut writer in exact.allocate_scales(scheme)? {
            for index in writer.groups.clone() {
                let (low, high) = ranges[index];
                writer.store(index, Group::fit(writer.scheme, low, high, ScaleLimits::NONE));
            }
        }
        let mut stored = exact.clone();
        if scheme.double_quant() {
            stored.quantize_scales(scheme)?;
        }
        Ok([if scheme.rounds_against_stored_scales() { stored.clone() } else { exact }, stored])
    }

    /// The layout of a tensor of `shape`, once the ranges and the scale limits are known to suit it.
    pub(super) fn checked_layout(&self, shape: &[usize]) -> Result<Layout, Error> {
        let layout = Layout::new(self.format, shape)?;
        let has_scale_settings = !self.ranges.is_empty() || self.scale_limits != ScaleLimits::NONE;
        if has_scale_settings && self.format.scheme().is_none() {
            return Err(Error::Unsupported {
                reason: "a float format has no ranges or scales to set, and nor do llama.cpp's blocks",
            });
        }
        if matches!(self.format, Format::Blocks(blocks) if blocks.head_order().is_some()) {
            return Err(Error::Unsupported { reason: "blocks with their heads in another order can only be read" });
        }
        if self.ranges.len() > 1 {
            Error::check_shape("the list of ranges", &[self.ranges.len()], &[layout.groups])?;
        }
        Ok(layout)
    }

    /// The range that group `index` must cover: its static range if it has one, or else that of its `values`.
    #[inline(always)]
    pub(super) fn group_range<S: Simd>(&self, s: S, index: usize, values: &[f32]) -> (f32, f32) {
        match self.ranges.as_slice() {
            [] => min_max(s, values),
            [for_all] => *for_all,
            for_each => for_each[index],
        }
    }
}
