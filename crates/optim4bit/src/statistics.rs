//! A gradient's norm and moments. Results are the same at any thread count.

use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tightfit_quant_core::simd::{Ints, LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use crate::Element;
use crate::values::Values;

/// Values that are summed in f32 before the sum moves to f64.
const RUN: usize = 64 * LANES;

/// The distribution of a gradient's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The mean.
    pub mean: f64,
    /// The mean squared distance from the mean.
    pub variance: f64,
    /// The third standardised moment; 0 without variance.
    pub skewness: f64,
    /// The fourth standardised moment: 3 for a normal distribution, more for heavier tails; 0 without variance.
    pub kurtosis: f64,
    /// The L2 norm.
    pub norm: f64,
}

impl Statistics {
    /// The statistics of one gradient.
    pub fn of(gradient: &[impl Element]) -> Self {
        let gradient = Values::new(gradient);
        Self::with_norm(gradient, sum_of_squares(gradient).sqrt())
    }

    pub(crate) fn with_norm(gradient: Values<&[u8]>, norm: f64) -> Self {
        if norm == 0.0 {
            return Self::default();
        }
        // In units of the root mean square, no power can overflow.
        let count = gradient.len() as f64;
        let per_unit = ((count.sqrt() / norm) as f32).min(f32::MAX);
        let mean_powers = |centre: f32| {
            sum_pieces(gradient, |piece| dispatch!(sum_powers(piece, per_unit, centre))).map(|sum| sum / count)
        };
        let (centre, unit) = (mean_powers(0.0)[0] as f32, f64::from(per_unit).recip());
        let [rest, second, third, fourth] = mean_powers(centre);
        let variance = (second - rest * rest).max(0.0);
        let standardised = |moment: f64, power| if variance > 0.0 { moment / variance.sqrt().powi(power) } else { 0.0 };
        let (skewness, kurtosis) = (standardised(third, 3), standardised(fourth, 4));
        Self { mean: (f64::from(centre) + rest) * unit, variance: variance * unit * unit, skewness, kurtosis, norm }
    }

    /// Moves each figure `rate` of the way to that of `newest`.
    pub(crate) fn blend(self, newest: Self, rate: f64) -> Self {
        let mix = |figure: fn(&Self) -> f64| figure(&self) + rate * (figure(&newest) - figure(&self));
        let (mean, variance, norm) = (mix(|s| s.mean), mix(|s| s.variance), mix(|s| s.norm));
        Self { mean, variance, skewness: mix(|s| s.skewness), kurtosis: mix(|s| s.kurtosis), norm }
    }
}

/// The sum of squares, which is finite exactly when every value is.
pub fn squared_norm(values: &[impl Element]) -> f64 {
    sum_of_squares(Values::new(values))
}

/// What to multiply gradients of overall `norm` by, so that it is at most `max_norm`. As in PyTorch.
///
/// A limit that is not above 0 would reverse or erase the gradients. For that, and for a `norm` that is negative or NaN,
/// the factor is NaN, which [`Adam::step_tensor`](crate::Adam::step_tensor) refuses.
pub fn clip_factor(norm: f64, max_norm: f64) -> f32 {
    let is_valid = max_norm > 0.0 && norm >= 0.0;
    if !is_valid {
        return f32::NAN;
    }
    (max_norm / (norm + 1e-6)).min(1.0) as f32
}

pub(crate) fn sum_of_squares(values: Values<&[u8]>) -> f64 {
    sum_pieces(values, |piece| [dispatch!(sum_squares(piece))])[0]
}

/// The pieces depend on the length alone, and are added in order.
fn sum_pieces<const N: usize>(values: Values<&[u8]>, sum: impl Fn(Values<&[u8]>) -> [f64; N] + Sync) -> [f64; N] {
    const PIECES: usize = 64;
    let sums = Mutex::new([[0.0; N]; PIECES]);
    parallel::for_each(
        values.chunks(values.len().div_ceil(PIECES).next_multiple_of(RUN).max(1 << 16)).enumerate(),
        |(piece, values)| {
            let sum = sum(values);
            sums.lock().unwrap_or_else(PoisonError::into_inner)[piece] = sum;
        },
    );
    let sums = sums.into_inner().unwrap_or_else(PoisonError::into_inner);
    std::array::from_fn(|which| sums.iter().map(|sum| sum[which]).sum())
}

#[inline(always)]
fn sum_squares<S: Simd>(s: S, values: Values<&[u8]>) -> f64 {
    let mut total = 0.0;
    for run in values.chunks(RUN) {
        let mut squares = s.splat(0.0);
        for line in 0..run.len().div_ceil(LANES) {
            let line = run.line(s, line);
            squares = line * line + squares;
        }
        total += match squares.sum() {
            sum if sum.is_finite() => sum.into(),
            _ => run.iter().map(|value| f64::from(value).powi(2)).sum::<f64>(),
        };
    }
    total
}

/// The first four powers of `value · scale − centre`, summed.
#[inline(always)]
fn sum_powers<S: Simd>(s: S, values: Values<&[u8]>, scale: f32, centre: f32) -> [f64; 4] {
    let (mut totals, zero, lanes) = ([0.0; 4], s.splat(0.0), Ints::lane_numbers(s).to_floats());
    for run in values.chunks(RUN) {
        let mut sums = [zero; 4];
        for line in 0..run.len().div_ceil(LANES) {
            let x =
                s.splat((run.len() - line * LANES) as f32).if_greater(lanes, run.line(s, line) * scale - centre, zero);
            sums = [sums[0] + x, sums[1] + x * x, sums[2] + x * x * x, sums[3] + (x * x) * (x * x)];
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(sum.sum());
        }
    }
    totals
}
