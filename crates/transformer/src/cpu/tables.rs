//! Rows of the embedding, the positions and the head, picked by their tokens.

use tightfit_model::internal::{Slot, WeightSource};
use tightfit_quant_core::Matrix;
use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, Axis};

use super::rows::{rows_mut, tasks_mut};
use super::tensors::table_row;
use crate::{Error, Lookup};

const PHASE: &str = "Embedding and labels' rows";
/// A table's row is decoded this many values at a time, onto the stack.
const PIECE: usize = 1024;

/// Adds the rows that `lookup` names to `out`.
pub(super) fn embed(
    weights: &mut impl WeightSource,
    lookup: Lookup<'_>,
    out: &mut ArrayRef2<f32>,
) -> Result<(), Error> {
    zip_with_rows(weights, lookup.table, lookup.indices, out, |_, sums, values| {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += lookup.scale * value;
        }
    })
}

/// Adds each row of `d_out` to the row of `d_table` that `lookup` names.
pub(super) fn embed_backward(lookup: Lookup<'_>, d_out: &ArrayRef2<f32>, d_table: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    // Several tokens may name the same row, so a task has some columns of all of them.
    let width = parallel::columns_per_task(d_out.dim());
    let tasks = d_out.axis_chunks_iter(Axis(1), width).zip(d_table.axis_chunks_iter_mut(Axis(1), width));
    parallel::for_each(tasks, |(d_out, mut d_table)| {
        for (d_row, &index) in d_out.outer_iter().zip(lookup.indices) {
            d_table.row_mut(index as usize).scaled_add(lookup.scale, &d_row);
        }
    });
}

/// Pairs each row of `out` with the row of `table` at its entry in `indices`. `update` is called with the row's number
/// and a piece of each, until both are covered.
pub(super) fn zip_with_rows(
    weights: &mut impl WeightSource,
    table: Slot,
    indices: &[u32],
    out: &mut ArrayRef2<f32>,
    update: impl Fn(usize, &mut [f32], &[f32]) + Sync,
) -> Result<(), Error> {
    let _phase = recorder::phase(PHASE);
    let Some(resident) = weights.resident().get(table) else {
        // A streamed table has one buffer, so its rows come one after another.
        for (number, (out, &index)) in rows_mut(out).zip(indices).enumerate() {
            zip_pieces(table_row(weights, table, index)?, 0, out, |out, values| update(number, out, values))?;
        }
        return Ok(());
    };
    let matrix = resident.matrix();
    let height = parallel::rows_per_task(out.dim());
    let tasks = tasks_mut(out).zip(indices.chunks(height)).enumerate();
    parallel::try_for_each(tasks, |(task, (mut out, indices))| {
        for (number, (out, &index)) in (task * height..).zip(rows_mut(&mut out).zip(indices)) {
            zip_pieces(matrix, index as usize, out, |out, values| update(number, out, values))?;
        }
        Ok(())
    })
}

/// Calls `update` with each piece of `out`, and the same columns of a `row` of `table`.
fn zip_pieces(
    table: Matrix<'_>,
    row: usize,
    out: &mut [f32],
    update: impl Fn(&mut [f32], &[f32]),
) -> Result<(), Error> {
    let mut buffer = [0.0; PIECE];
    for (out, first) in out.chunks_mut(PIECE).zip((0..).step_by(PIECE)) {
        let values = &mut buffer[..out.len()];
        let columns = table.t().rows(first..first + out.len())?.t();
        columns.read_row(row, values)?;
        update(out, values);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tightfit_model::Architecture;
    use tightfit_model::internal::{Tensor, Weights};
    use tightfit_quant_core::ndarray::Array2;
    use tightfit_testkit::{fixture, matrix};

    use super::*;

    /// Rows of several pieces, and enough of them for several tasks.
    const WIDTH: usize = 2 * PIECE + 30;
    const INDICES: [u32; 19] = [4, 0, 4, 2, 1, 3, 3, 0, 2, 4, 1, 1, 0, 3, 2, 4, 4, 0, 1];

    #[test]
    fn each_row_meets_its_own_row_of_the_table() {
        let table = matrix(5, WIDTH, 1);
        let mut weights = Weights::new(&Architecture::read(&fixture("llama/config.json")).unwrap());
        weights.insert(Slot::Embedding, Tensor::Dense(table.clone()));
        let mut out = Array2::from_elem((INDICES.len(), WIDTH), f32::NAN);
        let add_number = |number: usize, out: &mut [f32], values: &[f32]| {
            for (out, value) in out.iter_mut().zip(values) {
                *out = value + number as f32;
            }
        };
        zip_with_rows(&mut &weights, Slot::Embedding, &INDICES, &mut out, add_number).unwrap();
        let expected = |(number, column): (usize, usize)| table[[INDICES[number] as usize, column]] + number as f32;
        assert_eq!(out, Array2::from_shape_fn(out.dim(), expected));
    }

    #[test]
    fn a_rows_gradient_is_that_of_all_its_tokens() {
        let d_out = matrix(INDICES.len(), WIDTH, 2);
        let mut d_table = Array2::zeros((5, WIDTH));
        let mut expected = d_table.clone();
        embed_backward(Lookup { table: Slot::Embedding, indices: &INDICES, scale: 0.5 }, &d_out, &mut d_table);
        for ((token, column), value) in d_out.indexed_iter() {
            expected[[INDICES[token] as usize, column]] += 0.5 * value;
        }
        assert_eq!(d_table, expected);
    }
}
