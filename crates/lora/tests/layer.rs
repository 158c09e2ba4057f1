//! The layer against its definition.

use proptest::prelude::*;
use tightfit_lora::ndarray::{Array2, Axis};
use tightfit_lora::quant::{Code, Format, Output, PackedTensor, Random, Scheme, Scratch};
use tightfit_lora::{Adapter, AdapterView, GradientsMut, LoraLinear};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, naive_product, values};

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn both_passes_and_the_merge_match_the_dense_sum(
        format in prop::sample::select(vec![Format::Bf16, Scheme::new(Code::Nf4).with_double_quant(true).into(), Scheme::new(Code::Int8).into()]),
        rows in 1..40usize, inputs in 1..90usize, outputs in 1..90usize, rank in 1..20usize,
    ) {
        let base = PackedTensor::pack(&matrix(outputs, inputs, 1), format).unwrap();
        let (a, b, scale) = (matrix(rank, inputs, 2), matrix(rank, outputs, 3).reversed_axes(), 1.5 / rank as f32);
        let whole = base.to_array().into_shape_with_order((outputs, inputs)).unwrap() + naive_product(b.view(), a.view()) * scale;
        let adapter = Adapter::from_matrices(a.clone(), b.clone(), 1.5).unwrap();
        let (layer, scratch) = (LoraLinear::new(&base, &adapter).unwrap(), &mut Scratch::default());
        assert_close("merged", &layer.merge(scratch).unwrap(), &whole, 1e-5);

        // Two passes are outstanding at once, and their gradients add up.
        let passes = [4, 6].map(|seed| (matrix(rows, inputs, seed), matrix(rows, outputs, seed + 1)));
        let mut saved = [(); 2].map(|()| vec![f32::NAN; adapter.saved_len(rows)]);
        for ((x, _), saved) in passes.iter().zip(&mut saved) {
            let mut y = Array2::from_elem((rows, outputs), f32::NAN);
            layer.forward(x.view(), Output::Set(y.view_mut()), saved, scratch).unwrap();
            assert_close("y", &y, &naive_product(x.view(), whole.t()), 1e-4);
        }
        let (mut gradients, mut d_whole) = (adapter.zero_gradients(), Array2::zeros(whole.dim()));
        for ((x, dy), saved) in passes.iter().zip(&mut saved) {
            let mut dx = Array2::ones(x.dim());
            layer.backward(x.view(), dy.view(), Some(Output::Add(dx.view_mut())), saved, &mut gradients, scratch).unwrap();
            assert_close("dx", &dx, &(naive_product(dy.view(), whole.view()) + 1.0), 1e-4);
            d_whole += &(naive_product(dy.t(), x.view()) * scale);
        }
        assert_close("dA", gradients.a(), &naive_product(b.t(), d_whole.view()), 1e-4);
        assert_close("dB", gradients.b(), &naive_product(d_whole.view(), a.t()), 1e-4);
    }

    #[test]
    fn dora_matches_the_dense_weight_with_rescaled_rows(
        rows in 1..9usize, inputs in 2..700usize, outputs in 2..300usize, rank in 1..9usize,
    ) {
        let (mut weight, a, mut b) = (matrix(outputs, inputs, 1), matrix(rank, inputs, 2), matrix(outputs, rank, 3));
        [&mut weight, &mut b].into_iter().for_each(|matrix| matrix.row_mut(0).fill(0.0));
        let base = PackedTensor::pack(&weight, Scheme::new(Code::Nf4)).unwrap();
        let sum = base.to_array().into_shape_with_order((outputs, inputs)).unwrap() + naive_product(b.view(), a.view());
        let lengths = sum.map_axis(Axis(1), |row| row.dot(&row).sqrt());
        let (plain, scratch) = (Adapter::from_matrices(a.clone(), b.clone(), rank as f64).unwrap(), &mut Scratch::default());
        assert_relative("start", plain.clone().into_dora(&base, scratch).unwrap().magnitudes().unwrap(), &lengths, 1e-5);

        let (magnitudes, inverses) = (matrix(outputs, 1, 4), lengths.mapv(|length| if length > 0.0 { 1.0 / length } else { 0.0 }));
        let (factors, adapter) = (&magnitudes * &inverses.view().insert_axis(Axis(1)), plain.with_magnitudes(values(outputs, 4)).unwrap());
        let (layer, whole) = (LoraLinear::new(&base, &adapter).unwrap(), &sum * &factors);
        assert_close("merged", &layer.merge(scratch).unwrap(), &whole, 1e-5);

        let (x, dy, mut y, mut dx) = (matrix(rows, inputs, 5), matrix(rows, outputs, 6), Array2::ones((rows, outputs)), Array2::ones((rows, inputs)));
        let (mut saved, mut gradients) = (vec![f32::NAN; adapter.saved_len(rows)], adapter.zero_gradients());
        layer.forward(x.view(), Output::Add(y.view_mut()), &mut saved, scratch).unwrap();
        assert_close("y", &y, &(naive_product(x.view(), whole.t()) + 1.0), 1e-4);
        layer.backward(x.view(), dy.view(), Some(Output::Set(dx.view_mut())), &mut saved, &mut gradients, scratch).unwrap();
        assert_close("dx", &dx, &naive_product(dy.view(), whole.view()), 1e-4);
        let d_whole = naive_product(dy.t(), x.view());
        assert_close("dm", gradients.magnitudes().unwrap(), &((&d_whole * &sum).sum_axis(Axis(1)) * &inverses), 1e-4);
        assert_close("dA", gradients.a(), &naive_product(b.t(), (&d_whole * &factors).view()), 1e-4);
        assert_close("dB", gradients.b(), &naive_product((&d_whole * &factors).view(), a.t()), 1e-4);
    }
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
    let (base, adapter) = (matrix(3, 4, 1), Adapter::from_matrices(matrix(2, 4, 2), matrix(3, 2, 3), 1.0).unwrap());
    assert_error(LoraLinear::new(base.t(), &adapter), &["[3, 4]", "[4, 3]"]);

    let (layer, mut gradients) = (LoraLinear::new(base.view(), &adapter).unwrap(), adapter.zero_gradients());
    let (x, dy, mut dx) = (matrix(5, 4, 4), matrix(5, 3, 5), Array2::zeros((5, 5)));
    let dx = Some(Output::Set(dx.view_mut()));
    assert_error(
        layer.backward(x.view(), dy.view(), dx, &mut [1.0; 10], &mut gradients, &mut Scratch::new(1)),
        &["dx"],
    );
    assert_eq!(gradients, adapter.zero_gradients());
}

