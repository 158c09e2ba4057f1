//! Packing that keeps a layer's outputs close.

use tightfit_quant_core::ndarray::{Array2, ArrayView2, s};
use tightfit_quant_core::{Calibration, Code, Format, Grouping, PackedTensor, Quantizer, Scheme, Scratch};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, naive_product};

use crate::{NF4, schemes};

const INPUTS: usize = 203;

/// Correlated columns of very different sizes, as a real layer's inputs have.
fn inputs(rows: usize, seed: u64) -> Array2<f32> {
    let shared = naive_product(matrix(rows, 20, seed).view(), matrix(20, INPUTS, 1).view());
    (shared + matrix(rows, INPUTS, seed + 1) * 0.5) * (matrix(1, INPUTS, 2) * 1.5).exp()
}

fn observed(x: &Array2<f32>) -> Calibration {
    let mut calibration = Calibration::new(x.ncols()).unwrap();
    for batch in [x.slice(s![..100, ..]), x.slice(s![100.., ..])] {
        calibration.observe(batch, &mut Scratch::default()).unwrap();
    }
    calibration
}

fn dense(tensor: &PackedTensor<'_>) -> Array2<f32> {
    tensor.to_array().into_dimensionality().unwrap()
}

fn calibrated(
    scheme: Scheme,
    weight: &Array2<f32>,
    calibration: &Calibration,
    drift: Option<ArrayView2<'_, f32>>,
) -> PackedTensor<'static> {
    Quantizer::new(scheme).pack_calibrated(weight.view(), calibration, drift, &mut Scratch::default()).unwrap()
}

#[test]
fn every_format_halves_its_output_error_on_new_inputs_in_the_same_bytes() {
    let weight = matrix(70, INPUTS, 3);
    let calibration = observed(&inputs(1000, 10));
    let unseen = inputs(200, 20);
    let error =
        |tensor: &PackedTensor<'_>| naive_product(unseen.view(), (dense(tensor) - &weight).t()).pow2().sum().sqrt();
    let others = [NF4.with_grouping(Grouping::Tensor), Scheme::new(Code::Int8)];
    for scheme in schemes().into_iter().chain(others) {
        let plain = PackedTensor::pack(&weight, scheme).unwrap();
        let fitted = calibrated(scheme, &weight, &calibration, None);
        assert_eq!(fitted.format(), plain.format());
        assert_eq!(fitted.bytes(), plain.bytes());
        assert!(error(&fitted) < 0.5 * error(&plain), "{scheme:?}: {} against {}", error(&fitted), error(&plain));
    }
}

#[test]
fn drift_moves_the_weight_to_the_damped_least_squares_solution() {
    let x = inputs(300, 10);
    let weight = matrix(70, INPUTS, 3);
    let output_errors = matrix(300, 70, 4) * 50.0;
    let drift = naive_product(output_errors.t(), x.view());
    // With one value to a block, rounding loses nothing.
    let exact = Scheme::new(Code::Int8).with_grouping(Grouping::Block(1));
    let change = dense(&calibrated(exact, &weight, &observed(&x), Some(drift.view()))) - &weight;
    let gram = naive_product(x.t(), x.view());
    let damped = &gram + Array2::<f32>::eye(INPUTS) * 0.05 * gram.diag().mean().unwrap();
    assert_relative("normal equations", &naive_product(change.view(), damped.view()), &drift, 1e-4);
}

#[test]
fn dead_inputs_zero_blocks_and_no_samples_are_harmless() {
    let mut x = inputs(150, 10);
    x.column_mut(5).fill(0.0);
    let mut weight = matrix(3, INPUTS, 3);
    weight.slice_mut(s![0, ..64]).fill(0.0);
    for calibration in [observed(&x), Calibration::new(INPUTS).unwrap()] {
        let decoded = dense(&calibrated(NF4, &weight, &calibration, None));
        assert_close("zeros", decoded.slice(s![0, ..64]), &[0.0; 64], 0.0);
        assert!((decoded - &weight).pow2().mean().unwrap().sqrt() < 0.15);
    }
}

#[test]
fn bad_samples_and_shapes_are_refused() {
    let mut calibration = Calibration::new(4).unwrap();
    let scratch = &mut Scratch::default();
    let weight = matrix(2, 4, 1);
    assert_error(calibration.observe(matrix(2, 3, 1).view(), scratch), &["samples", "[2, 3]"]);
    assert_error(calibration.observe((&weight / 0.0).view(), scratch), &["[0, 0]", "inf"]);
    assert_error(Quantizer::new(NF4).pack_calibrated(weight.t(), &calibration, None, scratch), &["weight", "[4, 2]"]);
    let to_floats = Quantizer::new(Format::F16);
    assert_error(to_floats.pack_calibrated(weight.view(), &calibration, None, scratch), &["quantized"]);
    calibration.observe((&weight * 1e30).view(), scratch).unwrap();
    assert_error(Quantizer::new(NF4).pack_calibrated(weight.view(), &calibration, None, scratch), &["overflow"]);
    assert_error(Calibration::new(usize::MAX), &["overflows"]);
}
