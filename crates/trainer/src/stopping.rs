//! Checks whether a run can teach its model to stop. The loss would not show it, as that falls just as well either way.

use std::collections::BTreeMap;

use tightfit_model::Checkpoint;

use crate::{Dataset, Error, Vocabulary};

/// How many rows of the head are read at a time.
const ROWS_AT_ONCE: usize = 16;
/// A token counts as untrained if its row of the head is nearer than this to another row, as a share of the typical
/// distance between rows.
///
/// Pretraining pushes all tokens that it never sees the same way, so their rows end up almost equal. `<|im_end|>` has
/// 0.016 in SmolLM2-135M, and 0.15 in its Instruct version.
const LEAST_DISTANCE: f64 = 0.05;
/// It also counts as untrained if its row is shorter than this share, as some models leave such rows at zero.
const LEAST_LENGTH: f64 = 0.001;

/// The stop tokens among a data set's targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stops {
    /// How many rows have no stop token among their targets.
    pub rows_without: usize,
    /// The stop token that most rows end with.
    pub commonest: Option<u32>,
}

impl Stops {
    /// Counts the last stop token that each row trains.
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

/// Whether the model's head never learned `token`.
///
/// Adapters leave the head as it is, so they can never make such a token the likeliest. A head that is stored quantized
/// is taken to be trained.
///
/// # Errors
/// If the head cannot be read.
pub fn is_untrained(checkpoint: &Checkpoint, token: u32) -> Result<bool, Error> {
    let architecture = checkpoint.architecture();
    let Some(head) = architecture.tensors().iter().find(|spec| spec.slot == architecture.head_slot()) else {
        return Ok(false);
    };
    if head.stored.scheme().is_some() {
        return Ok(false);
    }

    // The head is [vocabulary, width], with a row for each token.
    let vocabulary = head.shape[0];
    let width = head.shape[1];
    let values = checkpoint.values(head)?;
    let mut token_row = vec![0.0; width];
    values.read(token as usize * width, &mut token_row)?;

    let mut nearest_squared = f64::INFINITY;
    let mut total_squared = 0.0;
    let mut buffer = vec![0.0; ROWS_AT_ONCE * width];
    for first in (0..vocabulary).step_by(ROWS_AT_ONCE) {
        let rows = &mut buffer[..ROWS_AT_ONCE.min(vocabulary - first) * width];
        values.read(first * width, rows)?;
        for (other_token, other_row) in (first..).zip(rows.chunks(width)) {
            let squared = squared_distance(&token_row, other_row);
            total_squared += squared;
            if other_token != token as usize {
                nearest_squared = nearest_squared.min(squared);
            }
        }
    }

    let typical_squared = total_squared / vocabulary as f64;
    let length_squared = f64::from(token_row.iter().map(|value| value * value).sum::<f32>());
    let has_a_twin = nearest_squared < LEAST_DISTANCE.powi(2) * typical_squared;
    let is_almost_zero = length_squared < LEAST_LENGTH.powi(2) * typical_squared;
    Ok(has_a_twin || is_almost_zero)
}

fn squared_distance(one: &[f32], other: &[f32]) -> f64 {
    f64::from(one.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum::<f32>())
}