#[test]
fn borrowed_matrices_of_any_strides_give_what_an_adapter_does() {
    fn shared_among_threads(_: &(impl Send + Sync)) {}
    let (base, a, b, magnitudes) = (matrix(9, 20, 1), matrix(20, 3, 2), matrix(3, 9, 3), values(9, 4));
    let owned = Adapter::from_matrices(a.t().to_owned(), b.t().to_owned(), 6.0).unwrap();
    let owned = owned.with_magnitudes(magnitudes.clone()).unwrap();
    let view = AdapterView::new(a.t(), b.t(), 2.0).unwrap();
    let run = |adapter: AdapterView<'_>, gradients: GradientsMut<'_>| {
        let (layer, scratch) = (LoraLinear::new(base.view(), adapter).unwrap(), &mut Scratch::default());
        shared_among_threads(&(layer, &gradients, &*scratch));
        let (x, mut y, mut saved) = (matrix(12, 20, 5), Array2::zeros((12, 9)), vec![0.0; layer.saved_len(12)]);
        layer.forward(x.view(), Output::Set(y.view_mut()), &mut saved, scratch).unwrap();
        layer.backward(x.view(), y.view(), None, &mut saved, gradients, scratch).unwrap();
    };
    let (mut expected, mut da, mut db, mut dm) = (owned.zero_gradients(), &a * 0.0, &b * 0.0, [0.0; 9]);
    run((&owned).into(), (&mut expected).into());
    let gradients = GradientsMut::new(da.view_mut().reversed_axes(), db.view_mut().reversed_axes(), Some(&mut dm));
    run(view.with_magnitudes(&magnitudes).unwrap(), gradients);
    assert_relative(
        "gradients",
        da.t().iter().chain(db.t()).chain(&dm),
        &Vec::from_iter(expected.tensors().flatten().copied()),
        1e-6,
    );
    assert_error(AdapterView::new(a.t(), b.view(), 1.0), &["B has shape [3, 9]"]);
    assert_error(view.with_magnitudes(&[1.0]), &["magnitudes"]);
}
