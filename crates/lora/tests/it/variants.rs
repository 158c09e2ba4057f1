//! Dropout, merging, LoftQ and shared bases, each against its definition.

use tightfit_lora::ndarray::{Array2, Axis, array};
use tightfit_lora::quant::{Code, Matrix, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, matrix, naive_product};

use crate::{adapter, dequantized};

fn forward<'a>(base: impl Into<Matrix<'a>>, adapter: &'a Adapter, x: &Array2<f32>) -> Array2<f32> {
    let layer = LoraLinear::new(base, adapter).unwrap();
    let mut y = Array2::zeros((x.nrows(), adapter.b().nrows()));
    let mut saved = vec![0.0; layer.saved_len(x.nrows())];
    layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, &mut Scratch::new(2)).unwrap();
    y
}

/// The masks themselves: what a layer with no base and `B·A = I` makes of ones.
fn masks(keys: &[u64], width: usize, rate: f64) -> Array2<f32> {
    let base = Array2::zeros((width, width));
    let identity = Adapter::from_matrices(Array2::eye(width), Array2::eye(width), width as f64).unwrap();
    let identity = identity.with_dropout(rate).unwrap();
    let mut work = vec![0.0; keys.len() * width];
    let layer = LoraLinear::new(base.view(), &identity).unwrap();
    let mut layer = layer.with_dropout(Random::new(7), keys, &mut work).unwrap();

    let ones = Array2::ones((keys.len(), width));
    let mut y = ones.clone();
    let mut saved = vec![0.0; identity.saved_len(keys.len())];
    layer.forward(ones.view(), Output::Set(y.view_mut()), &mut saved, &mut Scratch::new(2)).unwrap();
    y
}

#[test]
fn masks_drop_their_share_and_follow_their_keys() {
    let all = masks(&Vec::from_iter(0..400), 100, 0.25);
    assert!(all.iter().all(|&value| value == 0.0 || value == 1.0 / 0.75));
    assert!((all.mean().unwrap() - 1.0).abs() < 0.01);
    assert!(all.mean_axis(Axis(0)).unwrap().iter().all(|mean| (mean - 1.0).abs() < 0.12));
    assert_eq!(masks(&[300, 5], 100, 0.25), all.select(Axis(0), &[300, 5]));
    assert_error(adapter(2, 2, false).with_dropout(1.0), &["dropout"]);
}

#[test]
fn dropout_matches_pefts_formula_in_both_passes() {
    const ROWS: usize = 37;
    const INPUTS: usize = 45;
    const OUTPUTS: usize = 21;
    let keys = Vec::from_iter(0..ROWS as u64);
    let weight = matrix(OUTPUTS, INPUTS, 1);
    let x = matrix(ROWS, INPUTS, 5);
    let dy = matrix(ROWS, OUTPUTS, 6);
    let mask = masks(&keys, INPUTS, 0.3);
    let kept = &x * &mask;
    let scratch = &mut Scratch::new(2);
    for is_dora in [false, true] {
        let adapter = adapter(INPUTS, OUTPUTS, is_dora).with_dropout(0.3).unwrap();
        // In PEFT the weight sees all of `x`, and the adapter's whole change to the weight sees what is kept.
        let sum = &weight + naive_product(adapter.b(), adapter.a()) * 0.5; // [outputs, inputs]
        let inverses = sum.map_axis(Axis(1), |row| row.dot(&row).sqrt().recip()).insert_axis(Axis(1)); // [outputs, 1]
        let factors = if is_dora { matrix(OUTPUTS, 1, 4) * &inverses } else { Array2::ones((OUTPUTS, 1)) };
        let change = &sum * &factors - &weight;

        let mut y = Array2::ones(dy.dim());
        let mut dx = Array2::ones(x.dim());
        let mut work = vec![f32::NAN; x.len()];
        let mut saved = vec![f32::NAN; adapter.saved_len(ROWS)];
        let mut gradients = adapter.zero_gradients();
        let layer = LoraLinear::new(weight.view(), &adapter).unwrap();
        let mut layer = layer.with_dropout(Random::new(7), &keys, &mut work).unwrap();
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
        assert_close("y", &y, &(naive_product(x.view(), weight.t()) + naive_product(kept.view(), change.t())), 1e-4);

        let out = Some(Output::Set(dx.view_mut()));
        layer.backward(x.view(), dy.view(), out, &mut saved, &mut gradients, scratch).unwrap();
        let through_change = naive_product(dy.view(), change.view()) * &mask;
        assert_close("dx", &dx, &(naive_product(dy.view(), weight.view()) + through_change), 1e-4);
        let d_change = naive_product(dy.t(), kept.view());
        let d_update = &d_change * &factors * 0.5;
        assert_close("dA", gradients.a(), &naive_product(adapter.b().t(), d_update.view()), 1e-4);
        assert_close("dB", gradients.b(), &naive_product(d_update.view(), adapter.a().t()), 1e-4);
        if let Some(d_magnitudes) = gradients.magnitudes() {
            assert_close("d_magnitudes", d_magnitudes, &(d_change * sum * inverses).sum_axis(Axis(1)), 1e-4);
        }
    }
}

