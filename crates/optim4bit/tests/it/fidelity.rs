//! Packed moments against 32-bit ones.

use tightfit_optim4bit::{Adam, Levels, MomentFormat, Precision, Rounding, Settings, squared_norm};
use tightfit_quant_core::Random;
use tightfit_testkit::assert_close;

use crate::{every_packed_precision, noisy_gradients, trajectory, with_one_tensor};

const LEN: usize = 4096;

/// Normal noise, times a log-normal factor that is drawn for each value every `hold` steps.
fn gradients(steps: u64, spread: f32, hold: u64) -> Vec<Vec<f32>> {
    let gradient = |step: u64| {
        let noise = Random::new(7).fork(step);
        let scale = Random::new(8).fork(step / hold);
        (0..LEN as u64).map(|at| noise.normal(at) * (spread * scale.normal(at)).exp()).collect()
    };
    (0..steps).map(gradient).collect()
}

struct Run {
    /// Every step's change to the weights, one step after another.
    changes: Vec<f32>,
    adam: Adam,
}

impl Run {
    fn new(precision: Precision, gradients: &[Vec<f32>]) -> Self {
        let mut adam = with_one_tensor(Settings::default().with_precision(precision), LEN);
        let mut changes = vec![0.0; LEN * gradients.len()];
        for (weights, gradient) in changes.chunks_mut(LEN).zip(gradients) {
            adam.step_tensor("w", weights, gradient, 1.0).unwrap();
        }
        Self { changes, adam }
    }

    fn last_change(&self) -> &[f32] {
        &self.changes[self.changes.len() - LEN..]
    }

    fn formats(&self) -> [MomentFormat; 2] {
        self.adam.formats("w").unwrap()
    }
}

fn squared_distance(one: &[f32], other: &[f32]) -> f64 {
    one.iter().zip(other).map(|(one, other)| f64::from(one - other).powi(2)).sum()
}

#[test]
fn packed_moments_travel_where_exact_ones_do() {
    let final_weights = |precision| trajectory(precision, noisy_gradients(5001, 100)).pop().unwrap();
    let exact = final_weights(Precision::BITS_32);
    for (precision, allowed) in [(Precision::BITS_8, 0.02), (Precision::BITS_4, 0.25)] {
        let relative = (squared_distance(&final_weights(precision), &exact) / squared_norm(&exact)).sqrt();
        assert!(relative > 0.0 && relative < allowed, "{precision:?}: {relative}");
    }
}

#[test]
fn a_small_second_moment_cannot_make_a_step_explode() {
    for precision in every_packed_precision() {
        for small in [0.1, 1e-3, 1e-7, 1e-25] {
            let gradients = (0..50).map(|step| vec![1.0, if step == 0 { small } else { 0.0 }]);
            for pair in trajectory(precision, gradients).windows(2) {
                assert_close("a step", &pair[0], &pair[1], 2e-3);
            }
        }
    }
}

#[test]
fn a_weight_with_no_gradient_never_moves() {
    for precision in every_packed_precision() {
        let gradients = (0..500).map(|step| if step == 0 { vec![0.0; 3] } else { vec![1.0, -0.3, 0.0] });
        let path = trajectory(precision, gradients);
        assert_eq!(path[0], [0.0; 3]);
        assert!(path.iter().all(|weights| weights[2].to_bits() == 0), "{precision:?}");
        assert!(path[499][0] < -0.4 && path[499][1] > 0.1, "{precision:?}: {:?}", path[499]);
    }
}

#[test]
fn the_second_moment_follows_scales_that_vary_and_shift() {
    let gradients = gradients(2000, 1.0, 1000);
    let exact = Run::new(Precision::BITS_32, &gradients);
    let is_close = |second| {
        let packed = Run::new(Precision::new(MomentFormat::BITS_32, second), &gradients);
        let pairs = packed.last_change().iter().zip(exact.last_change());
        let mut ratios: Vec<f32> = pairs.map(|(packed, exact)| packed / exact).collect();
        ratios.sort_by(f32::total_cmp);
        let percentile = |percent: usize| ratios[LEN * percent / 100];
        percentile(5) >= 0.5 && (0.9..=1.1).contains(&percentile(50)) && percentile(95) <= 1.8
    };
    let [_, second] = Precision::BITS_4.formats(LEN);
    assert!(is_close(second));
    assert!(is_close(second.with_block_size(32).with_double_quant(true)));
    assert!(!is_close(second.with_rounding(Rounding::Nearest)));
}

#[test]
fn the_adaptive_mode_chooses_by_the_tails_and_errs_less_in_the_same_bytes() {
    let chosen_formats = |spread| {
        let gradients = gradients(300, spread, 1);
        let exact = Run::new(Precision::BITS_32, &gradients);
        let fixed = Run::new(Precision::BITS_4, &gradients);
        let adaptive = Run::new(Precision::ADAPTIVE, &gradients);
        assert_eq!(adaptive.adam.state_bytes(), fixed.adam.state_bytes());
        let fixed_error = squared_distance(&fixed.changes, &exact.changes).sqrt();
        let adaptive_error = squared_distance(&adaptive.changes, &exact.changes).sqrt();
        assert!(adaptive_error < 0.95 * fixed_error, "{spread}: {adaptive_error} against {fixed_error}");
        adaptive.formats()
    };
    let [light_first, light_second] = chosen_formats(0.0);
    let [heavy_first, heavy_second] = chosen_formats(1.5);
    assert_ne!(light_first.block_size(), heavy_first.block_size());
    assert_ne!(light_second.levels(), heavy_second.levels());
}

#[test]
fn the_moments_survive_a_change_of_format() {
    let mut gradients = gradients(60, 0.0, 1);
    let without_outlier = Run::new(Precision::ADAPTIVE, &gradients);
    // An outlier makes the tails heavy just before the last step.
    gradients[58][0] = 100.0;
    let exact = Run::new(Precision::BITS_32, &gradients);
    let packed = Run::new(Precision::ADAPTIVE, &gradients);
    assert_ne!(packed.formats(), without_outlier.formats());
    assert!(squared_distance(packed.last_change(), exact.last_change()) < 0.1 * squared_norm(exact.last_change()));
}

#[test]
fn scales_stay_within_their_limits() {
    // After a gradient of 1, the second moment is 1e-3. A second step of no gradient shows what was kept.
    let second_step = |second| {
        let precision = Precision::new(MomentFormat::BITS_32, second).with_packing_from(0);
        let path = trajectory(precision, [vec![1.0], vec![0.0]]);
        path[1][0] - path[0][0]
    };
    let free = second_step(MomentFormat::BITS_32);
    let linear = MomentFormat::bits_4(Levels::Linear);
    assert_close("clipped", &[second_step(linear.with_scale_limits(0.0, 1e-5))], &[10.0 * free], 1e-7);
    assert_close("raised", &[second_step(linear.with_scale_limits(1.6, 2.0))], &[0.1 * free], 1e-7);
    assert_close("within", &[second_step(MomentFormat::BITS_8.with_scale_limits(1e-4, f32::INFINITY))], &[free], 1e-7);
}
