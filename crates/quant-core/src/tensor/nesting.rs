//! Double quantization: each scale as a byte, less one offset for the tensor and over a second-level scale for each run.

use std::sync::atomic::{AtomicU64, Ordering};

use super::PackedTensor;
use crate::format::NESTED_BLOCK;
use crate::levels::DYNAMIC_MAP;
use crate::pages::zero_vec;
use crate::{Error, Part, Random, Scheme, parallel};

/// The scales that stand for all when offsets are chosen.
const SAMPLES: usize = 1024;
/// The least gain in the scales' mean squared relative error for which bitsandbytes' offset is given up. It is a tenth
/// of the squared error of NF4's own codes.
const WORTHWHILE_GAIN: f64 = 0.03 * 0.03;

/// A tensor's scales in f32, and the buffers that they are quantized into.
struct Nesting<'a> {
    plain: &'a [[u8; 4]],
    codes: &'a mut [u8],
    second_level: &'a mut [[u8; 4]],
    /// The highest level that a scale multiplies.
    top: f32,
    /// Errors count relative to a scale, but to this at least, so that a few nearly empty groups decide nothing.
    floor: f32,
}

impl Nesting<'_> {
    /// Rounds each scale, less `offset`, to the nearest dynamic level. Returns their mean squared relative error.
    fn quantize(&mut self, offset: f32) -> f64 {
        // In fixed point, the total is the same in any order.
        const UNIT: f64 = 1.0 / 65536.0;
        let Self { plain, top, floor, .. } = *self;
        let map = &*DYNAMIC_MAP;
        let midpoints: [f32; 255] = std::array::from_fn(|code| (map[code] + map[code + 1]) / 2.0);
        let total = AtomicU64::new(0);
        let runs = plain.chunks(NESTED_BLOCK).zip(self.codes.chunks_mut(NESTED_BLOCK)).zip(&mut *self.second_level);
        parallel::for_each(runs, |((plain, codes), second_level)| {
            let scales = plain.iter().copied().map(f32::from_le_bytes);
            let largest = scales.clone().map(|scale| (scale - offset).abs()).fold(0.0, f32::max);
            *second_level = largest.to_le_bytes();
            let decoded = |code: usize| map[code] * largest + offset;
            let mut squares = 0.0;
            for (scale, stored) in scales.zip(codes) {
                let level = if largest > 0.0 { (scale - offset) / largest } else { 0.0 };
                let mut code = midpoints.partition_point(|&midpoint| midpoint < level);
                // Near the largest float, rounding a scale up would make its values infinite.
                while code > 0 && decoded(code) > scale && (decoded(code) * top).is_infinite() {
                    code -= 1;
                }
                *stored = code as u8;
                // Zeros are zeros at any scale.
                if scale > 0.0 {
                    squares += ((decoded(code) - scale) / scale.max(floor)).powi(2).min(1e4);
                }
            }
            total.fetch_add((f64::from(squares) / UNIT) as u64, Ordering::Relaxed);
        });
        total.into_inner() as f64 * UNIT / plain.len().max(1) as f64
    }
}

/// The lower quartile, median and upper quartile of the positive scales, or of a sample if there are many.
fn quartiles(plain: &[[u8; 4]]) -> [f32; 3] {
    let mut sample = [0.0; SAMPLES];
    let mut len = 0;
    // A regular stride could meet the same column every time.
    let stride = plain.len().div_ceil(SAMPLES).max(1);
    for (number, stretch) in (0..).zip(plain.chunks(stride)) {
        let scale = f32::from_le_bytes(stretch[(Random::new(0).bits(number) % stretch.len() as u64) as usize]);
        if scale > 0.0 {
            sample[len] = scale;
            len += 1;
        }
    }
    sample[..len].sort_unstable_by(f32::total_cmp);
    [1, 2, 3].map(|quarters| sample[len * quarters / 4])
}

impl PackedTensor<'_> {
    /// Quantizes f32 scales as bitsandbytes does: less their mean, in runs of 256, to the nearest dynamic level.
    ///
    /// The levels are finest near the offset. If outliers pull the mean so far from the other scales that those suffer,
    /// a quartile of the scales is the offset instead.
    pub(super) fn nest_scales(&mut self, scheme: Scheme) -> Result<(), Error> {
        self.layout.format = scheme.with_double_quant(true).into();
        let mut codes = zero_vec(self.layout.bytes(Part::Scales))?;
        let mut second_level = zero_vec(self.layout.bytes(Part::NestedScales))?;
        let plain = std::mem::take(&mut self.parts[Part::Scales as usize]);
        let plain = plain.as_chunks().0;
        let total: f64 = plain.iter().map(|&scale| f64::from(f32::from_le_bytes(scale))).sum();
        let mean = (total / plain.len().max(1) as f64) as f32;
        let quartiles = quartiles(plain);
        let mut nesting = Nesting {
            plain,
            codes: &mut codes,
            second_level: second_level.as_chunks_mut().0,
            top: scheme.level_range().1,
            floor: quartiles[0],
        };

        let mut offset = mean;
        let mut error_to_beat = nesting.quantize(mean) - WORTHWHILE_GAIN;
        if error_to_beat > 0.0 {
            for candidate in quartiles {
                let error = nesting.quantize(candidate);
                if error < error_to_beat {
                    offset = candidate;
                    error_to_beat = error;
                }
            }
            nesting.quantize(offset);
        }
        self.parts[Part::Scales as usize] = codes.into();
        self.parts[Part::NestedScales as usize] = second_level.into();
        self.parts[Part::NestedOffset as usize] = offset.to_le_bytes().to_vec().into();
        Ok(())
    }
}
