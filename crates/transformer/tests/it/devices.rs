//! The CPU against the naive device, through the same layer loop.

use tightfit_lora::Adapter;
use tightfit_testkit::{assert_close, assert_relative, max_difference};
use tightfit_transformer::internal::{Capacity, Generator, Train, Update};

use crate::model::{FAMILIES, Model, Outcome, continuation, forward_capacity, training_capacity};

/// Every trained value, end to end.
fn parameters(device: &mut impl Train) -> Vec<f32> {
    let parameters = device.download_parameters().unwrap();
    let mut values: Vec<f32> = parameters.adapters.values().flat_map(Adapter::tensors).flatten().copied().collect();
    if let Some(weights) = parameters.trained_weights {
        for weight in weights.values_mut() {
            values.extend_from_slice(weight.floats_mut::<f32>().unwrap());
        }
    }
    values
}

/// Makes two updates on both devices, with the lower half of the layers recomputed, and compares every stage of them.
fn compare_updates(model: &Model) {
    let name = model.name;
    let layers = model.architecture().layers().len();
    let capacity = forward_capacity(2).with_adapters(model.adapter_room()).with_backward(layers, layers / 2);
    let mut cpu = model.on_cpu(capacity);
    let mut naive = model.on_naive(capacity);
    for learning_rate in [0.01, 0.003] {
        let mut ours = Outcome::of_rows(&mut cpu, 2);
        let mut reference = Outcome::of_rows(&mut naive, 2);
        assert_close(name, &[ours.loss as f32], &[reference.loss as f32], 1e-5);
        for (ours, reference) in ours.gradients.tensors_mut().zip(reference.gradients.tensors_mut()) {
            assert_relative(name, &*ours, &*reference, 1e-4);
        }
        let norm = cpu.device_mut().gradient_norm().unwrap();
        assert_relative(name, &[norm as f32], &[naive.device_mut().gradient_norm().unwrap() as f32], 1e-5);

        // Adam divides by the gradient's size, and would blow up the rounding errors of a gradient near zero. So both
        // optimizers are given the same one.
        *naive.device_mut().download_gradients().unwrap() = ours.gradients;
        naive.device_mut().upload_gradients().unwrap();
        let before = parameters(cpu.device_mut());
        let update =
            Update { learning_rate, lora_b_learning_rate: 4.0 * learning_rate, gradient_scale: 0.5 / norm as f32 };
        cpu.device_mut().update(update).unwrap();
        naive.device_mut().update(update).unwrap();
        let after = parameters(cpu.device_mut());
        assert_close(name, &after, &parameters(naive.device_mut()), 2e-6);
        assert!(max_difference(&after, &before) > learning_rate as f32 / 2.0, "{name} has changed");
    }
}

#[test]
fn full_fine_tuning_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).in_f32().with_trained_weights());
    }
}

#[test]
fn qlora_with_dropout_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).in_nf4().with_lora().with_dropout(0.3));
    }
}

#[test]
fn dora_with_dropout_agrees() {
    for name in FAMILIES {
        compare_updates(&Model::new(name).with_dora().with_dropout(0.3));
    }
}

#[test]
fn a_model_with_several_kept_and_several_recomputed_layers_agrees() {
    compare_updates(&Model::new("deep").with_lora().with_dropout(0.3));
}

#[test]
fn parameters_that_the_host_changes_count_once_they_are_uploaded() {
    let model = Model::new("llama").with_lora();
    let mut naive = model.on_naive(training_capacity(1, 0));
    let with_adapters = Outcome::of_rows(&mut naive, 3).loss;
    let adapters = naive.device_mut().download_parameters().unwrap().adapters;
    for tensor in adapters.values_mut().flat_map(Adapter::tensors_mut) {
        tensor.fill(0.0);
    }
    assert_eq!(Outcome::of_rows(&mut naive, 3).loss, with_adapters);

    naive.device_mut().upload_parameters().unwrap();
    let bare = Outcome::of_rows(&mut Model::new("llama").on_cpu(training_capacity(1, 0)), 3).loss;
    assert_close("loss", &[Outcome::of_rows(&mut naive, 3).loss as f32], &[bare as f32], 1e-5);
    assert!((bare - with_adapters).abs() > 1e-3);
}

#[test]
fn generation_agrees() {
    // The prompt is run in pieces, and the text outgrows the sliding windows.
    let prompt: Vec<u32> = (1..12).collect();
    for name in FAMILIES {
        let model = Model::new(name).with_dora();
        let capacity = Capacity::new(4, 4, 2).with_adapters(model.adapter_room()).with_context(20);
        let mut cpu = model.on_cpu(forward_capacity(2));
        let mut naive = model.on_naive(forward_capacity(1));
        let ours = continuation(&mut Generator::new(&mut cpu, capacity).unwrap(), &mut cpu, &prompt);
        let reference = continuation(&mut Generator::new(&mut naive, capacity).unwrap(), &mut naive, &prompt);
        assert_eq!(ours.len(), 21);
        assert_eq!(ours, reference, "{name}");
    }
}
