//! Gradient norms and clipping.

use std::sync::{Mutex, PoisonError};

use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

/// The sum of squares, which is finite exactly when every value is. The same at any thread count.
pub fn squared_norm(values: &[f32]) -> f64 {
    // The pieces depend on the length alone, and are added in order.
    const PIECES: usize = 64;
    let sums = Mutex::new([0.0; PIECES]);
    parallel::for_each(values.chunks(values.len().div_ceil(PIECES).max(1 << 16)).enumerate(), |(piece, values)| {
        let sum = dispatch!(sum_squares(values));
        sums.lock().unwrap_or_else(PoisonError::into_inner)[piece] = sum;
    });
    sums.into_inner().unwrap_or_else(PoisonError::into_inner).iter().sum()
}

#[inline(always)]
fn sum_squares<S: Simd>(s: S, values: &[f32]) -> f64 {
    let mut total = 0.0;
    for run in values.chunks(32 * LANES) {
        let mut squares = s.splat(0.0);
        for line in run.chunks(LANES) {
            squares = s.read(line).mul_add(s.read(line), squares);
        }
        total += match squares.sum() {
            sum if sum.is_finite() => sum.into(),
            _ => run.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>(),
        };
    }
    total
}

/// What to multiply gradients of overall `norm` by, so that it is at most `max_norm`. As in PyTorch.
pub fn clip_factor(norm: f64, max_norm: f64) -> f32 {
    (max_norm / (norm + 1e-6)).min(1.0) as f32
}
