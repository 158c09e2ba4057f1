//! A gradient's statistics against their definitions.

use tightfit_optim4bit::internal::add_squared_norms;
use tightfit_optim4bit::{Settings, Statistics, squared_norm};
use tightfit_testkit::{assert_close, values};

use crate::with_one_tensor;

fn figures(statistics: Statistics) -> [f64; 5] {
    [statistics.mean, statistics.variance, statistics.skewness, statistics.kurtosis, statistics.norm]
}

fn by_definition(values: &[f32]) -> [f64; 5] {
    let mean_of = |f: &dyn Fn(f64) -> f64| values.iter().map(|&x| f(x.into())).sum::<f64>() / values.len() as f64;
    let mean = mean_of(&|x| x);
    let central_moment = |power| mean_of(&|x| (x - mean).powi(power));
    let variance = central_moment(2);
    let skewness = central_moment(3) / variance.powf(1.5);
    let kurtosis = central_moment(4) / variance.powi(2);
    let norm = (mean_of(&|x| x * x) * values.len() as f64).sqrt();
    [mean, variance, skewness, kurtosis, norm]
}

#[track_caller]
fn assert_same(ours: [f64; 5], expected: [f64; 5]) {
    let ratios: Vec<f32> = ours.iter().zip(expected).map(|(ours, expected)| (ours / expected) as f32).collect();
    assert_close("figures", &ratios, &[1.0; 5], 1e-3);
}

#[test]
fn statistics_equal_their_definitions_at_any_length_scale_and_offset() {
    for (len, scale, offset) in [(7, 1.0, 0.0), (1025, 1e-12, 0.0), (200_003, 1e25, 0.0), (5000, 1.0, 1000.0)] {
        let skewed: Vec<f32> = values(len, 1).iter().map(|x| (3.0 * x).exp() * scale + offset).collect();
        assert_same(figures(Statistics::of(&skewed)), by_definition(&skewed));
    }
    assert_eq!(figures(Statistics::of(&[2.0f32; 9])), [2.0, 0.0, 0.0, 0.0, 6.0]);
    assert_eq!(Statistics::of(&[0.0f32; 9]), Statistics::default());
    assert_eq!(Statistics::of(&[0.0f32; 0]), Statistics::default());
}

#[test]
fn the_moving_average_has_the_rate_that_was_set() {
    let first = [1.0f32, 2.0, 9.0, 1.0];
    let second = [-5.0f32, 0.0, 1.0, 0.5];
    let average = |settings| {
        let mut adam = with_one_tensor(settings, 4);
        for gradient in [first, second] {
            adam.step_tensor("w", &mut [0.0f32; 4], &gradient, 0.1).unwrap();
        }
        adam.statistics("w").unwrap()
    };
    let expected =
        std::array::from_fn(|figure| 0.75 * by_definition(&first)[figure] + 0.25 * by_definition(&second)[figure]);
    assert_same(figures(average(Settings::default().with_statistics(0.25)).unwrap()), expected);
    assert_eq!(average(Settings::default()), None);
}

#[test]
fn the_total_norm_adds_up_any_number_of_tensors_in_order() {
    let all = values(3 * 2500, 1);
    for count in [0, 1, 1024, 1025, 2500] {
        let tensors = all.chunks(3).take(count);
        let one_by_one: f64 = tensors.clone().map(squared_norm).sum();
        assert_eq!(add_squared_norms(0.0, tensors), one_by_one, "{count} tensors");
    }
}
