//! What the machine can do at most, on all threads.

use std::hint::black_box;

use tightfit_quant_core::internal::simd::{Bf16Dot, ByteDot, LANES, Line, Simd};
use tightfit_quant_core::internal::{dispatch, with_bf16_dot, with_byte_dot};
use tightfit_quant_core::{Isa, Precision};

use crate::measure::{median, timed};

/// The number of independent sums. They are enough to hide an instruction's latency, and few enough for the
/// registers of any instruction set.
const CHAINS: usize = 6;
/// The number of instructions on each sum.
const STEPS: usize = 2_000_000;

/// Applies `step` to each of several sums, again and again.
#[inline(always)]
fn run_chains<S: Simd, V: Copy>(start: V, step: impl Fn(V) -> V) {
    let mut sums = black_box([[start; CHAINS]; 2]);
    // Where a vector is one register, twice the chains are needed, and fit.
    let sets = &mut sums[..S::TILE_VECTORS.min(2)];
    for _ in 0..STEPS / sets.len() {
        for sum in sets.as_flattened_mut() {
            *sum = step(*sum);
        }
    }
    black_box(sums);
}

#[inline(always)]
fn multiply_floats<S: Simd>(s: S) {
    let factor = s.splat(black_box(0.999));
    let addend = s.splat(black_box(0.001));
    run_chains::<S, _>(
        addend,
        #[inline(always)]
        |sum| sum.mul_add(factor, addend),
    );
}

fn multiply_bf16<D: Bf16Dot>(dot: D) {
    dot.enable(
        #[inline(always)]
        || {
            let ones = dot.simd().splat_int(black_box(0x3F80_3F80));
            run_chains::<D::Simd, _>(
                dot.simd().splat(0.0),
                #[inline(always)]
                |sum| dot.add_products(sum, ones, ones),
            );
        },
    );
}

/// A sum is its own operand, so that the compiler cannot move the products out of the loop.
fn multiply_bytes<D: ByteDot>(dot: D) {
    dot.enable(
        #[inline(always)]
        || {
            let factors = dot.simd().splat_int(black_box(0x0103_0507));
            run_chains::<D::Simd, _>(
                factors,
                #[inline(always)]
                |sum| dot.add_products(sum, sum, factors),
            );
        },
    );
}

/// Measures the billions of operations a second on registers, which takes about 10 ms. A multiply-add counts as two.
///
/// For int8 without VNNI, this is the rate of sums in 16 bits, with none of the widening that a real product needs.
pub fn peak(precision: Precision) -> f64 {
    let isa = Isa::current();
    let (products_per_lane, work): (usize, fn(Isa)) = match precision {
        Precision::Int8 => (4, |isa| with_byte_dot!(isa, |dot| multiply_bytes(dot))),
        Precision::Bf16 => (2, |isa| with_bf16_dot!(isa, |dot| multiply_bf16(dot))),
        _ => (1, |isa| dispatch!(isa => multiply_floats())),
    };
    let (_, seconds) = timed(|| rayon::broadcast(|_| work(isa)));
    (2 * products_per_lane * LANES * CHAINS * STEPS * rayon::current_num_threads()) as f64 / 1e9 / seconds
}

/// The median of `samples` measurements of [`peak`].
pub fn median_peak(precision: Precision, samples: usize) -> f64 {
    let peaks: Vec<f64> = (0..samples).map(|_| peak(precision)).collect();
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
