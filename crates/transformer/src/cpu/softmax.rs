//! The pieces of a softmax over one row.

use tightfit_quant_core::internal::simd::{Floats, LANES, Simd};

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
        let power = power(s, line, shift);
        power.write(line);
        sum = sum + power;
    }
    sum.sum()
}

/// `exp(value − shift)` for up to one vector of values, and zero past their end.
#[inline(always)]
pub(crate) fn power<S: Simd>(s: S, line: &[f32], shift: f32) -> Floats<S> {
    let shifted = s.load_or(line, f32::NEG_INFINITY) - shift;
    s.splat(NEGLIGIBLE).if_greater(shifted, s.splat(0.0), shifted.exp())
}

/// Replaces each value with `cap · tanh(value / cap)`.
#[inline(always)]
pub(crate) fn soft_cap<S: Simd>(s: S, values: &mut [f32], cap: f32) {
    for line in values.chunks_mut(LANES) {
        (((s.read(line) * (2.0 / cap)).sigmoid() - 0.5) * (2.0 * cap)).write(line);
    }
}

/// The slope of [`soft_cap`] where it has given these values. It is zero where a mask has replaced them.
#[inline(always)]
pub(crate) fn cap_slopes<S: Simd>(s: S, line: &[f32], cap: f32) -> Floats<S> {
    let tanh = (s.read(line) * cap.recip()).clamp(-1.0, 1.0);
    s.splat(1.0) - tanh * tanh
}

/// Like [`exponentiate`], for values that have any `cap`. What it leaves, but not the sum, has the cap's slope as a factor.
#[inline(always)]
pub(crate) fn exponentiate_capped<S: Simd>(s: S, values: &mut [f32], shift: f32, cap: Option<f32>) -> f32 {
    let Some(cap) = cap else { return exponentiate(s, values, shift) };
    let mut sum = s.splat(0.0);
    for line in values.chunks_mut(LANES) {
        let power = power(s, line, shift);
        (power * cap_slopes(s, line, cap)).write(line);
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
