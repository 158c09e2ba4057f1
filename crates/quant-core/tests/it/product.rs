//! The matrix product, against a naive one in f64.

use proptest::prelude::*;
use tightfit_quant_core::ndarray::{Array2, ArrayView2, ShapeBuilder, s};
use tightfit_quant_core::{Matrix, Output, PackedTensor, Product, Scratch, matmul};
use tightfit_testkit::{assert_close, assert_error, matrix, naive_product};

use crate::{NF4, any_format, isas_for_floats, seeded};

fn multiply(lhs: ArrayView2<'_, f32>, rhs: Matrix<'_>, scratch: &mut Scratch) -> Array2<f32> {
    let mut out = Array2::from_elem((lhs.nrows(), rhs.dim().1), f32::NAN);
    matmul(&[Product::new(lhs, rhs)], Output::Set(out.view_mut()), scratch).unwrap();
    out
}

/// A length on either side of each size that the product treats specially: a few rows, a tile, a panel, and whole runs
/// of 4-bit codes.
pub fn side() -> impl Strategy<Value = usize> {
    prop_oneof![1 => 1..9usize, 3 => 1..70usize, 1 => 250..340usize, 2 => (1..12usize).prop_map(|runs| 32 * runs)]
}

#[derive(Clone, Copy, Debug)]
pub enum Strides {
    RowMajor,
    ColumnMajor,
    GappedAndReversed,
}

pub fn any_strides() -> impl Strategy<Value = Strides> {
    prop::sample::select(vec![Strides::RowMajor, Strides::ColumnMajor, Strides::GappedAndReversed])
}

pub fn with_strides(values: &Array2<f32>, strides: Strides) -> Array2<f32> {
    let (rows, columns) = values.dim();
    let mut copy = match strides {
        Strides::RowMajor => Array2::zeros((rows, columns)),
        Strides::ColumnMajor => Array2::zeros((rows, columns).f()),
        Strides::GappedAndReversed => Array2::zeros((2 * rows, 3 * columns)).slice_move(s![..;-2, ..;3]),
    };
    copy.assign(values);
    copy
}

proptest! {
    #![proptest_config(seeded(120))]

    #[test]
    fn packed_weights_multiply_like_their_decoded_values(
        format in any_format(),
        rows in 1..30usize,
        outputs in side(),
        inputs in side(),
    ) {
        let weight = PackedTensor::pack(&matrix(outputs, inputs, 1), format).unwrap();
        let dense = weight.to_array().into_shape_with_order((outputs, inputs)).unwrap();
        let x = matrix(rows, inputs, 2);
        let dy = matrix(rows, outputs, 3);
        let y = naive_product(x.view(), dense.t());
        let dx = naive_product(dy.view(), dense.view());
        for isa in isas_for_floats() {
            let scratch = &mut Scratch::with_isa(2, isa);
            assert_close(isa.name(), &multiply(x.view(), weight.matrix().t(), scratch), &y, 3e-5);
            assert_close(isa.name(), &multiply(dy.view(), weight.matrix(), scratch), &dx, 3e-5);
        }
    }

    #[test]
    fn dense_operands_and_outputs_may_have_any_strides(
        rows in side(),
        columns in side(),
        depth in side(),
        lhs_strides in any_strides(),
        rhs_strides in any_strides(),
        out_strides in any_strides(),
    ) {
        let lhs = with_strides(&matrix(rows, depth, 1), lhs_strides);
        let rhs = with_strides(&matrix(depth, columns, 2), rhs_strides);
        // The second term has a low rank, as an adapter's has.
        let a = matrix(rows, 3, 3);
        let b = matrix(3, columns, 4);
        let before = matrix(rows, columns, 5);
        let expected = naive_product(lhs.view(), rhs.view()) + naive_product(a.view(), b.view()) * -0.5 + &before;
        for isa in isas_for_floats() {
            let mut out = with_strides(&before, out_strides);
            let terms = [Product::new(lhs.view(), rhs.view()), Product::new(a.view(), b.view()).scaled(-0.5)];
            matmul(&terms, Output::Add(out.view_mut()), &mut Scratch::with_isa(3, isa)).unwrap();
            assert_close(isa.name(), &out, &expected, 3e-5);
        }
    }
}

#[test]
fn the_bits_depend_on_neither_threads_nor_neighbouring_rows() {
    let x = matrix(101, 600, 1);
    let weight = PackedTensor::pack(&matrix(715, 600, 2), NF4).unwrap();
    let alone = multiply(x.view(), weight.matrix().t(), &mut Scratch::new(1));
    for threads in [2, 5, 32] {
        assert_eq!(multiply(x.view(), weight.matrix().t(), &mut Scratch::new(threads)), alone);
    }
    let some_rows = weight.matrix().rows(33..100).unwrap();
    assert_eq!(multiply(x.slice(s![7..30, ..]), some_rows.t(), &mut Scratch::new(2)), alone.slice(s![7..30, 33..100]));
}

#[test]
fn a_few_long_rows_are_right_at_any_thread_count() {
    let weight = PackedTensor::pack(&matrix(130, 4160, 2), NF4.with_double_quant(true)).unwrap();
    let dense = weight.to_array().into_shape_with_order((130, 4160)).unwrap();
    let row_major = dense.t().as_standard_layout().into_owned();
    for rows in [1, 3, 5] {
        let x = matrix(rows, 4160, 1);
        let expected = naive_product(x.view(), dense.t());
        for isa in isas_for_floats() {
            let alone = multiply(x.view(), weight.matrix().t(), &mut Scratch::with_isa(1, isa));
            assert_close(isa.name(), &alone, &expected, 1e-4);
            assert_eq!(multiply(x.view(), weight.matrix().t(), &mut Scratch::with_isa(3, isa)), alone);
            let from_row_major = multiply(x.view(), row_major.view().into(), &mut Scratch::with_isa(2, isa));
            assert_close(isa.name(), &from_row_major, &alone, 2e-4);
        }
    }
}

#[test]
fn rows_and_columns_read_back() {
    let weight = PackedTensor::pack(&matrix(3, 5, 1), NF4).unwrap();
    let dense = weight.to_array();
    let mut row = [0.0; 5];
    let mut column = [0.0; 3];
    weight.matrix().read_row(1, &mut row).unwrap();
    weight.matrix().t().read_row(4, &mut column).unwrap();
    assert_close("row", &row, dense.slice(s![1, ..]), 0.0);
    assert_close("column", &column, dense.slice(s![.., 4]), 0.0);
    assert_error(weight.matrix().read_row(3, &mut row), &["3..4"]);
}

#[test]
fn empty_sums_are_zero_and_mismatches_name_the_shapes() {
    let scratch = &mut Scratch::default();
    assert_eq!(multiply(matrix(2, 0, 1).view(), matrix(0, 3, 1).view().into(), scratch), Array2::<f32>::zeros((2, 3)));
    assert!(multiply(matrix(0, 2, 1).view(), matrix(2, 3, 1).view().into(), scratch).is_empty());
    let a = matrix(2, 3, 1);
    let mut out = Array2::zeros((2, 3));
    let wrong_depth = Product::new(a.view(), a.view());
    assert_error(matmul(&[wrong_depth], Output::Set(out.view_mut()), scratch), &["[2, 3]", "[2, 2]"]);
    let wrong_columns = Product::new(a.view(), a.t());
    assert_error(matmul(&[wrong_columns], Output::Set(out.view_mut()), scratch), &["output", "[2, 2]"]);
}
