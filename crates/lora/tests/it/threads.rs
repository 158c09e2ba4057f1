//! A layer that is large enough for every part of its passes to be divided among threads.

use tightfit_lora::ndarray::{Array1, Array2, Axis};
use tightfit_lora::quant::{Output, Random, Scratch};
use tightfit_lora::{Gradients, GradientsMut, LoraLinear};
use tightfit_testkit::{assert_close, matrix, values};

use crate::adapter;

const ROWS: usize = 131;
const INPUTS: usize = 150;
const OUTPUTS: usize = 170;

/// Runs both passes of DoRA with dropout and a bias. Returns `y`, `dx`, and the adapter's and the bias's gradients.
fn both_passes(dy: &Array2<f32>) -> (Array2<f32>, Array2<f32>, Gradients, Vec<f32>) {
    let weight = matrix(OUTPUTS, INPUTS, 1);
    let bias = values(OUTPUTS, 7);
    let x = matrix(ROWS, INPUTS, 5);
    let adapter = adapter(INPUTS, OUTPUTS, true).with_dropout(0.3).unwrap();
    let keys = Vec::from_iter(0..ROWS as u64);
    let mut work = vec![f32::NAN; x.len()];
    let layer = LoraLinear::new(weight.view(), &adapter).unwrap().with_bias(&bias).unwrap();
    let mut layer = layer.with_dropout(Random::new(7), &keys, &mut work).unwrap();

    let scratch = &mut Scratch::default();
    let mut saved = vec![f32::NAN; adapter.saved_len(ROWS)];
    let mut y = dy * f32::NAN;
    layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
    let mut dx = &x * f32::NAN;
    let mut gradients = adapter.zero_gradients();
    let mut d_bias = vec![0.0; OUTPUTS];
    let all_gradients = GradientsMut::from(&mut gradients).with_bias(&mut d_bias);
    layer.backward(x.view(), dy.view(), Some(Output::Set(dx.view_mut())), &mut saved, all_gradients, scratch).unwrap();
    (y, dx, gradients, d_bias)
}

#[test]
fn the_bits_are_the_same_at_any_thread_count() {
    let dy = matrix(ROWS, OUTPUTS, 6);
    let run =
        |threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| both_passes(&dy));
    let alone = run(1);
    let (.., d_bias) = &alone;
    let expected: Array1<f32> = dy.sum_axis(Axis(0));
    assert_close("the bias's gradient", d_bias, &expected, 1e-4);
    for threads in [2, 7, 64] {
        assert!(run(threads) == alone, "{threads} threads");
    }
}
