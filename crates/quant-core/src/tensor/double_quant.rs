//! Double quantization, which stores each scale as one byte.
//!
//! A scale is decoded as `map[byte] · nested_scale + offset`. The tensor has one offset, and each block of 256 scales
//! has one second-level scale.

use std::sync::atomic::{AtomicU64, Ordering};

use super::PackedTensor;
use crate::layout::NESTED_BLOCK;
use crate::levels::DYNAMIC_MAP;
use crate::pages::try_zeros;
use crate::{Error, Part, Random, Scheme, parallel};

/// The most scales that are sampled to estimate their quartiles.
const SAMPLES: usize = 1024;
/// The least gain in the scales' mean squared relative error for which bitsandbytes' offset is given up. It is a tenth
/// of the squared error of NF4's own codes.
const WORTHWHILE_GAIN: f64 = 0.03 * 0.03;

impl Scheme {
    /// The levels of double-quantized scales, unless a tensor brings its own.
    #[doc(hidden)]
    pub fn nested_levels() -> &'static [f32; 256] {
        &DYNAMIC_MAP
    }

    /// Integer codes are rounded against the scales as they will be read. bitsandbytes rounds NF4 and FP4 against the
    /// exact scales, and our codes must equal its own.
    pub(super) fn rounds_against_stored_scales(self) -> bool {
        self.code().is_integer()
    }
}

impl PackedTensor<'_> {
    /// Replaces the tensor's f32 scales with double-quantized ones.
    ///
    /// As in bitsandbytes, the offset is normally the scales' mean. The levels are finest near the offset. So if
    /// outliers pull the mean so far from the other scales that those suffer, a quartile of the scales is used instead.
    pub(super) fn quantize_scales(&mut self, scheme: Scheme) -> Result<(), Error> {
        self.layout.format = scheme.with_double_quant(true).into();
        let mut codes: Vec<u8> = try_zeros(self.layout.bytes(Part::Scales))?;
        let mut nested_scales: Vec<u8> = try_zeros(self.layout.bytes(Part::NestedScales))?;
        let scale_bytes = std::mem::take(&mut self.parts[Part::Scales as usize]);
        let (scales, _) = scale_bytes.as_chunks();

        let total: f64 = scales.iter().map(|&scale| f64::from(f32::from_le_bytes(scale))).sum();
        let mean = (total / scales.len().max(1) as f64) as f32;
        let quartiles = quartiles(scales);
        let (_, highest_level) = scheme.level_range();
        let mut quantizer = ScaleQuantizer {
            scales,
            codes: &mut codes,
            nested_scales: nested_scales.as_chunks_mut().0,
            highest_level,
            lower_quartile: quartiles[0],
        };

        let mut offset = mean;
        let mut error_to_beat = quantizer.quantize(mean) - WORTHWHILE_GAIN;
        if error_to_beat > 0.0 {
            for candidate in quartiles {
                let error = quantizer.quantize(candidate);
                if error < error_to_beat {
                    offset = candidate;
                    error_to_beat = error;
                }
            }
            quantizer.quantize(offset);
        }
        self.set_part(Part::Scales, codes);
        self.set_part(Part::NestedScales, nested_scales);
        self.set_part(Part::NestedOffset, offset.to_le_bytes().to_vec());
        Ok(())
    }
}

/// A tensor's scales in f32, and the buffers that they are quantized into.
struct ScaleQuantizer<'a> {
    scales: &'a [[u8; 4]],
    codes: &'a mut [u8],
    nested_scales: &'a mut [[u8; 4]],
    /// The highest level that a scale multiplies.
    highest_level: f32,
    /// A scale's error counts relative to at least this, so that a few nearly empty groups decide nothing.
    lower_quartile: f32,
}

impl ScaleQuantizer<'_> {
    /// Quantizes the scales around `offset`, and returns their mean squared relative error.
    fn quantize(&mut self, offset: f32) -> f64 {
        // The errors are summed in fixed point, so that the total is the same in any order.
        const UNIT: f64 = 1.0 / 65536.0;
        let Self { scales, highest_level, lower_quartile, .. } = *self;
        let map = &*DYNAMIC_MAP;
        let midpoints: [f32; 255] = std::array::from_fn(|code| (map[code] + map[code + 1]) / 2.0);
        let total_error = AtomicU64::new(0);

        let blocks = scales.chunks(NESTED_BLOCK).zip(self.codes.chunks_mut(NESTED_BLOCK));
        parallel::for_each(blocks.zip(&mut *self.nested_scales), |((scales, codes), stored_nested_scale)| {
            let scales = scales.iter().copied().map(f32::from_le_bytes);
            let nested_scale = scales.clone().map(|scale| (scale - offset).abs()).fold(0.0, f32::max);
            *stored_nested_scale = nested_scale.to_le_bytes();
            let decoded = |code: usize| map[code] * nested_scale + offset;
            let mut squared_errors = 0.0;
            for (scale, stored_code) in scales.zip(codes) {
                let level = if nested_scale > 0.0 { (scale - offset) / nested_scale } else { 0.0 };
                let mut code = midpoints.partition_point(|&midpoint| midpoint < level);
                // Near the largest float, rounding a scale up would make its values infinite.
                while code > 0 && decoded(code) > scale && (decoded(code) * highest_level).is_infinite() {
                    code -= 1;
                }
                *stored_code = code as u8;
                // A group of zeros decodes to zeros at any scale, so it has no error.
                if scale > 0.0 {
                    let relative_error = (decoded(code) - scale) / scale.max(lower_quartile);
                    squared_errors += relative_error.powi(2).min(1e4);
                }
            }
            total_error.fetch_add((f64::from(squared_errors) / UNIT) as u64, Ordering::Relaxed);
        });
        total_error.into_inner() as f64 * UNIT / scales.len().max(1) as f64
    }
}

/// The lower quartile, the median and the upper quartile of the positive scales, or of a sample if there are many.
fn quartiles(scales: &[[u8; 4]]) -> [f32; 3] {
    let mut sample = [0.0; SAMPLES];
    let mut len = 0;
    // One scale is drawn at random from each stretch, since a regular stride could meet the same column every time.
    let random = Random::new(0);
    let stretch_len = scales.len().div_ceil(SAMPLES).max(1);
    for (index, stretch) in (0..).zip(scales.chunks(stretch_len)) {
        let drawn = random.bits(index) % stretch.len() as u64;
        let scale = f32::from_le_bytes(stretch[drawn as usize]);
        if scale > 0.0 {
            sample[len] = scale;
            len += 1;
        }
    }
    sample[..len].sort_unstable_by(f32::total_cmp);
    [1, 2, 3].map(|quarters| sample[len * quarters / 4])
}
