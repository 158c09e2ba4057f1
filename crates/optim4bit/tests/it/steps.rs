//! What a step does, and when it refuses.

use tightfit_optim4bit::half::bf16;
use tightfit_optim4bit::{Adam, Group, MomentFormat, Precision, Settings, Update};
use tightfit_testkit::{Tensors, assert_close, assert_error, fixture, values};

use crate::{every_packed_precision, noisy_gradients, trajectory, with_one_tensor};

#[test]
fn thirty_two_bits_follow_pytorchs_adam_and_adamw() {
    let torch = Tensors::open(fixture("adam.safetensors"));
    let settings = Settings::default().with_precision(Precision::BITS_32).with_learning_rate(1e-2);
    for (name, settings) in [("adam", settings.with_l2_decay(0.1)), ("adamw", settings.with_weight_decay(0.1))] {
        let mut weights = torch.floats("start");
        let mut adam = with_one_tensor(settings, weights.len());
        for gradient in torch.floats("gradients").rows() {
            adam.step_tensor("w", weights.as_slice_mut().unwrap(), gradient.as_slice().unwrap(), 1.0).unwrap();
        }
        assert_close(name, &weights, &torch.floats(name), 1e-6);
    }
}

#[test]
fn a_refused_step_changes_nothing() {
    let mut adam = Adam::new(Settings::default().with_statistics(0.5)).unwrap();
    let first = adam.add("a", 5000).unwrap();
    adam.add("b", 2).unwrap();
    let mut a = vec![0.0f32; 5000];
    let mut b = [0.0f32; 2];
    let good = values(5000, 1);
    adam.step(&mut [Update::new(first, &mut a, &good)], None).unwrap();

    let adam_before = adam.clone();
    let a_before = a.clone();
    let cases: [(&str, &[f32], &[&str]); 6] = [
        ("b", &[1.0, f32::INFINITY], &["`b`", "inf", "position 1"]),
        ("b", &[f32::NAN, 1.0], &["NaN", "position 0"]),
        ("b", &[1.0], &["has 2 values", "1 gradient"]),
        ("b", &[1e20, 1.0], &["overflows", "clip"]),
        ("a", &[1.0, 1.0], &["`a`", "twice"]),
        ("c", &[1.0, 1.0], &["no parameter `c`"]),
    ];
    for (name, gradient, words) in cases {
        let updates = &mut [Update::new(first, &mut a, &good), Update::new(name, &mut b, gradient)];
        assert_error(adam.step(updates, None), words);
        assert!(adam == adam_before);
        assert!(a == a_before);
        assert_eq!(b, [0.0; 2]);
    }

    // The norm is summed in f64, so clipping can save a gradient whose square overflows.
    let norm = adam.step(&mut [Update::new("b", &mut b, &[1e20f32, 0.0])], Some(1.0)).unwrap();
    assert_close("the norm", &[(norm / 1e20) as f32], &[1.0], 1e-7);
    assert_close("the first step", &b, &[-1e-3, 0.0], 1e-7);
    assert_eq!(adam.steps("a").unwrap(), 1);
    assert_eq!(adam.steps("b").unwrap(), 1);
}

#[test]
fn clipping_scales_all_gradients_by_their_joint_norm() {
    // With a huge epsilon, a first step is proportional to its gradient.
    let mut adam = Adam::new(Settings::default().with_epsilon(1e9).with_learning_rate(1e9)).unwrap();
    adam.add("a", 1).unwrap();
    adam.add("b", 1).unwrap();
    let mut a = [0.0f32];
    let mut b = [0.0f32];
    let d_b = [bf16::from_f32(4.0)];
    let norm =
        adam.step(&mut [Update::new("a", &mut a, &[3.0f32]), Update::new("b", &mut b, &d_b)], Some(0.5)).unwrap();
    assert_close("the norm", &[norm as f32], &[5.0], 1e-6);
    assert_close("the clipped step", &[a[0], b[0]], &[-0.3, -0.4], 1e-6);
    assert_error(adam.step(&mut [], Some(f64::NAN)), &["largest norm"]);
}

