//! Whether a run can teach its model to stop. A loss falls just as well when it cannot.

use std::collections::BTreeMap;

use tightfit_model::Checkpoint;

use crate::{Dataset, Error, Vocabulary};

/// Rows of the head that are read at a time.
const ROWS_AT_ONCE: usize = 16;
/// Training pushes all tokens that it never sees the same way, so their rows of the head end up almost equal. This is
/// the distance to the nearest other row, as a share of the typical distance, below which a token counts as one of
/// them. `<|im_end|>` has 0.016 in SmolLM2-135M, and 0.15 in its Instruct version.
const LEAST_DISTANCE: f64 = 0.05;
/// The same for a row's length, as some models leave such rows at zero.
const LEAST_LENGTH: f64 = 0.001;

/// The stop tokens among a data set's targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stops {
    /// Rows that train none.
    pub rows_without: usize,
    /// The one that most rows end an answer with.
    pub commonest: Option<u32>,
}

impl Stops {
    /// Counts them.
    ///
    /// # Errors
    /// If the data's temporary file cannot be read.
    pub fn of(data: &Dataset, vocabulary: &Vocabulary) -> Result<Self, Error> {
        let mut rows_by_stop = BTreeMap::<u32, usize>::new();
        for row in 0..data.rows() {
            let stop = data.row(row)?.into_iter().rfind(|&(id, is_target)| is_target && vocabulary.is_stop(id));
            if let Some((id, _)) = stop {
                *rows_by_stop.entry(id).or_default() += 1;
            }
        }
        Ok(Self {
            rows_without: data.rows() - rows_by_stop.values().sum::<usize>(),
            commonest: rows_by_stop.iter().max_by_key(|(_, rows)| **rows).map(|(id, _)| *id),
        })
    }
}

/// Whether the model's head never learned `token`. Adapters leave the head as it is, so no hidden state that they
/// bring about can make such a token the likeliest. A head that is stored quantized is taken to be trained.
///
/// # Errors
/// If the head cannot be read.
pub fn is_untrained(checkpoint: &Checkpoint, token: u32) -> Result<bool, Error> {
    let architecture = checkpoint.architecture();
    let head = architecture.tensors().iter().find(|spec| spec.slot == architecture.head_slot());
    let Some(head) = head.filter(|head| head.stored.scheme().is_none()) else { return Ok(false) };
    let [rows, width] = [head.shape[0], head.shape[1]];
    let values = checkpoint.values(head)?;
    let mut own = vec![0.0; width];
    values.read(token as usize * width, &mut own)?;

    // All of these are squares.
    let mut nearest = f64::INFINITY;
    let mut total = 0.0;
    let mut buffer = vec![0.0; ROWS_AT_ONCE * width];
    for first in (0..rows).step_by(ROWS_AT_ONCE) {
        let piece = &mut buffer[..ROWS_AT_ONCE.min(rows - first) * width];
        values.read(first * width, piece)?;
        for (row, other) in (first..).zip(piece.chunks(width)) {
            let distance = f64::from(own.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum::<f32>());
            total += distance;
            if row != token as usize {
                nearest = nearest.min(distance);
            }
        }
    }
    let typical = total / rows as f64;
    let length = f64::from(own.iter().map(|value| value * value).sum::<f32>());
    Ok(nearest < LEAST_DISTANCE.powi(2) * typical || length < LEAST_LENGTH.powi(2) * typical)
}
