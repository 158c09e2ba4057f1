//! The pieces of a softmax over one row.

use tightfit_quant_core::internal::simd::{LANES, Simd};

/// The exponential of anything lower is taken as zero. It is far below a rounding error, and later products would make
/// it a subnormal number, which is slow.
const NEGLIGIBLE: f32 = -50.0;

/// The largest of `values`.
#[inline(always)]
pub(crate) fn largest<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for line in values.chunks(LANES) {
        largest = largest.max(s.load_or(line, f32::NEG_INFINITY));
    }
    largest.largest()
}

/// Replaces each value with `exp(value − shift)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate<S: Simd>(s: S, values: &mut [f32], shift: f32) -> f32 {
    let mut sum = s.splat(0.0);
    for line in values.chunks_mut(LANES) {
        let shifted = s.load_or(line, f32::NEG_INFINITY) - shift;
        let power = s.splat(NEGLIGIBLE).if_greater(shifted, s.splat(0.0), shifted.exp());
        power.write(line);
        sum = sum + power;
    }
    sum.sum()
}

/// Multiplies each value by `factor`.
#[inline(always)]
pub(crate) fn scale<S: Simd>(s: S, values: &mut [f32], factor: f32) {
    for line in values.chunks_mut(LANES) {
        (s.read(line) * factor).write(line);
    }
}