#[test]
fn groups_have_their_own_rate_decay_and_precision_and_reset_starts_over() {
    let mut adam = Adam::new(Settings::default()).unwrap();
    let other = adam.add_group(Settings::default().with_precision(Precision::BITS_32).with_weight_decay(2.0)).unwrap();
    adam.set_learning_rate(other, 0.1).unwrap();
    let packed = adam.add_to(Group::FIRST, "packed", 4096).unwrap();
    let decayed = adam.add_to(other, "decayed", 4096).unwrap();
    assert_eq!(adam.formats(packed).unwrap()[0].bits(), 4);
    assert_eq!(adam.formats(decayed).unwrap()[0].bits(), 32);
    assert_eq!(adam.state_bytes(), 4480 + 32768);
    assert_eq!(adam.saving(), 1.0 - 37248.0 / 65536.0);

    let fresh = adam.clone();
    for (handle, expected) in [(packed, 0.999), (decayed, 0.8 - 0.1)] {
        let mut weights = [1.0f32; 4096];
        adam.step_tensor(handle, &mut weights, &[5.0f32; 4096], 1.0).unwrap();
        assert_close("one step", &weights[..1], &[expected], 1e-6);
    }
    assert!(adam != fresh);
    adam.reset();
    assert!(adam == fresh);
    assert_error(adam.set_learning_rate(other, -1.0), &["learning rate"]);
    assert_error(Adam::new(Settings::default()).unwrap().add_to(other, "c", 1), &["no group"]);
}

#[test]
fn bf16_weights_add_up_steps_far_below_their_precision() {
    let mut adam = with_one_tensor(Settings::default().with_learning_rate(1e-4), 5001);
    let mut weights = vec![bf16::ONE; 5001];
    let mut gradient = vec![1.0f32; 5001];
    gradient[5000] = 0.0;
    for _ in 0..200 {
        adam.step_tensor("w", &mut weights, &gradient, 1.0).unwrap();
    }
    // One unit in the last place is 39 steps, so rounding to nearest would never move.
    let mean = weights[..5000].iter().map(|weight| weight.to_f32()).sum::<f32>() / 5000.0;
    assert_close("mean", &[mean], &[0.98], 5e-4);
    assert_eq!(weights[5000], bf16::ONE);
}

#[test]
fn every_format_takes_any_length() {
    for precision in every_packed_precision() {
        for len in [1, 15, 17, 129, 2047, 2049] {
            let path = trajectory(precision, (0..3).map(|_| vec![-2.0; len]));
            assert_close(&format!("{precision:?} on {len}"), &path[2], &vec![3e-3; len], 2e-4);
        }
    }
}

#[test]
fn the_bits_are_the_same_at_any_thread_count() {
    let run = |threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| trajectory(Precision::BITS_4, noisy_gradients(100_003, 3)))
    };
    assert_eq!(run(1), run(3));
}

#[test]
fn state_takes_its_footprint() {
    for precision in [Precision::BITS_4, Precision::BITS_8, Precision::BITS_32] {
        for len in [0, 1, 4095, 4096, 10_001] {
            let mut adam = with_one_tensor(Settings::default().with_precision(precision), len);
            assert_eq!(adam.state_bytes(), precision.footprint(len).unwrap());
            assert_error(adam.add("w", len), &["`w`", "twice"]);
        }
    }
}

#[test]
fn bad_settings_are_named() {
    let settings = Settings::default();
    assert_error(Adam::new(settings.with_learning_rate(f64::NAN)), &["learning rate"]);
    assert_error(Adam::new(settings.with_betas(0.9, 1.0)), &["beta2"]);
    assert_error(Adam::new(settings.with_l2_decay(f64::INFINITY)), &["L2 decay"]);
    assert_error(Adam::new(settings.with_statistics(0.0)), &["statistics' rate"]);
    let backwards = MomentFormat::BITS_8.with_scale_limits(2.0, 1.0);
    assert_error(Adam::new(settings.with_precision(Precision::new(backwards, backwards))), &["scales' range"]);
    assert_error(Adam::new(settings.with_epsilon(0.0)), &["epsilon"]);
    assert_error(Adam::new(settings.with_weight_decay(-1.0)), &["weight decay"]);
    let odd_block = MomentFormat::BITS_8.with_block_size(0);
    assert_error(Adam::new(settings.with_precision(Precision::new(odd_block, odd_block))), &["block size"]);
}

#[test]
fn settings_change_between_steps_but_for_the_precision() {
    fn shared_among_threads(_: &(impl Send + Sync)) {}
    let settings = Settings::default();
    let mut adam = with_one_tensor(settings, 1);
    let mut weights = [1.0f32];
    assert_error(adam.set_settings(Group::FIRST, settings.with_precision(Precision::BITS_8)), &["precision"]);
    assert_error(adam.set_settings(Group::FIRST, settings.with_epsilon(0.0)), &["epsilon"]);
    adam.set_settings(Group::FIRST, settings.with_learning_rate(0.5).with_weight_decay(0.5)).unwrap();
    adam.step_tensor("w", &mut weights, &[0.0f32], 1.0).unwrap();
    assert_eq!(weights, [0.75]);
    assert_eq!(Vec::from_iter(adam.parameters()), [("w", 1)]);
    shared_among_threads(&adam);
}
