//! Random numbers that are read by position.

use tightfit_quant_core::Random;
use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::Simd;

const COUNT: usize = 1 << 16;

fn mean(values: impl Iterator<Item = f32>) -> f32 {
    values.sum::<f32>() / COUNT as f32
}

#[inline(always)]
fn fractions<S: Simd>(s: S, stream: Random) -> Vec<f32> {
    (0..COUNT).step_by(16).flat_map(|at| (stream.lanes(s, at) >> 16).fraction().to_array()).collect()
}

#[test]
fn streams_have_the_right_moments_and_are_unrelated() {
    let one = Random::new(0).fork(1);
    let other = Random::new(0).fork(2);
    let positions = || 0..COUNT as u64;
    assert!(mean(positions().map(|at| one.normal(at))).abs() < 0.02);
    assert!((mean(positions().map(|at| one.normal(at).powi(2))) - 1.0).abs() < 0.02);
    let scalar = |stream: Random| positions().map(|at| stream.uniform(at)).collect::<Vec<_>>();
    for (a, b) in [(scalar(one), scalar(other)), (dispatch!(fractions(one)), dispatch!(fractions(other)))] {
        assert!((mean(a.iter().copied()) - 0.5).abs() < 0.005);
        // A stream is unrelated to another, to its own next position, and to its own next vector.
        for b in [&b[..], &a[1..], &a[16..]] {
            assert!(mean(a.iter().zip(b).map(|(a, b)| (a - 0.5) * (b - 0.5))).abs() < 0.002);
        }
    }
}
