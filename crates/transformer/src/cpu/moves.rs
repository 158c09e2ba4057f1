//! Copying, adding and rearranging rows.

use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};

use super::rows::{tasks, tasks_mut};
use crate::NO_ROW;

const PHASE: &str = "Copies and sums";

/// Copies row-major `values` into a matrix.
pub(super) fn from_slice(values: &[f32], to: &mut ArrayRef2<f32>) {
    let values = ArrayView2::from_shape(to.dim(), values).expect("the caller has the matrix's values");
    to.assign(&values);
}

/// Copies a matrix to `out`, in row-major order.
pub(super) fn to_slice(from: &ArrayRef2<f32>, out: &mut [f32]) {
    let mut out = ArrayViewMut2::from_shape(from.dim(), out).expect("the caller has room for the matrix");
    out.assign(from);
}

pub(super) fn fill(value: f32, out: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    parallel::for_each(tasks_mut(out), |mut out| out.fill(value));
}

pub(super) fn copy(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    parallel::for_each(tasks(from).zip(tasks_mut(to)), |(from, mut to)| to.assign(&from));
}

pub(super) fn add(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    parallel::add(to, from);
}

pub(super) fn scale(factor: f32, matrix: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    parallel::for_each(tasks_mut(matrix), |mut matrix| matrix *= factor);
}

pub(super) fn scale_rows(factors: &[f32], matrix: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let factors = factors.chunks(parallel::rows_per_task(matrix.dim()));
    parallel::for_each(tasks_mut(matrix).zip(factors), |(mut matrix, factors)| {
        matrix.outer_iter_mut().zip(factors).for_each(|(mut row, &factor)| row *= factor);
    });
}

/// Writes the dot product of each row of `left` with that of `right` to `out`, which is one column.
pub(super) fn row_dots(left: &ArrayRef2<f32>, right: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let outs = out.axis_chunks_iter_mut(Axis(0), parallel::rows_per_task(left.dim()));
    parallel::for_each(tasks(left).zip(tasks(right)).zip(outs), |((left, right), mut out)| {
        for ((left, right), out) in left.outer_iter().zip(right.outer_iter()).zip(&mut out) {
            *out = left.dot(&right);
        }
    });
}

/// Copies the rows of `from` at `indices` to `to`.
pub(super) fn pick_rows(indices: &[u32], from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let indices = indices.chunks(parallel::rows_per_task(to.dim()));
    parallel::for_each(tasks_mut(to).zip(indices), |(mut to, indices)| {
        to.outer_iter_mut().zip(indices).for_each(|(mut row, &index)| row.assign(&from.row(index as usize)));
    });
}

/// Adds `scale` times each row of `from` to the row of `to` at its index, unless that is [`NO_ROW`].
pub(super) fn add_to_rows(indices: &[u32], scale: f32, from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    // Several may name the same row, so a task has some columns of all of them.
    let width = parallel::columns_per_task(from.dim());
    let tasks = from.axis_chunks_iter(Axis(1), width).zip(to.axis_chunks_iter_mut(Axis(1), width));
    parallel::for_each(tasks, |(from, mut to)| {
        for (row, &index) in from.outer_iter().zip(indices).filter(|&(_, &index)| index != NO_ROW) {
            to.row_mut(index as usize).scaled_add(scale, &row);
        }
    });
}

/// Moves the rows at `indices`, which ascend, to the front.
pub(super) fn gather(matrix: &mut ArrayRef2<f32>, indices: &[u32]) {
    for_each_strip(matrix, |mut strip| {
        for (row, &index) in indices.iter().enumerate() {
            copy_row(&mut strip, index as usize, row);
        }
    });
}

/// Moves the first rows back to `indices`, and sets all others to zero.
pub(super) fn scatter(matrix: &mut ArrayRef2<f32>, indices: &[u32]) {
    for_each_strip(matrix, |mut strip| {
        // Going backward, no row is overwritten before it has moved.
        let mut finished_from = strip.nrows();
        for (row, &index) in indices.iter().enumerate().rev() {
            let index = index as usize;
            copy_row(&mut strip, row, index);
            strip.slice_mut(s![index + 1..finished_from, ..]).fill(0.0);
            finished_from = index;
        }
        strip.slice_mut(s![..finished_from, ..]).fill(0.0);
    });
}

/// Rows that move within a matrix must go in order, so a task has some columns of all of them.
fn for_each_strip(matrix: &mut ArrayRef2<f32>, work: impl Fn(ArrayViewMut2<'_, f32>) + Sync) {
    let _phase = recorder::phase(PHASE);
    let width = parallel::columns_per_task(matrix.dim());
    parallel::for_each(matrix.axis_chunks_iter_mut(Axis(1), width), work);
}

fn copy_row(matrix: &mut ArrayRef2<f32>, from: usize, to: usize) {
    if from == to {
        return;
    }
    let (mut upper, mut lower) = matrix.view_mut().split_at(Axis(0), from.max(to));
    if from < to {
        lower.row_mut(0).assign(&upper.row(from));
    } else {
        upper.row_mut(to).assign(&lower.row(0));
    }
}

#[test]
fn rows_move_whole_in_a_matrix_of_several_tasks() {
    let before = tightfit_testkit::matrix(40, 1000, 1);
    let indices = [0, 3, 4, 17, 38];
    let mut matrix = before.clone();
    gather(&mut matrix, &indices);
    assert_eq!(matrix.slice(s![..indices.len(), ..]), before.select(Axis(0), &indices.map(|index| index as usize)));

    scatter(&mut matrix, &indices);
    for (index, (row, before)) in (0..).zip(matrix.outer_iter().zip(before.outer_iter())) {
        let kept = if indices.contains(&index) { 1.0 } else { 0.0 };
        assert_eq!(row, &before * kept, "row {index}");
    }
}

#[test]
fn a_row_takes_the_sum_of_all_that_name_it() {
    let indices = [4, 0, 4, NO_ROW, 1, 3, 3, 0, 2, 4, 1, 1, 0, 3, 2, 4, NO_ROW, 0, 1];
    let from = tightfit_testkit::matrix(indices.len(), 2078, 2);
    let mut sums = tightfit_quant_core::ndarray::Array2::zeros((5, from.ncols()));
    let mut expected = sums.clone();
    add_to_rows(&indices, 0.5, &from, &mut sums);
    for ((row, column), value) in from.indexed_iter().filter(|&((row, _), _)| indices[row] != NO_ROW) {
        expected[[indices[row] as usize, column]] += 0.5 * value;
    }
    assert_eq!(sums, expected);
}
