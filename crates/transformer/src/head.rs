//! The logits and the loss, a chunk of the vocabulary at a time.
//!
//! The gradient of a target's hidden state is the probability-weighted mean of the head's rows, less the label's row.
//! That mean is accumulated against a running maximum, so one sweep over the head gives both the loss and its gradient,
//! and no whole row of logits exists.

use std::ops::Range;

use tightfit_model::Architecture;
use tightfit_model::internal::TABLE_ROWS;
use tightfit_quant_core::Error as TensorError;
use tightfit_quant_core::internal::dispatch;

use crate::cpu::softmax::soft_cap;
use crate::ops::STATISTICS;
use crate::table::Table;
use crate::{Error, Head, Ops, Targets, View, pieces};

/// The statistics of this many targets are downloaded at a time, onto the stack.
const TARGETS_PER_DOWNLOAD: usize = 1024;

/// The vocabulary, in the pieces that the head is read in.
fn chunks(vocabulary: usize) -> impl Iterator<Item = Range<usize>> {
    pieces(vocabulary, TABLE_ROWS)
}

/// The targets, in the pieces whose logits there is room for.
fn slices<B>(targets: &Targets<'_, B>) -> impl Iterator<Item = Range<usize>> + use<B> {
    pieces(targets.labels.len(), targets.logits.rows)
}

/// Writes the logits of each row of `hidden` to `out`, which is a row-major `[rows, vocabulary]`. Each chunk may pass
/// through `room` on the device.
pub(crate) fn logits<D: Ops>(
    device: &mut D,
    architecture: &Architecture,
    table: &Table<'_, D::Buffer>,
    hidden: View<D::Buffer>,
    room: View<D::Buffer>,
    out: &mut [f32],
) -> Result<(), Error> {
    let vocabulary = architecture.dimensions().vocabulary;
    TensorError::check_shape("the output", &[out.len()], &[hidden.rows * vocabulary])?;
    for chunk in chunks(vocabulary).filter(|_| hidden.rows > 0) {
        let head = table.chunk(device, chunk.clone())?;
        for rows in pieces(hidden.rows, room.rows) {
            let room = room.slice_rows(0..rows.len()).with_width(chunk.len()); // [slice, chunk]
            let out = &mut out[rows.start * vocabulary..rows.end * vocabulary];
            device.download_logits(head, chunk.clone(), hidden.slice_rows(rows), room, out)?;
        }
    }
    if let Some(cap) = architecture.maths().logit_cap {
        dispatch!(soft_cap(out, cap));
    }
    Ok(())
}

/// Fills the statistics of several batches' targets, in one sweep over the head. For a backward pass, each comes with a
/// weighted sum, which is filled too.
pub(crate) fn softmax<'a, D: Ops>(
    device: &mut D,
    table: &Table<'_, D::Buffer>,
    batches: impl Iterator<Item = (Targets<'a, D::Buffer>, Option<View<D::Buffer>>)> + Clone,
    vocabulary: usize,
) -> Result<(), Error> {
    for (targets, weighted_sum) in batches.clone() {
        device.fill(0.0, targets.statistics); // [targets, 3]
        let largest_logits = targets.statistics.slice_columns(0..1);
        device.fill(f32::NEG_INFINITY, largest_logits);
        if let Some(weighted_sum) = weighted_sum {
            device.fill(0.0, weighted_sum); // [targets, hidden]
        }
    }
    for chunk in chunks(vocabulary) {
        let head = table.chunk(device, chunk.clone())?;
        for (targets, weighted_sum) in batches.clone() {
            for rows in slices(&targets) {
                let weighted_sum = weighted_sum.map(|sum| sum.slice_rows(rows.clone()));
                device.softmax_chunk(&Targets { head, ..targets.slice(rows) }, chunk.clone(), weighted_sum)?;
            }
        }
    }
    Ok(())
}

/// After [`softmax`], replaces `out` with the log-probability of each target's label.
pub(crate) fn log_probabilities<D: Ops>(
    device: &mut D,
    targets: &Targets<'_, D::Buffer>,
    out: &mut Vec<f64>,
) -> Result<(), Error> {
    out.clear();
    let mut downloaded = [[0.0; STATISTICS]; TARGETS_PER_DOWNLOAD];
    for rows in pieces(targets.labels.len(), TARGETS_PER_DOWNLOAD) {
        let statistics = &mut downloaded[..rows.len()];
        device.download(targets.statistics.slice_rows(rows), statistics.as_flattened_mut())?;
        for &mut [largest, sum, label_logit] in statistics {
            let cross_entropy = f64::from(largest - label_logit) + f64::from(sum).ln();
            out.push(-cross_entropy);
        }
    }
    Ok(())
}

/// Turns `weighted_sum` into the gradient of `weight` times the targets' cross-entropy, and adds to the head's own
/// gradient if it is trained. The targets' hidden states are used up.
pub(crate) fn backward<D: Ops>(
    device: &mut D,
    table: &Table<'_, D::Buffer>,
    targets: &Targets<'_, D::Buffer>,
    vocabulary: usize,
    weight: f32,
    weighted_sum: View<D::Buffer>,
) -> Result<(), Error> {
    if targets.labels.is_empty() {
        return Ok(());
    }
    for chunk in chunks(vocabulary) {
        if table.is_trained_in(device, &chunk) {
            chunk_backward(device, table, targets, chunk, weight)?;
        }
    }
    device.fill(0.0, targets.hidden);
    table.add_rows(device, targets.labels, 1.0, targets.hidden)?;
    device.head_input_backward(targets, weight, weighted_sum); // [targets, hidden]
    Ok(())
}

/// Adds to the gradient of one chunk of the head. This needs the final statistics, and so computes the logits a second time.
fn chunk_backward<D: Ops>(
    device: &mut D,
    table: &Table<'_, D::Buffer>,
    targets: &Targets<'_, D::Buffer>,
    chunk: Range<usize>,
    weight: f32,
) -> Result<(), Error> {
    let head = table.chunk(device, chunk.clone())?;
    if let Head::Adapted { gradient, .. } = head {
        device.fill(0.0, gradient);
    }
    for rows in slices(targets) {
        device.head_weight_backward(&Targets { head, ..targets.slice(rows) }, chunk.clone(), weight)?; // [chunk, hidden]
    }
    match head {
        Head::Adapted { gradient, .. } => table.chunk_backward(device, chunk, gradient),
        Head::Stored(_) => Ok(()),
    }
}
