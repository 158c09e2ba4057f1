//! Products in int8 and bf16, and the orders of summing that keep rows apart.

use proptest::prelude::*;
use tightfit_quant_core::half::bf16;
use tightfit_quant_core::internal::SumOrder;
use tightfit_quant_core::ndarray::{Array2, ArrayView2, s};
use tightfit_quant_core::{
    Code, Format, Grouping, Isa, Matrix, Output, PackedTensor, Precision, Product, Scheme, Scratch, Symmetry, matmul,
};
use tightfit_testkit::{assert_close, assert_error, assert_relative, matrix, naive_product};

use crate::product::{any_strides, side, with_strides};
use crate::{NF4, any_format, seeded};

const INT8_BLOCKS: Scheme = Scheme::new(Code::Int8).with_grouping(Grouping::Block(64));

pub fn multiply(lhs: ArrayView2<'_, f32>, rhs: Matrix<'_>, precision: Precision, scratch: &mut Scratch) -> Array2<f32> {
    let mut out = Array2::from_elem((lhs.nrows(), rhs.dim().1), f32::NAN);
    matmul(&[Product::new(lhs, rhs).with_precision(precision)], Output::Set(out.view_mut()), scratch).unwrap();
    out
}

fn in_int8(lhs: &Array2<f32>, rhs: Matrix<'_>, isa: Isa) -> Array2<f32> {
    multiply(lhs.view(), rhs, Precision::Int8, &mut Scratch::with_isa(2, isa))
}

fn decoded(weight: &PackedTensor<'_>) -> Array2<f32> {
    weight.to_array().into_dimensionality().unwrap()
}

/// Panics unless the root mean square of the error is at most `tolerance` times that of `expected`.
#[track_caller]
fn assert_mean_error(what: &str, actual: &Array2<f32>, expected: &Array2<f32>, tolerance: f64) {
    let squares = |values: &Array2<f32>| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>();
    let error = (squares(&(actual - expected)) / squares(expected)).sqrt();
    assert!(error <= tolerance, "{what}: off by {error}, allowed {tolerance}");
}

/// Whole numbers up to `most`.
fn integers(rows: usize, columns: usize, most: f32, seed: u64) -> Array2<f32> {
    (matrix(rows, columns, seed) * most).round()
}

proptest! {
    #![proptest_config(seeded(40))]

    /// Every group has a value that makes its scale one, so nothing is lost in rounding.
    #[test]
    fn int8_equals_the_integer_product(rows in 9..30usize, columns in side(), depth in side()) {
        let depth = depth + usize::from(depth % 64 == 1);
        let mut lhs = integers(rows, depth, 25.0, 1);
        lhs.slice_mut(s![.., 0..;64]).fill(-1000.0);
        lhs.slice_mut(s![.., 1.min(depth)..;64]).fill(127.0);
        let mut rhs = integers(depth, columns, 25.0, 2);
        rhs.slice_mut(s![0..;64, ..]).fill(-64.0);
        let expected = naive_product(lhs.view(), rhs.view());
        for isa in Isa::available() {
            assert_close(isa.name(), &in_int8(&lhs, rhs.view().into(), isa), &expected, 0.0);
        }
    }

    #[test]
    fn int8_is_close_for_any_format_in_both_directions(
        format in any_format(),
        rows in prop_oneof![1..9usize, 9..30usize],
        outputs in side(),
        inputs in side(),
    ) {
        // With fewer values, a product can be small by chance beside its error.
        let weight = PackedTensor::pack(&matrix(outputs.max(8), inputs.max(8), 1), format).unwrap();
        let dense = decoded(&weight);
        for (rhs, dense) in [(weight.matrix().t(), dense.t()), (weight.matrix(), dense.view())] {
            let lhs = matrix(rows, dense.nrows(), 2);
            let expected = naive_product(lhs.view(), dense);
            for isa in Isa::available() {
                assert_mean_error(isa.name(), &in_int8(&lhs, rhs, isa), &expected, 0.025);
            }
        }
    }

    #[test]
    fn bf16_is_the_product_of_the_rounded_operands_at_any_strides(
        rows in 9..40usize,
        columns in side(),
        depth in side(),
        lhs_strides in any_strides(),
        rhs_strides in any_strides(),
        out_strides in any_strides(),
    ) {
        let lhs = with_strides(&matrix(rows, depth, 1), lhs_strides);
        let rhs = with_strides(&matrix(depth, columns, 2), rhs_strides);
        let before = matrix(rows, columns, 3);
        let rounded = |values: &Array2<f32>| values.mapv(|value| bf16::from_f32(value).to_f32());
        let expected = naive_product(rounded(&lhs).view(), rounded(&rhs).view()) * -0.5 + &before;
        for isa in Isa::available().filter(|isa| isa.require(Precision::Bf16).is_ok()) {
            let mut out = with_strides(&before, out_strides);
            let product = Product::new(lhs.view(), rhs.view()).scaled(-0.5).with_precision(Precision::Bf16);
            matmul(&[product], Output::Add(out.view_mut()), &mut Scratch::with_isa(2, isa)).unwrap();
            assert_close(isa.name(), &out, &expected, 3e-5);
        }
    }
}

