//! Dropout, merging, LoftQ and shared bases, each against its definition.

use tightfit_lora::ndarray::{Array2, Axis, array};
use tightfit_lora::quant::{Code, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, matrix, naive_product, values};

fn adapter(inputs: usize, outputs: usize, is_dora: bool) -> Adapter {
    let plain = Adapter::from_matrices(matrix(3, inputs, 2), matrix(outputs, 3, 3), 1.5).unwrap();
    if is_dora { plain.with_magnitudes(values(outputs, 4)).unwrap() } else { plain }
}

fn forward(layer: LoraLinear<'_>, adapter: &Adapter, x: &Array2<f32>) -> Array2<f32> {
    let (mut y, mut saved) = (Array2::zeros((x.nrows(), adapter.b().nrows())), vec![0.0; adapter.saved_len(x.nrows())]);
    layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, &mut Scratch::new(2)).unwrap();
    y
}

/// The masks themselves: what a layer with no base and `B·A = I` makes of ones.
fn masks(keys: &[u64], width: usize, rate: f64) -> Array2<f32> {
    let identity = Adapter::from_matrices(Array2::eye(width), Array2::eye(width), width as f64).unwrap();
    let (identity, base) = (identity.with_dropout(rate).unwrap(), Array2::zeros((width, width)));
    let (ones, mut work) = (Array2::ones((keys.len(), width)), vec![0.0; keys.len() * width]);
    let (mut y, mut saved) = (ones.clone(), vec![0.0; identity.saved_len(keys.len())]);
    let mut layer =
        LoraLinear::new(base.view(), &identity).unwrap().with_dropout(Random::new(7), keys, &mut work).unwrap();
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
    let (keys, weight, x, dy) = (Vec::from_iter(0..37), matrix(21, 45, 1), matrix(37, 45, 5), matrix(37, 21, 6));
    let (mask, scratch) = (masks(&keys, 45, 0.3), &mut Scratch::new(2));
    for is_dora in [false, true] {
        let adapter = adapter(45, 21, is_dora).with_dropout(0.3).unwrap();
        let sum = &weight + naive_product(adapter.b(), adapter.a()) * 0.5;
        let inverses = sum.map_axis(Axis(1), |row| row.dot(&row).sqrt().recip()).insert_axis(Axis(1));
        let factors = if is_dora { matrix(21, 1, 4) * &inverses } else { Array2::ones((21, 1)) };
        let (change, kept) = (&sum * &factors - &weight, &x * &mask);

        let (mut y, mut dx, mut work) = (dy.clone(), x.clone(), vec![f32::NAN; x.len()]);
        let (mut saved, mut gradients) = (vec![f32::NAN; adapter.saved_len(37)], adapter.zero_gradients());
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
            assert_close("dm", d_magnitudes, &(d_change * sum * inverses).sum_axis(Axis(1)), 1e-4);
        }
    }
}

#[test]
fn merging_in_place_and_unmerging_work_on_transposed_weights() {
    let scratch = &mut Scratch::new(2);
    for (inputs, outputs, is_dora) in [(2, 2, true), (2, 3, true), (40, 17, true), (40, 17, false)] {
        let (adapter, original, x) =
            (adapter(inputs, outputs, is_dora), matrix(inputs, outputs, 1), matrix(4, inputs, 5));
        let expected = forward(LoraLinear::new(original.t(), &adapter).unwrap(), &adapter, &x);
        let mut weight = original.clone();
        let merged = adapter.merge_into(weight.view_mut().reversed_axes(), scratch).unwrap();
        assert_close("merged", &naive_product(x.view(), weight.view()), &expected, 1e-5);
        merged.unmerge(weight.view_mut().reversed_axes(), scratch).unwrap();
        assert_close("unmerged", &weight, &original, 1e-5);
    }
    let (lossy, mut weight) = (adapter(2, 2, false).with_magnitudes(vec![1.0, 0.0]).unwrap(), matrix(2, 2, 1));
    assert_error(
        lossy.merge_into(weight.view_mut(), scratch).unwrap().unmerge(weight.view_mut(), scratch),
        &["magnitude"],
    );
}

#[test]
fn dora_starts_as_its_base_even_with_a_row_of_zeros() {
    let (weight, x, scratch) = (array![[0.0, 0.0], [1.0, 2.0]], matrix(3, 2, 1), &mut Scratch::new(1));
    let adapter = Adapter::new(2, 2, 1, 1.0, Random::new(0)).unwrap().into_dora(weight.view(), scratch).unwrap();
    let y = forward(LoraLinear::new(weight.view(), &adapter).unwrap(), &adapter, &x);
    assert_close("y", &y, &naive_product(x.view(), weight.t()), 1e-6);
}

#[test]
fn adapters_share_a_base_and_cached_lengths_last_until_a_change() {
    let (base, x) = (PackedTensor::pack(&matrix(9, 64, 1), Scheme::new(Code::Nf4)).unwrap(), matrix(2, 64, 5));
    let run = |adapter: &Adapter| forward(LoraLinear::new(&base, adapter).unwrap(), adapter, &x);
    let [mut plain, mut cached] = [(); 2].map(|()| adapter(64, 9, true));
    cached.cache_lengths(&base, &mut Scratch::new(1)).unwrap();
    assert!(run(&cached) == run(&plain) && run(&plain) != run(&adapter(64, 9, false)));
    [&mut plain, &mut cached].into_iter().for_each(|adapter| adapter.tensors_mut().next().unwrap().fill(0.3));
    assert_eq!(run(&cached), run(&plain));
}

#[test]
fn loftq_corrects_the_error_at_any_alpha() {
    let (scratch, size) = (&mut Scratch::new(2), |error: Array2<f32>| error.pow2().sum().sqrt());
    let mut remaining = |original: &Array2<f32>, quantized: &Array2<f32>, rank, alpha| {
        let adapter = Adapter::new(original.ncols(), original.nrows(), rank, alpha, Random::new(0)).unwrap();
        let adapter = adapter.into_loftq(original.view().into(), quantized.view().into(), scratch).unwrap();
        assert!(adapter.a().outer_iter().all(|row| row.dot(&row) > 0.0));
        size(LoraLinear::new(quantized.view(), &adapter).unwrap().merge(scratch).unwrap() - original)
    };
    let original = matrix(8, 8, 1);
    let quantized = PackedTensor::pack(&original, Scheme::new(Code::Nf4)).unwrap().to_array();
    let quantized = quantized.into_shape_with_order((8, 8)).unwrap();
    for alpha in [0.5, 2.0, 8.0] {
        assert!(remaining(&original, &quantized, 2, alpha) < 0.8 * size(&original - &quantized));
    }
    assert!(remaining(&original, &quantized, 12, 8.0) < 1e-5 && remaining(&original, &original, 2, 8.0) == 0.0);
    // An error of rank 3 beside a little noise: the best correction leaves no more than the noise.
    let (base, noise) = (matrix(50, 70, 2), matrix(50, 70, 3) * 0.01);
    let original = &base + &noise + naive_product(matrix(50, 3, 4).view(), matrix(3, 70, 5).view());
    assert!(remaining(&original, &base, 3, 16.0) <= size(noise));
}
