//! The layer against its definition.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tightfit_lora::ndarray::{Array2, Axis};
use tightfit_lora::quant::{Code, Format, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, AdapterView, GradientsMut, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, naive_product, values};

use crate::dequantized;

fn seeded_cases() -> ProptestConfig {
    ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

fn formats() -> impl Strategy<Value = Format> {
    let nf4 = Scheme::new(Code::Nf4).with_double_quant(true);
    prop::sample::select(vec![Format::Bf16, nf4.into(), Scheme::new(Code::Int8).into()])
}

proptest! {
    #![proptest_config(seeded_cases())]

    #[test]
    fn both_passes_and_the_merge_match_the_dense_sum(
        format in formats(), rows in 1..40usize, inputs in 1..90usize, outputs in 1..90usize, rank in 1..20usize,
    ) {
        check_lora(format, rows, inputs, outputs, rank);
    }

    #[test]
    fn dora_matches_the_dense_weight_with_rescaled_rows(
        rows in 1..9usize, inputs in 2..700usize, outputs in 2..300usize, rank in 1..9usize,
    ) {
        check_dora(rows, inputs, outputs, rank);
    }
}

/// The buffers of one forward pass and its backward pass.
struct Pass {
    x: Array2<f32>,
    dy: Array2<f32>,
    saved: Vec<f32>,
}

fn check_lora(format: Format, rows: usize, inputs: usize, outputs: usize, rank: usize) {
    let base = PackedTensor::pack(&matrix(outputs, inputs, 1), format).unwrap();
    let a = matrix(rank, inputs, 2);
    let b = matrix(rank, outputs, 3).reversed_axes();
    let scale = 1.5 / rank as f32;
    let merged = dequantized(&base) + naive_product(b.view(), a.view()) * scale; // [outputs, inputs]

    let adapter = Adapter::from_matrices(a.clone(), b.clone(), 1.5).unwrap();
    let layer = LoraLinear::new(&base, &adapter).unwrap();
    let scratch = &mut Scratch::default();
    assert_close("merged", &layer.merge(scratch).unwrap(), &merged, 1e-5);

    // Two passes are outstanding at once, and their gradients add up.
    let new_pass = |seed| Pass {
        x: matrix(rows, inputs, seed),
        dy: matrix(rows, outputs, seed + 1),
        saved: vec![f32::NAN; adapter.saved_len(rows)],
    };
    let mut passes = [new_pass(4), new_pass(6)];
    for Pass { x, saved, .. } in &mut passes {
        let mut y = Array2::from_elem((rows, outputs), f32::NAN);
        layer.forward(x.view(), Output::Set(y.view_mut()), saved, scratch).unwrap();
        assert_close("y", &y, &naive_product(x.view(), merged.t()), 1e-4);
    }
    let mut gradients = adapter.zero_gradients();
    let mut d_update = Array2::zeros(merged.dim());
    for Pass { x, dy, saved } in &mut passes {
        let mut dx = Array2::ones(x.dim());
        layer.backward(x.view(), dy.view(), Some(Output::Add(dx.view_mut())), saved, &mut gradients, scratch).unwrap();
        assert_close("dx", &dx, &(naive_product(dy.view(), merged.view()) + 1.0), 1e-4);
        d_update += &(naive_product(dy.t(), x.view()) * scale);
    }
    assert_close("dA", gradients.a(), &naive_product(b.t(), d_update.view()), 1e-4);
    assert_close("dB", gradients.b(), &naive_product(d_update.view(), a.t()), 1e-4);
}

fn check_dora(rows: usize, inputs: usize, outputs: usize, rank: usize) {
    let mut weight = matrix(outputs, inputs, 1);
    let a = matrix(rank, inputs, 2);
    let mut b = matrix(outputs, rank, 3);
    // The first row of the sum is zero, and so has no direction.
    weight.row_mut(0).fill(0.0);
    b.row_mut(0).fill(0.0);
    let base = PackedTensor::pack(&weight, Scheme::new(Code::Nf4)).unwrap();
    let sum = dequantized(&base) + naive_product(b.view(), a.view()); // [outputs, inputs]
    let lengths = sum.map_axis(Axis(1), |row| row.dot(&row).sqrt()); // [outputs]

    let plain = Adapter::from_matrices(a.clone(), b.clone(), rank as f64).unwrap();
    let scratch = &mut Scratch::default();
    assert_relative("start", plain.clone().into_dora(&base, scratch).unwrap().magnitudes().unwrap(), &lengths, 1e-5);

    let inverse_lengths = lengths.mapv(|length| if length > 0.0 { 1.0 / length } else { 0.0 });
    let factors = matrix(outputs, 1, 4) * inverse_lengths.view().insert_axis(Axis(1)); // [outputs, 1]
    let merged = &sum * &factors;
    let adapter = plain.with_magnitudes(values(outputs, 4)).unwrap();
    let layer = LoraLinear::new(&base, &adapter).unwrap();
    assert_close("merged", &layer.merge(scratch).unwrap(), &merged, 1e-5);

    let x = matrix(rows, inputs, 5);
    let mut y = Array2::ones((rows, outputs));
    let mut saved = vec![f32::NAN; adapter.saved_len(rows)];
    layer.forward(x.view(), Output::Add(y.view_mut()), &mut saved, scratch).unwrap();
    assert_close("y", &y, &(naive_product(x.view(), merged.t()) + 1.0), 1e-4);

    let dy = matrix(rows, outputs, 6);
    let mut dx = Array2::ones((rows, inputs));
    let mut gradients = adapter.zero_gradients();
    layer.backward(x.view(), dy.view(), Some(Output::Set(dx.view_mut())), &mut saved, &mut gradients, scratch).unwrap();
    assert_close("dx", &dx, &naive_product(dy.view(), merged.view()), 1e-4);
    let d_merged = naive_product(dy.t(), x.view()); // [outputs, inputs]
    let d_magnitudes = (&d_merged * &sum).sum_axis(Axis(1)) * &inverse_lengths;
    let d_sum = &d_merged * &factors;
    assert_close("d_magnitudes", gradients.magnitudes().unwrap(), &d_magnitudes, 1e-4);
    assert_close("dA", gradients.a(), &naive_product(b.t(), d_sum.view()), 1e-4);
    assert_close("dB", gradients.b(), &naive_product(d_sum.view(), a.t()), 1e-4);
}

#[test]
fn a_new_adapter_starts_as_peft_starts_one() {
    let adapter = Adapter::new(400, 7, 8, 16.0, Random::new(3)).unwrap();
    assert!(adapter.b().iter().all(|&value| value == 0.0));
    assert!(adapter.a().iter().all(|value| value.abs() <= 0.05));
    assert!((adapter.a().std(0.0) - 0.05 / 3f32.sqrt()).abs() < 1e-3);
    assert_eq!(adapter.tensors().map(size_of_val).sum::<usize>(), Adapter::footprint(400, 7, 8).unwrap());
}

#[test]
fn bad_shapes_and_settings_are_refused_before_anything_changes() {
    assert_error(Adapter::new(4, 4, 0, 1.0, Random::new(0)), &["rank", "at least 1"]);
    assert_error(Adapter::new(4, 4, 2, f64::NAN, Random::new(0)), &["alpha"]);
    assert_error(Adapter::new(usize::MAX, 4, 2, 1.0, Random::new(0)), &["overflows"]);
    let base = matrix(3, 4, 1);
    let adapter = Adapter::from_matrices(matrix(2, 4, 2), matrix(3, 2, 3), 1.0).unwrap();
    assert_error(LoraLinear::new(base.t(), &adapter), &["[3, 4]", "[4, 3]"]);

    let layer = LoraLinear::new(base.view(), &adapter).unwrap();
    let x = matrix(5, 4, 4);
    let dy = matrix(5, 3, 5);
    let mut too_wide = Array2::zeros((5, 5));
    let dx = Some(Output::Set(too_wide.view_mut()));
    let mut gradients = adapter.zero_gradients();
    let result = layer.backward(x.view(), dy.view(), dx, &mut [1.0; 10], &mut gradients, &mut Scratch::new(1));
    assert_error(result, &["dx"]);
    assert_eq!(gradients, adapter.zero_gradients());
}

#[test]
fn borrowed_matrices_of_any_strides_give_what_an_adapter_does() {
    fn shared_among_threads(_: &(impl Send + Sync)) {}
    let base = matrix(9, 20, 1);
    let run = |adapter: AdapterView<'_>, gradients: GradientsMut<'_>| {
        let layer = LoraLinear::new(base.view(), adapter).unwrap();
        let scratch = &mut Scratch::default();
        shared_among_threads(&(layer, &gradients, &*scratch));
        let x = matrix(12, 20, 5);
        let mut y = Array2::zeros((12, 9));
        let mut saved = vec![0.0; layer.saved_len(12)];
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
        layer.backward(x.view(), y.view(), None, &mut saved, gradients, scratch).unwrap();
    };

    // The matrices and their gradients are stored transposed.
    let a = matrix(20, 3, 2);
    let b = matrix(3, 9, 3);
    let magnitudes = values(9, 4);
    let mut da = Array2::zeros(a.dim());
    let mut db = Array2::zeros(b.dim());
    let mut d_magnitudes = [0.0; 9];
    let view = AdapterView::new(a.t(), b.t(), 2.0).unwrap();
    let gradients =
        GradientsMut::new(da.view_mut().reversed_axes(), db.view_mut().reversed_axes(), Some(&mut d_magnitudes));
    run(view.with_magnitudes(&magnitudes).unwrap(), gradients);

    let owned = Adapter::from_matrices(a.t().to_owned(), b.t().to_owned(), 6.0).unwrap();
    let owned = owned.with_magnitudes(magnitudes.clone()).unwrap();
    let mut expected = owned.zero_gradients();
    run(AdapterView::from(&owned), GradientsMut::from(&mut expected));
    let actual = da.t().into_iter().chain(db.t()).chain(&d_magnitudes);
    assert_relative("gradients", actual, expected.tensors().flatten(), 1e-6);

    assert_error(AdapterView::new(a.t(), b.view(), 1.0), &["B has shape [3, 9]"]);
    assert_error(view.with_magnitudes(&[1.0]), &["magnitudes"]);
}
