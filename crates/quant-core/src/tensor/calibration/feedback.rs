//! Substitution through the factor. A weight's rows are independent, so each takes a lane.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis};

use super::factor::Factor;
use crate::simd::{LANES, Simd};
use crate::tensor::encode::Rounder;
use crate::{PackedTensor, Scheme, dispatch, parallel};

const VECTORS: usize = 4;
/// Rows in a task.
const ROWS: usize = VECTORS * LANES;

/// One column of a task's rows.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Column([f32; ROWS]);

const ZEROS: Column = Column([0.0; ROWS]);

#[inline(always)]
fn combine<S: Simd>(s: S, coefficients: &[f32], columns: &[Column]) -> Column {
    let mut sums = [s.splat(0.0); VECTORS];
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

/// Adds `drift · H⁻¹` to `weight`: the least-squares change that gives the wanted outputs.
pub(super) fn add_solution(factor: &Factor, drift: ArrayView2<'_, f32>, weight: &mut Array2<f32>) {
    let tasks = drift.axis_chunks_iter(Axis(0), ROWS).zip(weight.axis_chunks_iter_mut(Axis(0), ROWS));
    parallel::for_each(tasks, |(drift, weight)| dispatch!(solve_rows(factor, drift, weight)));
}

#[inline(always)]
fn solve_rows<S: Simd>(s: S, factor: &Factor, drift: ArrayView2<'_, f32>, mut weight: ArrayViewMut2<'_, f32>) {
    let mut solution = vec![ZEROS; factor.order.len()];
    for (place, &column) in factor.order.iter().enumerate() {
        let (before, pivot, _) = factor.row(place);
        let known = combine(s, before, &solution);
        for (row, value) in drift.column(column).iter().enumerate() {
            solution[place].0[row] = (value - known.0[row]) / pivot;
        }
    }
    for (place, &column) in factor.order.iter().enumerate().rev() {
        let (_, pivot, after) = factor.row(place);
        let known = combine(s, after, &solution[place + 1..]);
        for (row, weight) in weight.column_mut(column).iter_mut().enumerate() {
            solution[place].0[row] = (solution[place].0[row] - known.0[row]) / pivot;
            *weight += solution[place].0[row];
        }
    }
}

/// Moves each of `values` onto a level of `tensor`, whose scales are set.
pub(super) fn round(factor: &Factor, tensor: &PackedTensor<'_>, scheme: Scheme, values: &mut [f32]) {
    let task_len = ROWS * factor.order.len();
    parallel::for_each(values.chunks_mut(task_len).enumerate(), |(task, values)| {
        dispatch!(round_rows(factor, tensor, scheme, task * task_len, values));
    });
}

#[inline(always)]
fn round_rows<S: Simd>(
    s: S,
    factor: &Factor,
    tensor: &PackedTensor<'_>,
    scheme: Scheme,
    start: usize,
    values: &mut [f32],
) {
    let (width, rounder) = (factor.order.len(), Rounder::new(s, scheme));
    let mut errors = vec![ZEROS; width];
    for (place, &column) in factor.order.iter().enumerate().rev() {
        let (_, pivot, after) = factor.row(place);
        let mut levels = combine(s, after, &errors[place + 1..]);
        let rows = (column..values.len()).step_by(width).enumerate();
        let group_at = |at: usize| tensor.group(scheme, (start + at) / tensor.layout.group_len);
        for (row, at) in rows.clone() {
            let (wanted, group) = (values[at] + levels.0[row] / pivot, group_at(at));
            levels.0[row] = (wanted - group.offset) / group.divisor() + group.zero;
        }
        for line in levels.0.chunks_mut(LANES) {
            rounder.nearest_level(s.read(line)).write(line);
        }
        for (row, at) in rows.clone() {
            let rounded = group_at(at).value(levels.0[row]);
            (errors[place].0[row], values[at]) = (values[at] - rounded, rounded);
        }
    }
}