#[test]
fn merging_in_place_and_unmerging_work_on_transposed_weights() {
    let scratch = &mut Scratch::new(2);
    for (inputs, outputs, is_dora) in [(2, 2, true), (2, 3, true), (40, 17, true), (40, 17, false)] {
        let adapter = adapter(inputs, outputs, is_dora);
        let original = matrix(inputs, outputs, 1);
        let x = matrix(4, inputs, 5);
        let expected = forward(original.t(), &adapter, &x);
        let mut weight = original.clone();
        let merged = adapter.merge_into(weight.view_mut().reversed_axes(), scratch).unwrap();
        assert_close("merged", &naive_product(x.view(), weight.view()), &expected, 1e-5);
        merged.unmerge(weight.view_mut().reversed_axes(), scratch).unwrap();
        assert_close("unmerged", &weight, &original, 1e-5);
    }
}

#[test]
fn a_row_that_dora_erased_cannot_be_unmerged() {
    let scratch = &mut Scratch::new(2);
    let adapter = adapter(2, 2, false).with_magnitudes(vec![1.0, 0.0]).unwrap();
    let mut weight = matrix(2, 2, 1);
    let merged = adapter.merge_into(weight.view_mut(), scratch).unwrap();
    assert_error(merged.unmerge(weight.view_mut(), scratch), &["magnitude"]);
}

#[test]
fn dora_starts_as_its_base_even_with_a_row_of_zeros() {
    let weight = array![[0.0, 0.0], [1.0, 2.0]];
    let x = matrix(3, 2, 1);
    let adapter = Adapter::new(2, 2, 1, 1.0, Random::new(0)).unwrap();
    let adapter = adapter.into_dora(weight.view(), &mut Scratch::new(1)).unwrap();
    assert_close("y", &forward(weight.view(), &adapter, &x), &naive_product(x.view(), weight.t()), 1e-6);
}

#[test]
fn adapters_share_a_base_and_cached_lengths_last_until_a_change() {
    let base = PackedTensor::pack(&matrix(9, 64, 1), Scheme::new(Code::Nf4)).unwrap();
    let run = |adapter: &Adapter| forward(&base, adapter, &matrix(2, 64, 5));
    let mut uncached = adapter(64, 9, true);
    let mut cached = uncached.clone();
    cached.cache_lengths(&base, &mut Scratch::new(1)).unwrap();
    assert_eq!(run(&cached), run(&uncached));
    assert_ne!(run(&uncached), run(&adapter(64, 9, false)));

    for adapter in [&mut uncached, &mut cached] {
        adapter.tensors_mut().next().unwrap().fill(0.3);
    }
    assert_eq!(run(&cached), run(&uncached));
}

fn norm(matrix: Array2<f32>) -> f32 {
    matrix.pow2().sum().sqrt()
}

/// The norm of the error that is left once a LoftQ adapter is merged into `quantized`.
fn error_after_loftq(original: &Array2<f32>, quantized: &Array2<f32>, rank: usize, alpha: f64) -> f32 {
    let scratch = &mut Scratch::new(2);
    let adapter = Adapter::new(original.ncols(), original.nrows(), rank, alpha, Random::new(0)).unwrap();
    let adapter = adapter.into_loftq(original.view().into(), quantized.view().into(), scratch).unwrap();
    assert!(adapter.a().outer_iter().all(|row| row.dot(&row) > 0.0), "a row of zeros in A could never learn");
    let merged = LoraLinear::new(quantized.view(), &adapter).unwrap().merge(scratch).unwrap();
    norm(merged - original)
}

#[test]
fn loftq_corrects_the_error_at_any_alpha() {
    let original = matrix(8, 8, 1);
    let quantized = dequantized(&PackedTensor::pack(&original, Scheme::new(Code::Nf4)).unwrap());
    for alpha in [0.5, 2.0, 8.0] {
        assert!(error_after_loftq(&original, &quantized, 2, alpha) < 0.8 * norm(&original - &quantized));
    }
    assert!(error_after_loftq(&original, &quantized, 12, 8.0) < 1e-5);
    assert_eq!(error_after_loftq(&original, &original, 2, 8.0), 0.0);
}

#[test]
fn loftq_leaves_no_more_than_the_noise_beside_an_error_of_its_rank() {
    let base = matrix(50, 70, 2);
    let noise = matrix(50, 70, 3) * 0.01;
    let original = &base + &noise + naive_product(matrix(50, 3, 4).view(), matrix(3, 70, 5).view());
    assert!(error_after_loftq(&original, &base, 3, 16.0) <= norm(noise));
}
