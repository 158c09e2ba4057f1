//! Packed moments against 32-bit ones.

use tightfit_optim4bit::{Adam, MomentFormat, Precision, Rounding, Settings, squared_norm};
use tightfit_quant_core::Random;
use tightfit_testkit::assert_close;

use crate::{every_packed_precision, noisy_gradients, trajectory};

const LEN: usize = 4096;

/// Normal noise, times a log-normal factor that is drawn for each value every `hold` steps.
fn gradients(steps: u64, spread: f32, hold: u64) -> Vec<Vec<f32>> {
    let gradient = |step: u64| {
        let (noise, scale) = (Random::new(7).fork(step), Random::new(8).fork(step / hold));
        (0..LEN as u64).map(|at| noise.normal(at) * (spread * scale.normal(at)).exp()).collect()
    };
    (0..steps).map(gradient).collect()
}

/// Every step's change to the weights, one after another, and the optimizer at the end.
fn changes(precision: Precision, gradients: &[Vec<f32>]) -> (Vec<f32>, Adam) {
    let (mut adam, mut changes) =
        (Adam::new(Settings::default().with_precision(precision)).unwrap(), vec![0.0; LEN * gradients.len()]);
    adam.add("w", LEN).unwrap();
    changes
        .chunks_mut(LEN)
        .zip(gradients)
        .for_each(|(weights, gradient)| adam.step_tensor("w", weights, gradient, 1.0).unwrap());
    (changes, adam)
}

#[test]
fn packed_moments_travel_where_exact_ones_do() {
    let end = |precision| {
        trajectory(Settings::default().with_precision(precision), noisy_gradients(5001, 100)).pop().unwrap()
    };
    let exact = end(Precision::BITS_32);
    for (precision, allowed) in [(Precision::BITS_8, 0.02), (Precision::BITS_4, 0.25)] {
        let error: Vec<f32> = end(precision).iter().zip(&exact).map(|(packed, exact)| packed - exact).collect();
        let relative = (squared_norm(&error) / squared_norm(&exact)).sqrt();
        assert!(relative > 0.0 && relative < allowed, "{precision:?}: {relative}");
    }
}

#[test]
fn a_small_second_moment_cannot_make_a_step_explode() {
    for precision in every_packed_precision() {
        for small in [0.1, 1e-3, 1e-7, 1e-25] {
            let gradients = (0..50).map(|step| vec![1.0, if step == 0 { small } else { 0.0 }]);
            for pair in trajectory(Settings::default().with_precision(precision), gradients).windows(2) {
                assert_close("a step", &pair[0], &pair[1], 2e-3);
            }
        }
    }
}

#[test]
fn a_weight_with_no_gradient_never_moves() {
    for precision in every_packed_precision() {
        let gradients = (0..500).map(|step| if step == 0 { vec![0.0; 3] } else { vec![1.0, -0.3, 0.0] });
        let path = trajectory(Settings::default().with_precision(precision), gradients);
        assert_eq!(path[0], [0.0; 3]);
        assert!(path.iter().all(|weights| weights[2].to_bits() == 0), "{precision:?}");
        assert!(path[499][0] < -0.4 && path[499][1] > 0.1, "{precision:?}: {:?}", path[499]);
    }
}

#[test]
fn the_second_moment_follows_scales_that_vary_and_shift() {
    let (gradients, second) = (gradients(2000, 1.0, 1000), Precision::BITS_4.formats(LEN)[1]);
    let exact = changes(Precision::BITS_32, &gradients).0;
    let is_close = |second| {
        let packed = changes(Precision::new(MomentFormat::BITS_32, second), &gradients).0;
        let mut ratios: Vec<f32> =
            packed.iter().zip(&exact).rev().take(LEN).map(|(packed, exact)| packed / exact).collect();
        ratios.sort_by(f32::total_cmp);
        let [low, median, high] = [5, 50, 95].map(|percent| ratios[LEN * percent / 100]);
        low >= 0.5 && (0.9..=1.1).contains(&median) && high <= 1.8
    };
    assert!(is_close(second) && is_close(second.with_block_size(32).with_double_quant(true)));
    assert!(!is_close(second.with_rounding(Rounding::Nearest)));
}

#[test]
fn the_adaptive_mode_chooses_by_the_tails_and_errs_less_in_the_same_bytes() {
    let chosen = [0.0, 1.5].map(|spread| {
        let gradients = gradients(300, spread, 1);
        let [exact, fixed, adaptive] = [Precision::BITS_32, Precision::BITS_4, Precision::ADAPTIVE]
            .map(|precision| changes(precision, &gradients));
        let error =
            |changes: &[f32]| changes.iter().zip(&exact.0).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt();
        assert_eq!(adaptive.1.state_bytes(), fixed.1.state_bytes());
        assert!(
            error(&adaptive.0) < 0.95 * error(&fixed.0),
            "{spread}: {} against {}",
            error(&adaptive.0),
            error(&fixed.0)
        );
        adaptive.1.formats("w").unwrap()
    });
    assert!(chosen[0][1].levels() != chosen[1][1].levels() && chosen[0][0].block_size() != chosen[1][0].block_size());
}

#[test]
fn the_moments_survive_a_change_of_format() {
    let mut gradients = gradients(60, 0.0, 1);
    let before = changes(Precision::ADAPTIVE, &gradients).1.formats("w").unwrap();
    gradients[58][0] = 100.0;
    let ((exact, _), (packed, adam)) =
        (changes(Precision::BITS_32, &gradients), changes(Precision::ADAPTIVE, &gradients));
    assert_ne!(adam.formats("w").unwrap(), before);
    let error: Vec<f32> = packed.iter().zip(&exact).skip(59 * LEN).map(|(packed, exact)| packed - exact).collect();
    assert!(squared_norm(&error) < 0.1 * squared_norm(&exact[59 * LEN..]));
}

#[test]
fn scales_stay_within_their_limits() {
    // After a gradient of 1, the second moment is 1e-3. A second step of no gradient shows what was kept.
    let second_step = |second| {
        let precision = Precision::new(MomentFormat::BITS_32, second).with_packing_from(0);
        let path = trajectory(Settings::default().with_precision(precision), [vec![1.0], vec![0.0]]);
        path[1][0] - path[0][0]
    };
    let (free, linear) = (second_step(MomentFormat::BITS_32), MomentFormat::bits_4(tightfit_optim4bit::Levels::Linear));
    assert_close("clipped", &[second_step(linear.with_scale_limits(0.0, 1e-5))], &[10.0 * free], 1e-7);
    assert_close("raised", &[second_step(linear.with_scale_limits(1.6, 2.0))], &[0.1 * free], 1e-7);
    assert_close("within", &[second_step(MomentFormat::BITS_8.with_scale_limits(1e-4, f32::INFINITY))], &[free], 1e-7);
}