#[test]
fn a_few_rows_equal_the_integer_product_at_the_extremes() {
    const DEPTH: usize = 2048 + 192;
    // The first columns are all at one end, and the first rows too.
    let mut weight = integers(21, DEPTH, 127.0, 1);
    weight.slice_mut(s![.., ..;64]).fill(127.0);
    weight.row_mut(0).fill(127.0);
    weight.row_mut(1).fill(-127.0);
    // Eight values of 251 / 8 are the most that half a group holds. Their scale is 1.
    let mut x = matrix(8, DEPTH, 2).mapv(|value| (251.0f32 / 8.0).copysign(value));
    x.row_mut(0).fill(251.0 / 8.0);
    x.row_mut(1).fill(-251.0 / 8.0);
    let rounded = x.mapv(f32::round);
    let small = (&weight * (7.0 / 127.0)).round();
    let bases = [(INT8_BLOCKS, &weight), (Scheme::new(Code::Int8), &weight), (Scheme::new(Code::Int4), &small)];
    for (scheme, weight) in bases {
        let packed = PackedTensor::pack(weight, scheme).unwrap();
        assert_eq!(decoded(&packed), weight);
        let expected = naive_product(rounded.view(), weight.t());
        for isa in Isa::available() {
            for rows in [1, 2, 8] {
                let actual = in_int8(&x.slice(s![..rows, ..]).to_owned(), packed.matrix().t(), isa);
                // The largest sums have more digits than f32.
                assert_relative(isa.name(), &actual, expected.slice(s![..rows, ..]), 3e-7);
            }
        }
    }
}

#[test]
fn aligned_operands_of_any_magnitude_do_not_saturate() {
    for magnitude in [1e-30f32, 1e-19, 1.0, 1e19, 1e30] {
        for sign in [1.0, -1.0] {
            let lhs = Array2::from_elem((9, 128), sign * magnitude);
            let rhs = Array2::from_elem((128, 17), magnitude.recip());
            for isa in Isa::available() {
                assert_relative(isa.name(), &in_int8(&lhs, rhs.view().into(), isa), &[sign * 128.0; 9 * 17], 0.02);
            }
        }
    }
}

#[test]
fn one_huge_channel_in_a_group_costs_the_others_no_accuracy() {
    let ordinary = matrix(20, 192, 1);
    let weight = PackedTensor::pack(&matrix(40, 192, 2), NF4).unwrap();
    let mut with_outliers = ordinary.clone();
    with_outliers.slice_mut(s![.., 5..;64]).mapv_inplace(|value| 2000.0 + value);
    let expected = naive_product(with_outliers.view(), decoded(&weight).t());
    for isa in Isa::available() {
        // The ordinary channels' sums are about 5, and the outliers' about 2,000.
        assert_close(isa.name(), &in_int8(&with_outliers, weight.matrix().t(), isa), &expected, 0.25);
    }
}

