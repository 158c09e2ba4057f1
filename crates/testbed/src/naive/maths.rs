//! Functions on whole matrices.

use std::ops::Range;

use tightfit_model::internal::{Activation, NormKind, NormSpec};
use tightfit_quant_core::Random;
use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::{LANES, Simd};
use tightfit_quant_core::ndarray::{Array1, ArrayRef2, Axis};
use tightfit_transformer::internal::NO_ROW;

use super::Matrix;

/// The matrix product.
pub fn product(left: &ArrayRef2<f64>, right: &ArrayRef2<f64>) -> Matrix {
    assert_eq!(left.ncols(), right.nrows());
    let rows: Vec<_> = left.rows().into_iter().map(|row| row.to_vec()).collect();
    let columns: Vec<_> = right.columns().into_iter().map(|column| column.to_vec()).collect();
    Matrix::from_shape_fn((rows.len(), columns.len()), |(row, column)| {
        rows[row].iter().zip(&columns[column]).map(|(a, b)| a * b).sum()
    })
}

/// Each row of `vectors` normalised, and a column of what it was divided by.
pub fn normalize(norm: &NormSpec, vectors: &Matrix) -> (Matrix, Matrix) {
    let centred = if norm.kind == NormKind::Layer { vectors - row_means(vectors) } else { vectors.clone() };
    let deviation = (row_means(&centred.pow2()) + f64::from(norm.epsilon)).sqrt();
    (centred / &deviation, deviation)
}

pub fn activate(function: Activation, x: &Matrix) -> Matrix {
    x.mapv(|x| match function {
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Activation::Sigmoid => sigmoid(x),
        Activation::Identity => x,
        other => panic!("the naive device lacks {other:?}"),
    })
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

/// `x` under any cap.
pub fn capped(x: Matrix, cap: Option<f32>) -> Matrix {
    x.mapv(|x| cap.map_or(x, |cap| f64::from(cap) * (x / f64::from(cap)).tanh()))
}

/// The slope of any cap, where it has given `y`.
pub fn cap_slopes(y: &Matrix, cap: Option<f32>) -> Matrix {
    y.mapv(|y| cap.map_or(1.0, |cap| 1.0 - (y / f64::from(cap)).powi(2)))
}

/// The function's derivative, by central differences.
pub fn slopes(function: Activation, x: &Matrix) -> Matrix {
    const STEP: f64 = 1e-5;
    (activate(function, &(x + STEP)) - activate(function, &(x - STEP))) / (2.0 * STEP)
}

/// What dropout multiplies each value of one row by.
pub fn dropout_mask(random: Random, rate: f64, width: usize) -> Array1<f64> {
    let mut draws = vec![0.0; width];
    dispatch!(draw_fractions(random, &mut draws));
    draws.into_iter().map(|draw| if draw > rate as f32 { 1.0 / (1.0 - rate) } else { 0.0 }).collect()
}

/// The random numbers that decide a row's mask, which every device must draw alike.
#[inline(always)]
fn draw_fractions<S: Simd>(s: S, random: Random, out: &mut [f32]) {
    for (line, out) in out.chunks_mut(LANES).enumerate() {
        (random.lanes(s, line * LANES) >> 16).fraction().write(out);
    }
}

/// A `[labels, chunk]` matrix with a one for each label that is in `chunk`.
pub fn one_hot(labels: &[u32], chunk: Range<usize>) -> Matrix {
    let is_label = |target: usize, column: usize| labels[target] as usize == chunk.start + column;
    Matrix::from_shape_fn((labels.len(), chunk.len()), |(target, column)| f64::from(is_label(target, column)))
}

pub fn select_rows(matrix: &Matrix, indices: &[u32]) -> Matrix {
    Matrix::from_shape_fn((indices.len(), matrix.ncols()), |(row, column)| match indices[row] {
        NO_ROW => 0.0,
        index => matrix[[index as usize, column]],
    })
}

pub fn add_to_rows(matrix: &mut Matrix, indices: &[u32], rows: &Matrix) {
    for (&index, row) in indices.iter().zip(rows.rows()).filter(|&(&index, _)| index != NO_ROW) {
        matrix.row_mut(index as usize).scaled_add(1.0, &row);
    }
}

/// The same values in rows of `width`.
pub fn reshape(matrix: &Matrix, width: usize) -> Matrix {
    Matrix::from_shape_vec((matrix.len() / width, width), matrix.iter().copied().collect()).unwrap()
}

/// The sum of all rows, as one row.
pub fn sum_of_rows(matrix: &Matrix) -> Matrix {
    matrix.sum_axis(Axis(0)).insert_axis(Axis(0))
}

/// Each row's sum, as a column.
pub fn row_sums(matrix: &Matrix) -> Matrix {
    matrix.sum_axis(Axis(1)).insert_axis(Axis(1))
}

/// Each row's mean, as a column.
pub fn row_means(matrix: &Matrix) -> Matrix {
    row_sums(matrix) / matrix.ncols() as f64
}

/// Each row's length, as one row.
pub fn row_lengths(matrix: &Matrix) -> Matrix {
    row_sums(&matrix.pow2()).sqrt().reversed_axes()
}
