//! Biases, and named tensors on their way to an optimizer.

use tightfit_lora::ndarray::{Array2, Axis, aview1};
use tightfit_lora::quant::{Output, Random, Scratch};
use tightfit_lora::{GradientsMut, LayerParameters, LoraLinear};
use tightfit_optim4bit::{Adam, Settings, Update};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, naive_product, values};

use crate::adapter;

const ROWS: usize = 4;
const INPUTS: usize = 5;
const OUTPUTS: usize = 6;
const KEYS: [u64; ROWS] = [0, 1, 2, 3];

fn weight() -> Array2<f32> {
    matrix(OUTPUTS, INPUTS, 1)
}

fn x() -> Array2<f32> {
    matrix(ROWS, INPUTS, 5)
}

fn dy() -> Array2<f32> {
    matrix(ROWS, OUTPUTS, 6)
}

fn bias() -> Vec<f32> {
    values(OUTPUTS, 7)
}

fn parameters(module: &str, is_dora: bool, dropout: f64) -> LayerParameters {
    let adapter = adapter(INPUTS, OUTPUTS, is_dora).with_dropout(dropout).unwrap();
    LayerParameters::new(module, adapter).with_trained_bias(bias()).unwrap()
}

/// Runs both passes, with dropout if the adapter has any, and returns `y`.
fn run_passes(parameters: &mut LayerParameters) -> Array2<f32> {
    let has_dropout = parameters.adapter().dropout() > 0.0;
    let weight = weight();
    let (layer, gradients) = parameters.layer_and_gradients(weight.view()).unwrap();
    let scratch = &mut Scratch::new(1);
    let mut saved = vec![0.0; layer.saved_len(ROWS)];
    let mut y = Array2::from_elem((ROWS, OUTPUTS), f32::NAN);
    if has_dropout {
        let mut work = [0.0; ROWS * INPUTS];
        let mut layer = layer.with_dropout(Random::new(1), &KEYS, &mut work).unwrap();
        layer.forward(x().view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
        layer.backward(x().view(), dy().view(), None, &mut saved, gradients, scratch).unwrap();
    } else {
        layer.forward(x().view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
        layer.backward(x().view(), dy().view(), None, &mut saved, gradients, scratch).unwrap();
    }
    y
}

/// The loss whose gradient is `dy`, after one value of the tensor called `name` has changed by `change`.
fn loss_after_change(parameters: &LayerParameters, name: &str, index: usize, change: f32) -> f32 {
    let mut changed = parameters.clone();
    changed.named_tensors().find(|tensor| tensor.name == name).unwrap().values[index] += change;
    (run_passes(&mut changed) * dy()).sum()
}

#[test]
fn a_bias_is_added_last_and_is_not_scaled_by_dora() {
    for is_dora in [false, true] {
        for dropout in [0.0, 0.4] {
            let mut biased = parameters("layer", is_dora, dropout);
            let mut unbiased = LayerParameters::new("layer", biased.adapter().clone());
            assert_eq!(run_passes(&mut biased), run_passes(&mut unbiased) + aview1(&bias()));
        }
    }
}

#[test]
fn each_named_gradient_matches_finite_differences() {
    // DoRA's gradients of A and B treat the rows' lengths as constants, so they are not derivatives of the loss.
    let cases = [(false, &["q.lora_A", "q.lora_B", "q.bias"][..]), (true, &["q.lora_magnitude_vector", "q.bias"])];
    for (is_dora, names) in cases {
        for dropout in [0.0, 0.4] {
            let mut parameters = parameters("q", is_dora, dropout);
            run_passes(&mut parameters);
            for &name in names {
                let gradient = parameters.named_tensors().find(|tensor| tensor.name == name).unwrap().gradient.to_vec();
                // The loss is linear in each single value, so a large change loses no accuracy.
                let slope = |index| {
                    loss_after_change(&parameters, name, index, 0.5) - loss_after_change(&parameters, name, index, -0.5)
                };
                let expected: Vec<f32> = (0..gradient.len()).map(slope).collect();
                assert_relative(name, &gradient, &expected, 1e-4);
            }
        }
    }
}

#[test]
fn gradients_add_up_until_they_are_cleared() {
    let gradients = |parameters: &mut LayerParameters| -> Vec<f32> {
        parameters.named_tensors().flat_map(|tensor| tensor.gradient.to_vec()).collect()
    };
    let mut parameters = parameters("layer", true, 0.0);
    run_passes(&mut parameters);
    let doubled: Vec<f32> = gradients(&mut parameters).iter().map(|value| 2.0 * value).collect();
    run_passes(&mut parameters);
    assert_relative("two passes", &gradients(&mut parameters), &doubled, 1e-6);
    parameters.clear_gradients();
    assert!(gradients(&mut parameters).iter().all(|&value| value == 0.0));
}

#[test]
fn a_step_on_the_named_tensors_is_a_naive_step() {
    // With a huge epsilon and as large a learning rate, Adam's first step subtracts the gradient.
    let mut adam = Adam::new(Settings::default().with_epsilon(1e9).with_learning_rate(1e9)).unwrap();
    let mut layers = [parameters("first", false, 0.0), parameters("second", false, 0.0)];
    for tensor in layers.iter_mut().flat_map(LayerParameters::named_tensors) {
        adam.add(tensor.name, tensor.values.len()).unwrap();
    }
    let before = layers[0].adapter().clone();

    // Only the second layer gets gradients.
    run_passes(&mut layers[1]);
    let tensors = layers.iter_mut().flat_map(LayerParameters::named_tensors);
    let mut updates: Vec<_> = tensors.map(|tensor| Update::new(tensor.name, tensor.values, tensor.gradient)).collect();
    adam.step(&mut updates, None).unwrap();

    let [first, second] = &layers;
    assert_eq!(first.adapter(), &before);
    assert_eq!(first.bias().unwrap(), bias());
    let d_update = naive_product(dy().t(), x().view()) * before.scale(); // [outputs, inputs]
    let a = &before.a() - naive_product(before.b().t(), d_update.view());
    let b = &before.b() - naive_product(d_update.view(), before.a().t());
    assert_close("A", second.adapter().a(), &a, 1e-5);
    assert_close("B", second.adapter().b(), &b, 1e-5);
    assert_close("the bias", second.bias().unwrap(), &(&aview1(&bias()) - dy().sum_axis(Axis(0))), 1e-5);
}

#[test]
fn a_frozen_bias_needs_no_gradient_and_a_misfit_changes_nothing() {
    let weight = weight();
    let bias = bias();
    let adapter = adapter(INPUTS, OUTPUTS, false);
    let unbiased = LoraLinear::new(weight.view(), &adapter).unwrap();
    assert_error(unbiased.with_bias(&bias[1..]), &["the bias", "[5]", "[6]"]);
    assert_error(LayerParameters::new("layer", adapter.clone()).with_trained_bias(vec![0.0; 7]), &["the bias", "[7]"]);

    let biased = unbiased.with_bias(&bias).unwrap();
    let scratch = &mut Scratch::new(1);
    let mut saved = vec![0.0; biased.saved_len(ROWS)];
    biased.save(x().view(), &mut saved, scratch).unwrap();
    let mut backward = |layer: LoraLinear<'_>, gradients: GradientsMut<'_>| {
        layer.backward(x().view(), dy().view(), None, &mut saved, gradients, scratch)
    };
    let mut gradients = adapter.zero_gradients();
    let mut d_bias = [0.0; OUTPUTS];
    assert_error(backward(unbiased, GradientsMut::from(&mut gradients).with_bias(&mut d_bias)), &["no bias"]);
    assert_error(
        backward(biased, GradientsMut::from(&mut gradients).with_bias(&mut d_bias[1..])),
        &["bias's gradient"],
    );
    assert_eq!(gradients, adapter.zero_gradients());
    assert_eq!(d_bias, [0.0; OUTPUTS]);

    backward(biased, GradientsMut::from(&mut gradients)).unwrap();
    assert_ne!(gradients, adapter.zero_gradients());
}
