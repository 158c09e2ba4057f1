//! The logits and the loss, a chunk of the vocabulary at a time.
//!
//! The gradient of a target's hidden state is the probability-weighted mean of the head's rows, less the label's row.
//! That mean is accumulated against a running maximum, so one sweep over the head gives both the loss and its gradient,
//! and no whole row of logits exists.

use std::ops::Range;

use tightfit_model::Architecture;
use tightfit_model::internal::TABLE_ROWS;
use tightfit_quant_core::Error as TensorError;

use crate::ops::STATISTICS;
use crate::{Error, Ops, Targets, View};

/// The statistics of this many targets are downloaded at a time, onto the stack.
const TARGETS_PER_DOWNLOAD: usize = 1024;

/// The vocabulary, in the pieces that the head is read in.
fn chunks(vocabulary: usize) -> impl Iterator<Item = Range<usize>> {
    (0..vocabulary).step_by(TABLE_ROWS).map(move |first| first..vocabulary.min(first + TABLE_ROWS))
}

/// Writes the logits of each row of `hidden` to `out`, which is a row-major `[rows, vocabulary]`. Each chunk may pass
/// through `room` on the device.
pub(crate) fn logits<D: Ops>(
    device: &mut D,
    architecture: &Architecture,
    hidden: View<D::Buffer>,
    room: View<D::Buffer>,
    out: &mut [f32],
) -> Result<(), Error> {
    let vocabulary = architecture.dimensions().vocabulary;
    TensorError::check_shape("the output", &[out.len()], &[hidden.rows * vocabulary])?;
    if hidden.is_empty() {
        return Ok(());
    }
    for chunk in chunks(vocabulary) {
        let room = room.with_width(chunk.len()); // [rows, chunk]
        device.download_logits(architecture.head_slot(), chunk, hidden, room, out)?;
    }
    Ok(())
}

/// Replaces `out` with the log-probability of each target's label. For a backward pass, `weighted_sum` is filled too.
pub(crate) fn log_probabilities<D: Ops>(
    device: &mut D,
    targets: &Targets<'_, D::Buffer>,
    vocabulary: usize,
    weighted_sum: Option<View<D::Buffer>>,
    out: &mut Vec<f64>,
) -> Result<(), Error> {
    out.clear();
    let count = targets.labels.len();
    if count == 0 {
        return Ok(());
    }
    device.fill(0.0, targets.statistics); // [targets, 3]
    let largest_logits = targets.statistics.slice_columns(0..1);
    device.fill(f32::NEG_INFINITY, largest_logits);
    if let Some(weighted_sum) = weighted_sum {
        device.fill(0.0, weighted_sum); // [targets, hidden]
    }
    for chunk in chunks(vocabulary) {
        device.softmax_chunk(targets, chunk, weighted_sum)?;
    }

    let mut downloaded = [[0.0; STATISTICS]; TARGETS_PER_DOWNLOAD];
    for first in (0..count).step_by(TARGETS_PER_DOWNLOAD) {
        let rows = first..count.min(first + TARGETS_PER_DOWNLOAD);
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
    targets: &Targets<'_, D::Buffer>,
    vocabulary: usize,
    weight: f32,
    weighted_sum: View<D::Buffer>,
) -> Result<(), Error> {
    if targets.labels.is_empty() {
        return Ok(());
    }
    if device.is_trained(targets.head) {
        // This needs the final statistics, and so computes the logits a second time.
        for chunk in chunks(vocabulary) {
            device.head_weight_backward(targets, chunk, weight)?; // [chunk, hidden]
        }
    }
    device.head_input_backward(targets, weight, weighted_sum) // [targets, hidden]
}
