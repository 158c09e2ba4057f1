//! Outliers, the largest floats, and sizes that no machine holds.

use tightfit_quant_core::ndarray::{Array2, s};
use tightfit_quant_core::{Calibration, Code, Error, Format, Grouping, PackedTensor, Part, Quantizer, Random, Scheme};
use tightfit_testkit::assert_error;

use crate::{NF4, schemes};

fn weights(rows: usize, columns: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, columns), |(row, column)| 0.02 * Random::new(row as u64).normal(column as u64))
}

/// Packs `original`, and returns the relative error of its rows from `first` on.
fn error_from(first: usize, original: &Array2<f32>, scheme: Scheme) -> f32 {
    let decoded = PackedTensor::pack(original, scheme).unwrap().to_array();
    let rows = original.slice(s![first.., ..]);
    ((&decoded.slice(s![first.., ..]) - &rows).pow2().sum() / rows.pow2().sum()).sqrt()
}

#[test]
fn outliers_do_not_ruin_the_other_rows_under_double_quantization() {
    for (side, outliers, size) in [(64, 1, 100.0), (64, 1, -30.0), (64, 20, 100.0), (256, 3, 100.0), (512, 1, 1e3)] {
        let mut original = weights(side, side);
        original.slice_mut(s![..outliers, 5]).fill(size);
        for code in [Code::Nf4, Code::Fp4, Code::Int4] {
            let scheme = Scheme::new(code).with_grouping(Grouping::Block(64));
            let plain = error_from(outliers, &original, scheme.with_double_quant(false));
            let nested = error_from(outliers, &original, scheme.with_double_quant(true));
            assert!(nested < 1.25 * plain, "{code}, {outliers} of {size} in {side} rows: {nested} against {plain}");
        }
    }
}

#[test]
fn ordinary_weights_keep_the_mean_as_their_offset() {
    let uneven_rows = Array2::from_shape_fn((128, 1), |(row, _)| (0.5 * Random::new(9).normal(row as u64)).exp());
    let mut with_empty_rows = weights(128, 256);
    with_empty_rows.slice_mut(s![..40, ..]).fill(0.0);
    with_empty_rows.slice_mut(s![40..50, ..]).mapv_inplace(|value| value * 1e-6);
    let mut with_outlier = weights(128, 256);
    with_outlier[[3, 3]] = 1.0;
    for original in [weights(64, 64), weights(128, 256) * uneven_rows, with_empty_rows, with_outlier] {
        let blocks = original.as_slice().unwrap().chunks(64);
        let scales = blocks.map(|block| block.iter().fold(0.0, |high, value| f64::max(high, value.abs().into())));
        let mean = (scales.sum::<f64>() / (original.len() / 64) as f64) as f32;
        let packed = PackedTensor::pack(&original, NF4.with_double_quant(true)).unwrap();
        assert_eq!(packed.part(Part::NestedOffset), mean.to_le_bytes());
    }
}

#[test]
fn the_largest_floats_come_back_finite_and_close() {
    const MAX: f32 = f32::MAX;
    let ends = [[MAX, 0.0], [-MAX, 0.0], [MAX, -MAX], [MAX, MAX], [-MAX, -MAX], [MAX, -0.3 * MAX], [2e38, -2e38]];
    for scheme in schemes() {
        for [one, other] in ends {
            // The blocks' scales differ, so that double quantization has to round them.
            let block = |share: f32| (0..64).map(move |at| share * if at % 2 == 0 { one } else { other });
            let original: Vec<f32> = [1.0, 0.999, 0.99, 0.9, 0.5].into_iter().flat_map(block).collect();
            let packed = PackedTensor::pack(&original, scheme).unwrap();
            let allowed = if scheme.code() == Code::Int8 { 0.02 } else { 0.15 };
            for (decoded, value) in packed.to_array().iter().zip(&original) {
                assert!((decoded / MAX - value / MAX).abs() < allowed, "{scheme:?}: {value} is {decoded}");
            }
        }
    }
}

#[test]
fn stored_codes_that_would_decode_to_infinity_are_refused() {
    let scale = (f32::MAX / 100.0).to_le_bytes();
    let load = |code: i8| {
        let parts = [(Part::Codes, vec![1, code as u8]), (Part::Scales, scale.to_vec())];
        PackedTensor::from_parts(&[1, 2], Scheme::new(Code::Int8), parts)
    };
    assert!(load(99).unwrap().to_array().iter().all(|value| value.is_finite()));
    assert_error(load(127), &["entry 0", "scales"]);
    assert_error(load(-128), &["entry 0", "scales"]);
}

#[test]
fn memory_that_no_machine_has_is_an_error() {
    assert_error(Calibration::new(1 << 28), &["cannot be allocated"]);
    for quantizer in [Quantizer::new(NF4), Quantizer::new(Format::F32)] {
        assert_error(quantizer.pack_with(&[1 << 57], |_, _| Ok::<(), Error>(())), &["cannot be allocated"]);
    }
}
