//! Rounding with error feedback, and correcting for drift. Both are substitutions through the Cholesky factor.
//!
//! A weight's rows are independent of each other, so each row takes one lane of a vector.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};

use super::factor::{Factor, FactorRow};
use crate::simd::{LANES, Simd};
use crate::tensor::encode::Rounder;
use crate::{PackedTensor, Scheme, dispatch, parallel};

const TASK_VECTORS: usize = 4;
/// The rows of the weight in one thread's task.
const TASK_ROWS: usize = TASK_VECTORS * LANES;

/// One column of a task's rows.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Column([f32; TASK_ROWS]);

const ZEROS: Column = Column([0.0; TASK_ROWS]);

/// Sums the first of `columns`, each times its coefficient.
#[inline(always)]
fn weighted_sum<S: Simd>(s: S, coefficients: &[f32], columns: &[Column]) -> Column {
    let mut sums = [s.splat(0.0); TASK_VECTORS];
    for (&coefficient, column) in coefficients.iter().zip(columns) {
        for (sum, line) in sums.iter_mut().zip(column.0.as_chunks().0) {
            *sum = s.splat(coefficient).mul_add(s.load(line), *sum);
        }
    }
    let mut out = ZEROS;
    for (sum, out) in sums.iter().zip(out.0.chunks_mut(LANES)) {
        sum.write(out);
    }
    out
}

/// Adds `drift · H⁻¹` to `weight`, which is the least-squares change that gives the desired outputs.
pub(super) fn correct_drift(factor: &Factor, drift: ArrayView2<'_, f32>, weight: &mut Array2<f32>) {
    let tasks = drift.axis_chunks_iter(Axis(0), TASK_ROWS).zip(weight.axis_chunks_iter_mut(Axis(0), TASK_ROWS));
    parallel::for_each(tasks, |(drift, weight)| dispatch!(correct_rows(factor, drift, weight)));
}

#[inline(always)]
fn correct_rows<S: Simd>(
    s: S,
    factor: &Factor,
    drift: ArrayView2<'_, f32>,         // [task rows, inputs]
    mut weight: ArrayViewMut2<'_, f32>, // [task rows, inputs]
) {
    let mut solution = vec![ZEROS; factor.inputs()]; // [ranks, task rows]

    // Forward substitution solves `Rᵀ·y = drift`.
    for (rank, &column) in factor.order.iter().enumerate() {
        let FactorRow { before, pivot, .. } = factor.row(rank);
        let known = weighted_sum(s, before, &solution);
        for (row, value) in drift.column(column).iter().enumerate() {
            solution[rank].0[row] = (value - known.0[row]) / pivot;
        }
    }
    // Back substitution solves `R·change = y`.
    for (rank, &column) in factor.order.iter().enumerate().rev() {
        let FactorRow { pivot, after, .. } = factor.row(rank);
        let known = weighted_sum(s, after, &solution[rank + 1..]);
        for (row, weight) in weight.column_mut(column).iter_mut().enumerate() {
            let change = (solution[rank].0[row] - known.0[row]) / pivot;
            solution[rank].0[row] = change;
            *weight += change;
        }
    }
}

/// Moves each of the weight's row-major `values` onto a level of `tensor`, whose scales are already set.
pub(super) fn round(factor: &Factor, tensor: &PackedTensor<'_>, scheme: Scheme, values: &mut [f32]) {
    let task_len = TASK_ROWS * factor.inputs();
    parallel::for_each(values.chunks_mut(task_len).enumerate(), |(task, values)| {
        dispatch!(round_rows(factor, tensor, scheme, task * task_len, values));
    });
}

/// Rounds a task's rows, which start at position `start` of the tensor.
#[inline(always)]
fn round_rows<S: Simd>(
    s: S,
    factor: &Factor,
    tensor: &PackedTensor<'_>,
    scheme: Scheme,
    start: usize,
    values: &mut [f32], // [task rows, inputs]
) {
    let inputs = factor.inputs();
    let rows = values.len() / inputs;
    let rounder = Rounder::new(s, scheme);
    let group_of = |index: usize| tensor.group(scheme, (start + index) / tensor.layout.group_len);
    let mut errors = vec![ZEROS; inputs]; // [ranks, task rows]
    for (rank, &column) in factor.order.iter().enumerate().rev() {
        // Each value aims at a target that makes up for the errors of the columns that are already rounded.
        let FactorRow { pivot, after, .. } = factor.row(rank);
        let feedback = weighted_sum(s, after, &errors[rank + 1..]);
        let mut levels = ZEROS;
        for row in 0..rows {
            let index = row * inputs + column;
            let target = values[index] + feedback.0[row] / pivot;
            let group = group_of(index);
            levels.0[row] = (target - group.offset) / group.divisor() + group.zero;
        }
        for line in levels.0.chunks_mut(LANES) {
            rounder.nearest_level(s.read(line)).write(line);
        }
        for row in 0..rows {
            let index = row * inputs + column;
            let rounded = group_of(index).value(levels.0[row]);
            errors[rank].0[row] = values[index] - rounded;
            values[index] = rounded;
        }
    }
}
