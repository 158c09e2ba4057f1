//! What the machine can do at most, on all threads.

use std::hint::black_box;

use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::{LANES, Line, Simd};

use crate::measure::{median, timed};

/// The number of independent sums. They are enough to hide a multiply-add's latency, and few enough for the
/// registers of any instruction set.
const CHAINS: usize = 6;
/// The number of multiply-adds on each sum.
const STEPS: usize = 2_000_000;

#[inline(always)]
fn multiply_add<S: Simd>(s: S) -> f32 {
    let factor = s.splat(black_box(0.999));
    let addend = s.splat(black_box(0.001));
    let mut sums = [[addend; CHAINS]; 2];
    for (index, sum) in sums.as_flattened_mut().iter_mut().enumerate() {
        *sum = s.splat(black_box(index as f32));
    }
    // Where a vector is one register, twice the chains are needed, and fit.
    let sets = &mut sums[..S::TILE_VECTORS.min(2)];
    for _ in 0..STEPS / sets.len() {
        for sum in sets.as_flattened_mut() {
            *sum = sum.mul_add(factor, addend);
        }
    }
    let mut total = 0.0;
    for sum in sets.as_flattened() {
        total += sum.sum();
    }
    total
}

/// Measures the GFLOP/s of multiply-adds on registers, which takes about 10 ms.
pub fn peak_gflops() -> f64 {
    let (_, seconds) = timed(|| rayon::broadcast(|_| dispatch!(multiply_add())));
    (2 * LANES * CHAINS * STEPS * rayon::current_num_threads()) as f64 / 1e9 / seconds
}

/// The median of `samples` measurements of [`peak_gflops`].
pub fn median_peak_gflops(samples: usize) -> f64 {
    let peaks: Vec<f64> = (0..samples).map(|_| peak_gflops()).collect();
    median(&peaks)
}

#[inline(always)]
fn add_up<S: Simd>(s: S, lines: &[Line]) -> f32 {
    let mut sum = s.splat(0.0);
    for line in lines {
        sum = sum + s.load(line);
    }
    sum.sum()
}

/// Measures the GB/s of reading far more than the caches hold.
pub fn bandwidth() -> f64 {
    let lines = vec![[1.0; LANES]; 1 << 24];
    let shares: Vec<_> = lines.chunks(lines.len().div_ceil(rayon::current_num_threads())).collect();
    let mut samples = [0.0; 7];
    for sample in &mut samples {
        let (_, seconds) = timed(|| rayon::broadcast(|thread| dispatch!(add_up(shares[thread.index()]))));
        *sample = seconds;
    }
    size_of_val(&lines[..]) as f64 / 1e9 / median(&samples)
}
