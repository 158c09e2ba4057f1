//! Saving memory without changing the results, and as little as will do.

use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Streamed;

use crate::{Error, Job, Runtime, Streaming, Task};

/// What a run does to save memory. Its results stay the same to the bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Tactics {
    /// Which weights stay on disk.
    pub streamed: Streamed,
    /// How many layers keep only their input, and run again in the backward pass.
    pub recomputed_layers: usize,
}

impl fmt::Display for Tactics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.streamed {
            Streamed::Nothing => "all weights in memory",
            Streamed::Tables => "embeddings and head streamed from disk",
            _ => "all weights streamed from disk",
        })?;
        match self.recomputed_layers {
            0 => Ok(()),
            1 => f.write_str(", 1 layer recomputed"),
            layers => write!(f, ", {layers} layers recomputed"),
        }
    }
}

/// Tactics and a micro-batch.
pub(crate) type Rung = (Tactics, usize);

/// The ways to run a job, from the fastest to the smallest: streaming is nearly free, recomputing a layer costs
/// almost half of its time again, and a smaller micro-batch changes the rounding.
pub(crate) struct Ladder {
    streamed: &'static [Streamed],
    recomputed: [usize; 2],
    rows: [usize; 2],
}

impl Ladder {
    /// `depth` is that of the backward pass, and `None` for a model that is no transformer.
    pub fn new(job: &Job, depth: Option<usize>, rows: usize) -> Self {
        let is_ours = job.runtime == Runtime::Tightfit && depth.is_some();
        let streamed: &[_] = match job.streaming {
            _ if !is_ours || job.trains_weights() || job.task == Task::Export => &[Streamed::Nothing],
            Streaming::Auto => &[Streamed::Nothing, Streamed::Tables, Streamed::Everything],
            Streaming::On => &[Streamed::Everything],
            Streaming::Off => &[Streamed::Nothing],
        };
        // tightfit still has the last layer's activations when the backward pass begins.
        let most = depth.unwrap_or(0).saturating_sub(is_ours.into());
        let least = if job.checkpointing { most } else { 0 };
        let may_shrink = is_ours && job.task == Task::Train && job.micro_batch.is_none();
        Self {
            streamed,
            recomputed: [least, if is_ours { most } else { least }],
            rows: [rows, if may_shrink { 1 } else { rows }],
        }
    }

    /// Leaves out streaming the layers, unless that is asked for.
    pub fn with_resident_layers(self) -> Self {
        Self { streamed: &self.streamed[..self.streamed.len().min(2)], ..self }
    }

    pub fn fastest(&self) -> Rung {
        (Tactics { streamed: self.streamed[0], recomputed_layers: self.recomputed[0] }, self.rows[0])
    }

    /// The rung with the lowest `peak`. Streaming holds two layers, which in a model of one is no saving.
    pub fn smallest(&self, peak: impl Fn(Rung) -> Result<usize, Error>) -> Result<(Rung, usize), Error> {
        let mut best = (self.fastest(), usize::MAX);
        for &streamed in &self.streamed[self.streamed.len().saturating_sub(2)..] {
            let rung = (Tactics { streamed, recomputed_layers: self.recomputed[1] }, self.rows[1]);
            best = std::cmp::min_by_key(best, (rung, peak(rung)?), |(_, peak)| *peak);
        }
        Ok(best)
    }

    /// The fastest rung whose `peak` is within `limit`, or else the smallest.
    pub fn climb(&self, limit: usize, peak: impl Fn(Rung) -> Result<usize, Error>) -> Result<Rung, Error> {
        let ((smallest, _), least) = self.smallest(&peak)?;
        let fits = |streamed, recomputed_layers, rows| {
            peak((Tactics { streamed, recomputed_layers }, rows)).is_ok_and(|peak| peak <= limit.max(least))
        };
        let (streamed, [fewest, most]) = (smallest.streamed, self.recomputed);
        let rows = last_true(self.rows[1], self.rows[0], |rows| fits(streamed, most, rows)).unwrap_or(self.rows[1]);
        let recomputed_layers =
            most - last_true(0, most - fewest, |kept| fits(streamed, most - kept, rows)).unwrap_or(0);
        let lightest = self.streamed.iter().copied().find(|&streamed| fits(streamed, recomputed_layers, rows));
        Ok((Tactics { streamed: lightest.unwrap_or(streamed), recomputed_layers }, rows))
    }
}

/// The largest number from `low` to `high` that `holds` for, given that it then holds for all below.
pub(crate) fn last_true(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> Option<usize> {
    if holds(high) {
        return Some(high);
    } else if low >= high || !holds(low) {
        return None;
    }
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if holds(middle) { &mut low } else { &mut high }) = middle;
    }
    Some(low)
}