#[test]
fn a_huge_channel_of_a_few_rows_is_rounded_twice() {
    // These weights are bytes already, so all of the error is the rows'.
    let mut weight = integers(40, 576, 127.0, 2);
    weight.slice_mut(s![.., ..;64]).fill(127.0);
    let packed = PackedTensor::pack(&weight, INT8_BLOCKS).unwrap();
    for (rows, channel) in [(1, 5), (1, 570), (3, 300)] {
        let mut x = matrix(rows, 576, 1);
        x.column_mut(channel).fill(2000.0);
        let expected = naive_product(x.view(), weight.t());
        for isa in Isa::available() {
            // Rounded once, the channel's fifteen neighbours would vanish, and with them sums of about 200.
            assert_close(isa.name(), &in_int8(&x, packed.matrix().t(), isa), &expected, 40.0);
        }
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_row_or_column_only() {
    let weight = PackedTensor::pack(&matrix(20, 128, 1), NF4).unwrap();
    for isa in Isa::available() {
        let scratch = &mut Scratch::with_isa(1, isa);
        for precision in isa.precisions() {
            for (bad, step) in
                [(f32::NAN, 0), (f32::NAN, 77), (-f32::NAN, 127), (f32::INFINITY, 63), (f32::INFINITY, 9)]
            {
                for rows in [2, 12] {
                    let mut x = matrix(rows, 128, 2);
                    x[[1, step]] = bad;
                    for ((row, _), value) in multiply(x.view(), weight.matrix().t(), precision, scratch).indexed_iter()
                    {
                        assert_eq!(value.is_finite(), row != 1, "{} in {precision}: {bad} at {step}", isa.name());
                    }
                    let spoilt = multiply(matrix(12, 128, 3).view(), x.t().into(), precision, scratch);
                    for ((_, column), value) in spoilt.indexed_iter() {
                        assert_eq!(value.is_finite(), column != 1, "{} in {precision}: {bad} at {step}", isa.name());
                    }
                }
            }
        }
    }
}

#[test]
fn the_bits_depend_on_neither_threads_nor_strides_nor_bands() {
    // There are more rows than one band holds.
    let x = matrix(790, 70, 1);
    let by_columns = x.t().as_standard_layout().into_owned();
    let weight = PackedTensor::pack(&matrix(130, 70, 2), NF4).unwrap();
    for precision in Isa::current().precisions() {
        let alone = multiply(x.view(), weight.matrix().t(), precision, &mut Scratch::new(1));
        assert_mean_error("one thread", &alone, &naive_product(x.view(), decoded(&weight).t()), 0.025);
        assert_eq!(multiply(by_columns.t(), weight.matrix().t(), precision, &mut Scratch::new(7)), alone);
    }
}

#[test]
fn in_a_fixed_order_a_row_has_the_same_bits_alone_as_among_others() {
    let affine = Scheme::new(Code::Int4).with_symmetry(Symmetry::Affine);
    let formats = [NF4.with_double_quant(true).into(), INT8_BLOCKS.into(), affine.into(), Format::Bf16];
    // The second has more rows than a piece, and the last is deeper than one.
    for (rows, inputs, outputs) in [(5, 16, 40), (38, 576, 21), (7, 100, 70), (24, 4160, 5)] {
        // Each row has large values of its own.
        let mut x = matrix(rows, inputs, 1);
        x.iter_mut().step_by(331).for_each(|value| *value *= 20.0);
        for format in formats {
            let weight = PackedTensor::pack(&matrix(outputs, inputs, 2), format).unwrap();
            let expected = naive_product(x.view(), decoded(&weight).t());
            for isa in Isa::available() {
                let scratch = &mut Scratch::with_isa(2, isa);
                for order in [SumOrder::AsOneRow, SumOrder::AsManyRows] {
                    scratch.set_order(order);
                    for precision in isa.precisions() {
                        let what = format!("{} in {precision}, {order:?}, {format} of {inputs}", isa.name());
                        let together = multiply(x.view(), weight.matrix().t(), precision, scratch);
                        assert_mean_error(&what, &together, &expected, 0.025);
                        for some in [0..1, 1..3, rows - 1..rows] {
                            let apart =
                                multiply(x.slice(s![some.clone(), ..]), weight.matrix().t(), precision, scratch);
                            assert_close(&what, &apart, together.slice(s![some, ..]), 0.0);
                        }
                    }
                }
            }
        }
    }
}

#[test]
fn a_precision_that_the_cpu_lacks_is_refused_with_those_that_it_has() {
    let x = matrix(9, 9, 1);
    for isa in Isa::available() {
        let mut out = Array2::ones((9, 9));
        let product = Product::new(x.view(), x.view()).with_precision(Precision::Bf16);
        let result = matmul(&[product], Output::Set(out.view_mut()), &mut Scratch::with_isa(1, isa));
        if isa.precisions().any(|precision| precision == Precision::Bf16) {
            result.unwrap();
        } else {
            assert_error(result, &[isa.name(), "no bf16", "f32 and int8"]);
            assert_eq!(out, Array2::<f32>::ones((9, 9)));
        }
    }
    assert_eq!("INT8".parse(), Ok(Precision::Int8));
    assert_error("int4".parse::<Precision>(), &["int4", "f32, bf16, int8 or f16"]);
}
