//! Weights must move as with 32-bit moments, however large their neighbours' gradients are.

use tightfit_optim4bit::{Levels, MomentFormat, Precision, Settings};
use tightfit_quant_core::Random;

use crate::with_one_tensor;

/// The tensor has two whole spans and a short one, whose last vector is not full.
const LEN: usize = 4096 + 300;
const STEPS: u64 = 500;

/// A pattern of positions that have large gradients.
struct Layout {
    name: &'static str,
    is_large: fn(usize) -> bool,
}

const LAYOUTS: [Layout; 6] = [
    Layout { name: "every 128th", is_large: |at| at % 128 == 0 },
    Layout { name: "columns", is_large: |at| at % 50 < 3 },
    Layout { name: "rows", is_large: |at| at / 100 % 2 == 0 },
    Layout { name: "aligned rows", is_large: |at| at / 128 % 4 == 0 },
    Layout { name: "random places", is_large: |at| Random::new(1).uniform(at as u64) < 0.05 },
    Layout { name: "nearly all", is_large: |at| at % 50 != 0 },
];

/// How far each weight goes under `gradient(step, position)`.
fn distances(precision: Precision, gradient: &dyn Fn(u64, usize) -> f32) -> Vec<f32> {
    let mut adam = with_one_tensor(Settings::default().with_precision(precision), LEN);
    let mut weights = vec![0.0f32; LEN];
    for step in 0..STEPS {
        let gradient: Vec<f32> = (0..LEN).map(|at| gradient(step, at)).collect();
        adam.step_tensor("w", &mut weights, &gradient, 1.0).unwrap();
    }
    weights
}

/// Each weight's distance over that with 32-bit moments.
fn ratios(precision: Precision, gradient: &dyn Fn(u64, usize) -> f32) -> Vec<f32> {
    let exact = distances(Precision::BITS_32, gradient);
    distances(precision, gradient).iter().zip(exact).map(|(packed, exact)| packed / exact).collect()
}

#[track_caller]
fn assert_within_a_tenth(case: &str, ratios: impl IntoIterator<Item = f32>) {
    for (at, ratio) in ratios.into_iter().enumerate() {
        assert!((ratio - 1.0).abs() < 0.1, "{case}: weight {at} goes {ratio} times as far");
    }
}

#[test]
fn every_weight_keeps_up_in_any_layout() {
    for Layout { name, is_large } in LAYOUTS {
        for size in [1e4, 1e6] {
            let gradient = |_, at| if is_large(at) { size } else { 1.0 };
            assert_within_a_tenth(&format!("{name} at {size}"), ratios(Precision::BITS_4, &gradient));
        }
    }
}

#[test]
fn every_weight_keeps_up_in_the_other_logarithmic_formats() {
    let first = MomentFormat::bits_4(Levels::Nf4);
    let nested = MomentFormat::bits_4(Levels::Log).with_block_size(32).with_double_quant(true);
    for precision in [Precision::ADAPTIVE, Precision::BITS_8, Precision::new(first, nested)] {
        for Layout { name, is_large } in &LAYOUTS[..3] {
            let gradient = |_, at| if is_large(at) { 1e12 } else { 1.0 };
            assert_within_a_tenth(&format!("{name} in {precision:?}"), ratios(precision, &gradient));
        }
    }
}

#[test]
fn outliers_of_many_sizes_leave_the_others_alone() {
    let is_large = |at| at % 20 == 0;
    let size = |at| 10f32.powf(2.0 + 6.0 * Random::new(2).uniform(at as u64));
    let sizes: Vec<f32> = (0..LEN).map(|at| if is_large(at) { size(at) } else { 1.0 }).collect();
    let ratios = ratios(Precision::BITS_4, &|_, at| sizes[at]);
    assert_within_a_tenth("the others", (0..LEN).filter(|&at| !is_large(at)).map(|at| ratios[at]));
}

#[test]
fn noisy_gradients_are_followed_nearly_as_well_as_with_no_outlier() {
    for Layout { name, is_large } in LAYOUTS {
        let noise = |step, at: usize| 3.0 * Random::new(step).uniform(at as u64) - 0.5;
        let ratios = ratios(Precision::BITS_4, &|step, at| noise(step, at) * if is_large(at) { 1e6 } else { 1.0 });
        let mean_square = ratios.iter().map(|ratio| (ratio - 1.0).powi(2)).sum::<f32>() / LEN as f32;
        assert!(mean_square.sqrt() < 0.1, "{name}: {}", mean_square.sqrt());
    }
}

#[test]
fn outliers_may_come_first_or_late() {
    for (case, others_from, outliers_from) in [("first", 10, 0), ("late", 0, 100)] {
        let gradient = |step, at| match at % 128 {
            0 if step >= outliers_from => 1e6,
            _ if step >= others_from => 1.0,
            _ => 0.0,
        };
        assert_within_a_tenth(case, ratios(Precision::BITS_4, &gradient));
    }
}
