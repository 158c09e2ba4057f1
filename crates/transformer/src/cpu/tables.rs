//! Rows of the embedding, the positions and the head, picked by their tokens.

use tightfit_model::internal::{Slot, WeightSource};
use tightfit_quant_core::Matrix;
use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::ArrayRef2;

use super::rows::{rows_mut, tasks_mut};
use crate::{Error, Lookup, NO_ROW};

const PHASE: &str = "Embedding and labels' rows";
/// A table's row is decoded this many values at a time, onto the stack.
const PIECE: usize = 1024;

/// Adds the rows that `lookup` names of the weight in `slot` to `out`.
pub(super) fn embed_weight(
    weights: &mut impl WeightSource,
    slot: Slot,
    lookup: Lookup<'_>,
    out: &mut ArrayRef2<f32>,
) -> Result<(), Error> {
    if let Some(resident) = weights.resident().get(slot) {
        return embed(resident.matrix(), lookup, out);
    }
    // A streamed table has one buffer, so its rows come one after another.
    let _phase = recorder::phase(PHASE);
    for (out, index) in with_rows(out, lookup.indices) {
        add_row(weights.rows(slot, index..index + 1)?, 0, lookup.scale, out)?;
    }
    Ok(())
}

/// Adds the rows that `lookup` names of a `table` in memory to `out`.
pub(super) fn embed(table: Matrix<'_>, lookup: Lookup<'_>, out: &mut ArrayRef2<f32>) -> Result<(), Error> {
    let _phase = recorder::phase(PHASE);
    let indices = lookup.indices.chunks(parallel::rows_per_task(out.dim()));
    parallel::try_for_each(tasks_mut(out).zip(indices), |(mut out, indices)| {
        with_rows(&mut out, indices).try_for_each(|(out, index)| add_row(table, index, lookup.scale, out))
    })
}

/// Each row of `out` that takes a row of the table, with the index of that.
fn with_rows<'a>(out: &'a mut ArrayRef2<f32>, indices: &[u32]) -> impl Iterator<Item = (&'a mut [f32], usize)> {
    rows_mut(out).zip(indices).filter(|&(_, &index)| index != NO_ROW).map(|(out, &index)| (out, index as usize))
}

/// Adds `scale` times a `row` of `table` to `out`.
fn add_row(table: Matrix<'_>, row: usize, scale: f32, out: &mut [f32]) -> Result<(), Error> {
    let mut buffer = [0.0; PIECE];
    for (out, first) in out.chunks_mut(PIECE).zip((0..).step_by(PIECE)) {
        let values = &mut buffer[..out.len()];
        let columns = table.t().rows(first..first + out.len())?.t();
        columns.read_row(row, values)?;
        out.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * *value);
    }
    Ok(())
}

#[test]
fn each_row_takes_its_own_row_of_the_table() {
    use tightfit_quant_core::ndarray::Array2;

    // Rows of several pieces, and enough of them for several tasks.
    let indices = [4, 0, 4, 2, 1, 3, NO_ROW, 0, 2, 4, 1, 1, 0, 3, 2, 4, 4, 0, 1];
    let table = tightfit_testkit::matrix(5, 2 * PIECE + 30, 1);
    let mut out = Array2::ones((indices.len(), table.ncols()));
    let lookup = Lookup { table: crate::RowSource::Weight(Slot::Embedding), indices: &indices, scale: 2.0 };
    embed(table.view().into(), lookup, &mut out).unwrap();
    let expected =
        |(row, column): (usize, usize)| 1.0 + 2.0 * table.get([indices[row] as usize, column]).unwrap_or(&0.0);
    assert_eq!(out, Array2::from_shape_fn(out.dim(), expected));
}
