//! The optimizer against PyTorch, and its packed moments against its own 32-bit ones.

use tightfit_optim4bit::{Adam, Levels, MomentFormat, Precision, Rounding, Settings, clip_factor, squared_norm};
use tightfit_quant_core::Random;
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture, values};

fn every_packed_precision() -> Vec<Precision> {
    let mut formats = vec![MomentFormat::BITS_8];
    formats.extend([Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log].map(MomentFormat::bits_4));
    formats.extend(formats.clone().iter().map(|format| format.with_rounding(Rounding::Nearest).with_block_size(16)));
    formats.iter().map(|&format| Precision::new(format, format).with_packing_from(0)).collect()
}

/// The weights after each step, from zero.
fn trajectory(settings: Settings, gradients: impl IntoIterator<Item = Vec<f32>>) -> Vec<Vec<f32>> {
    let (mut adam, mut weights) = (Adam::new(settings).unwrap(), Vec::new());
    let step = |gradient: Vec<f32>| {
        let handle = adam.handle("w").unwrap_or_else(|| adam.add("w", gradient.len()).unwrap());
        weights.resize(gradient.len(), 0.0);
        adam.step_tensor(handle, &mut weights, &gradient, 1.0).unwrap();
        weights.clone()
    };
    gradients.into_iter().map(step).collect()
}

/// Noise around a steady direction, at scales that span a hundredfold within a block.
fn noisy_gradients(len: usize, steps: u64) -> impl Iterator<Item = Vec<f32>> {
    let (direction, exponents) = (values(len, 1), values(len, 2));
    (0..steps).map(move |step| {
        let noise = Random::new(step);
        (0..len).map(|i| (noise.normal(i as u64) + direction[i]) * 10f32.powf(exponents[i])).collect()
    })
}

#[test]
fn thirty_two_bits_follow_pytorch() {
    let torch = Tensors::open(fixture("adam.safetensors"));
    let settings =
        Settings::default().with_precision(Precision::BITS_32).with_learning_rate(1e-2).with_weight_decay(0.1);
    let (mut adam, mut weights) = (Adam::new(settings).unwrap(), torch.floats("start"));
    let handle = adam.add("w", weights.len()).unwrap();
    for gradient in torch.floats("gradients").rows() {
        adam.step_tensor(handle, weights.as_slice_mut().unwrap(), gradient.as_slice().unwrap(), 1.0).unwrap();
    }
    assert_close("adamw", &weights, &torch.floats("adamw"), 1e-6);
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
fn the_bits_are_the_same_at_any_thread_count() {
    let run = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| trajectory(Settings::default(), noisy_gradients(100_003, 3)))
    };
    assert_eq!(run(1), run(3));
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut adam = Adam::new(Settings::default()).unwrap();
    let (handle, mut weights) = (adam.add("w", 2).unwrap(), [0.0; 2]);
    assert_error(adam.step_tensor(handle, &mut weights, &[1.0, f32::INFINITY], 1.0), &["`w`", "inf", "position 1"]);
    assert_error(adam.step_tensor(handle, &mut weights, &[f32::NAN, 1.0], 1.0), &["NaN", "position 0"]);
    assert_error(adam.step_tensor(handle, &mut weights, &[1.0], 1.0), &["has 2 values", "1 gradient"]);
    assert_error(adam.step_tensor(handle, &mut weights, &[1e20, 1.0], 1.0), &["overflows", "clip"]);
    adam.step_tensor(handle, &mut weights, &[1e20, 0.0], clip_factor(squared_norm(&[1e20, 0.0]).sqrt(), 1.0)).unwrap();
    assert_close("the first step", &weights, &[-1e-3, 0.0], 1e-9);
}

#[test]
fn state_takes_its_footprint_and_bad_settings_are_named() {
    for precision in [Precision::BITS_4, Precision::BITS_8, Precision::BITS_32] {
        for len in [0, 1, 4095, 4096, 10_001] {
            let mut adam = Adam::new(Settings::default().with_precision(precision)).unwrap();
            adam.add("w", len).unwrap();
            assert_eq!(adam.state_bytes(), precision.footprint(len).unwrap());
            assert_error(adam.add("w", len), &["`w`", "twice"]);
        }
    }
    let (settings, odd_block) = (Settings::default(), MomentFormat::BITS_8.with_block_size(0));
    assert_error(Adam::new(settings.with_learning_rate(f64::NAN)), &["learning rate"]);
    assert_error(Adam::new(settings.with_betas(0.9, 1.0)), &["beta2"]);
    assert_error(Adam::new(settings.with_epsilon(0.0)), &["epsilon"]);
    assert_error(Adam::new(settings.with_weight_decay(-1.0)), &["weight decay"]);
    assert_error(Adam::new(settings.with_precision(Precision::new(odd_block, odd_block))), &["block size"]);
}
