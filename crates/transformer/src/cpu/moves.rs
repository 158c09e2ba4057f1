//! Copying, adding and rearranging rows.

use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};

use super::rows::{tasks, tasks_mut};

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
