//! A gradient's norm and moments. Results are the same at any thread count.

use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tightfit_quant_core::internal::simd::{Ints, LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};

use crate::Element;
use crate::values::Values;

/// The number of values that are summed in f32 before the sum moves to f64.
const RUN: usize = 64 * LANES;
const PHASE: &str = "Gradients' norms";

/// The distribution of a gradient's values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    /// The mean.
    pub mean: f64,
    /// The mean squared distance from the mean.
    pub variance: f64,
    /// The third standardised moment. It is 0 if there is no variance.
    pub skewness: f64,
    /// The fourth standardised moment: 3 for a normal distribution, more for heavier tails. It is 0 if there is no
    /// variance.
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

    /// The statistics of a gradient whose norm is already known.
    pub(crate) fn with_norm(gradient: Values<&[u8]>, norm: f64) -> Self {
        if norm == 0.0 {
            return Self::default();
        }
        // The values are measured in units of their root mean square, so that no power can overflow.
        let count = gradient.len() as f64;
        let per_unit = ((count.sqrt() / norm) as f32).min(f32::MAX);
        let unit = f64::from(per_unit).recip();
        let mean_powers = |centre: f32| {
            let sums = sum_pieces(gradient, |piece| dispatch!(sum_powers(piece, per_unit, centre)));
            sums.map(|sum| sum / count)
        };

        // One pass finds the mean, and another the powers of the distances from it.
        let centre = mean_powers(0.0)[0] as f32;
        let [remaining_mean, second, third, fourth] = mean_powers(centre);
        let variance = (second - remaining_mean * remaining_mean).max(0.0);
        let standardised = |moment: f64, power| if variance > 0.0 { moment / variance.sqrt().powi(power) } else { 0.0 };
        Self {
            mean: (f64::from(centre) + remaining_mean) * unit,
            variance: variance * unit * unit,
            skewness: standardised(third, 3),
            kurtosis: standardised(fourth, 4),
            norm,
        }
    }

    /// Moves each figure `rate` of the way to that of `newest`.
    pub(crate) fn blend(self, newest: Self, rate: f64) -> Self {
        let mix = |old: f64, new: f64| old + rate * (new - old);
        Self {
            mean: mix(self.mean, newest.mean),
            variance: mix(self.variance, newest.variance),
            skewness: mix(self.skewness, newest.skewness),
            kurtosis: mix(self.kurtosis, newest.kurtosis),
            norm: mix(self.norm, newest.norm),
        }
    }
}

/// The sum of squares, which is finite exactly when every value is.
pub fn squared_norm(values: &[impl Element]) -> f64 {
    sum_of_squares(Values::new(values))
}

/// Adds the tensors' [`squared_norm`]s to `total`, in order. Each tensor is a task, as an adapter's are too small to divide.
pub fn add_squared_norms<'a>(mut total: f64, mut tensors: impl Iterator<Item = &'a [f32]> + Send) -> f64 {
    const TENSORS_AT_A_TIME: usize = 1024;
    let _phase = recorder::phase(PHASE);
    loop {
        let mut sums = [None; TENSORS_AT_A_TIME];
        parallel::for_each(sums.iter_mut().zip(&mut tensors), |(sum, tensor)| *sum = Some(squared_norm(tensor)));
        for sum in sums {
            let Some(sum) = sum else { return total };
            total += sum;
        }
    }
}

/// The factor that brings gradients of overall `norm` down to at most `max_norm`. It is the one that PyTorch uses.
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
    let [sum] = sum_pieces(values, |piece| [dispatch!(sum_squares(piece))]);
    sum
}

/// Computes `N` sums over `values` in parallel. The pieces depend on the length alone and are added in order, so the
/// result does not depend on the threads.
fn sum_pieces<const N: usize>(values: Values<&[u8]>, sum: impl Fn(Values<&[u8]>) -> [f64; N] + Sync) -> [f64; N] {
    const PIECES: usize = 64;
    const SHORTEST_PIECE: usize = 1 << 16;
    let _phase = recorder::phase(PHASE);
    let piece_len = values.len().div_ceil(PIECES).next_multiple_of(RUN).max(SHORTEST_PIECE);
    let sums = Mutex::new([[0.0; N]; PIECES]);
    parallel::for_each(values.chunks(piece_len).enumerate(), |(piece, values)| {
        let sum = sum(values);
        sums.lock().unwrap_or_else(PoisonError::into_inner)[piece] = sum;
    });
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
        let sum = squares.sum();
        if sum.is_finite() {
            total += f64::from(sum);
        } else {
            // A square that overflows f32 still fits in f64.
            total += run.iter().map(|value| f64::from(value).powi(2)).sum::<f64>();
        }
    }
    total
}

/// Sums each of the first four powers of `value · scale − centre`.
#[inline(always)]
fn sum_powers<S: Simd>(s: S, values: Values<&[u8]>, scale: f32, centre: f32) -> [f64; 4] {
    let zero = s.splat(0.0);
    let lanes = Ints::lane_numbers(s).to_floats();
    let mut totals = [0.0; 4];
    for run in values.chunks(RUN) {
        let mut sums = [zero; 4];
        for line in 0..run.len().div_ceil(LANES) {
            // Lanes past the end count as zero.
            let remaining = s.splat((run.len() - line * LANES) as f32);
            let x = remaining.if_greater(lanes, run.line(s, line) * scale - centre, zero);
            sums = [sums[0] + x, sums[1] + x * x, sums[2] + x * x * x, sums[3] + (x * x) * (x * x)];
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total += f64::from(sum.sum());
        }
    }
    totals
}
