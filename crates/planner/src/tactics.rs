//! The ways to save memory that leave a run's results alone, and the search for the fastest way that fits.

use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Streamed;

use crate::{Error, Job, Runtime, Streaming, Task};

/// What a run does to save memory. Its results stay the same to the bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tactics {
    /// Which weights stay on disk until a pass needs them.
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

/// One way to run a job: its tactics, and the number of rows in a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Strategy {
    pub tactics: Tactics,
    pub micro_batch: usize,
}

impl Strategy {
    fn new(streamed: Streamed, recomputed_layers: usize, micro_batch: usize) -> Self {
        Self { tactics: Tactics { streamed, recomputed_layers }, micro_batch }
    }
}

/// The strategies that a job leaves the planner to choose from.
///
/// Streaming is the first thing to be used, because it is nearly free. Recomputation is the second, because a
/// recomputed layer takes almost half as long again. A smaller micro-batch is the last, because it changes the
/// rounding.
pub(crate) struct StrategySpace {
    /// The choices of streaming, from the least to the most.
    streamed: &'static [Streamed],
    fewest_recomputed: usize,
    most_recomputed: usize,
    smallest_micro_batch: usize,
    largest_micro_batch: usize,
}

impl StrategySpace {
    /// `depth` is the number of layers in the backward pass, or `None` for a model that is not a transformer.
    pub fn new(job: &Job, depth: Option<usize>, preferred_micro_batch: usize) -> Self {
        // Other runtimes run the job as it is given, and so does tightfit if the model is not a transformer.
        let may_choose = job.runtime == Runtime::Tightfit && depth.is_some();
        let can_stream = may_choose && !job.trains_weights() && job.task != Task::Export;
        let streamed: &[Streamed] = match job.streaming {
            Streaming::Auto if can_stream => &[Streamed::Nothing, Streamed::Tables, Streamed::Everything],
            Streaming::On if can_stream => &[Streamed::Everything],
            _ => &[Streamed::Nothing],
        };

        let depth = depth.unwrap_or(0);
        // tightfit never recomputes the last layer, as its activations are still there when the backward pass begins.
        let recomputable = if may_choose { depth.saturating_sub(1) } else { depth };
        let fewest_recomputed = if job.checkpointing { recomputable } else { 0 };
        let may_shrink = may_choose && job.task == Task::Train && job.micro_batch.is_none();
        Self {
            streamed,
            fewest_recomputed,
            most_recomputed: if may_choose { recomputable } else { fewest_recomputed },
            smallest_micro_batch: if may_shrink { 1 } else { preferred_micro_batch },
            largest_micro_batch: preferred_micro_batch,
        }
    }

    /// Leaves out the strategies that stream the layers, unless there are no others.
    pub fn with_resident_layers(self) -> Self {
        match self.streamed {
            [others @ .., Streamed::Everything] if !others.is_empty() => Self { streamed: others, ..self },
            _ => self,
        }
    }

    pub fn fastest(&self) -> Strategy {
        Strategy::new(self.streamed[0], self.fewest_recomputed, self.largest_micro_batch)
    }

    /// The strategy that needs the least memory, and the bytes that it needs.
    pub fn smallest(
        &self,
        needed_bytes: impl Fn(Strategy) -> Result<usize, Error>,
    ) -> Result<(Strategy, usize), Error> {
        let mut smallest = self.fastest();
        let mut least_bytes = usize::MAX;
        // Streaming the layers holds two of them, which saves nothing in a model of one. So the choice before is
        // tried too.
        let last_two = &self.streamed[self.streamed.len().saturating_sub(2)..];
        for &streamed in last_two {
            let strategy = Strategy::new(streamed, self.most_recomputed, self.smallest_micro_batch);
            let bytes = needed_bytes(strategy)?;
            if bytes < least_bytes {
                smallest = strategy;
                least_bytes = bytes;
            }
        }
        Ok((smallest, least_bytes))
    }

    /// The fastest strategy that needs at most `limit` bytes or, if there is none, the fastest of those that need
    /// least.
    pub fn fastest_within(
        &self,
        limit: usize,
        needed_bytes: impl Fn(Strategy) -> Result<usize, Error>,
    ) -> Result<Strategy, Error> {
        let (smallest, least_bytes) = self.smallest(&needed_bytes)?;
        let limit = limit.max(least_bytes);
        let fits = |streamed, recomputed, micro_batch| {
            needed_bytes(Strategy::new(streamed, recomputed, micro_batch)).is_ok_and(|bytes| bytes <= limit)
        };

        // Start from the smallest strategy, and undo as much of each saving as fits, the most costly first.
        let most_streamed = smallest.tactics.streamed;
        let fits_micro_batch = |rows| fits(most_streamed, self.most_recomputed, rows);
        let micro_batch = largest_where(self.smallest_micro_batch, self.largest_micro_batch, fits_micro_batch)
            .unwrap_or(self.smallest_micro_batch);

        let fits_keeping = |layers| fits(most_streamed, self.most_recomputed - layers, micro_batch);
        let kept_layers = largest_where(0, self.most_recomputed - self.fewest_recomputed, fits_keeping).unwrap_or(0);
        let recomputed = self.most_recomputed - kept_layers;

        let least_streamed = self.streamed.iter().copied().find(|&streamed| fits(streamed, recomputed, micro_batch));
        Ok(Strategy::new(least_streamed.unwrap_or(most_streamed), recomputed, micro_batch))
    }
}

/// The largest number from `low` to `high` for which `holds` is true, found by bisection.
///
/// Wherever `holds` is true, it must be true for all smaller numbers too.
pub(crate) fn largest_where(mut low: usize, mut high: usize, holds: impl Fn(usize) -> bool) -> Option<usize> {
    if holds(high) {
        return Some(high);
    }
    if low >= high || !holds(low) {
        return None;
    }
    // From here on, it holds at `low` and not at `high`.
    while high - low > 1 {
        let middle = low.midpoint(high);
        if holds(middle) {
            low = middle;
        } else {
            high = middle;
        }
    }
    Some(low)
}
