//! The search for the fastest way to run a job that fits.

use tightfit_model::Streamed;

use crate::{Error, Job, Runtime, Streaming, Tactics, Task};

/// One way to run a job: its tactics, and the number of rows in a pass.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Strategy {
    pub tactics: Tactics,
    pub micro_batch: usize,
}

/// What goes to disk. How much is recomputed, and whether a prefix is shared, are chosen apart from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Offload {
    Nothing,
    Tables,
    /// All frozen weights. Each micro-batch then keeps its activations until all have gone through the model.
    Weights,
    /// The inputs of the recomputed layers alone, as trained weights cannot be streamed.
    Inputs,
    WeightsAndInputs,
    /// The adapters too, with their gradients and moments.
    Everything,
    /// All frozen weights, which are read again for each micro-batch. That needs no temporary file for activations, and
    /// so takes less memory than any of the above where such a file would be in memory.
    WeightsForEachMicroBatch,
}

/// The steps by which more goes to disk. A step is taken only if no earlier one fits, even with every layer recomputed.
/// Within a step, the choice that recomputes the fewest layers wins, and of equals the first.
type Ladder = Vec<Vec<Offload>>;

fn ladder(job: &Job) -> Ladder {
    use Offload::*;
    if job.on_gpu {
        return ladder_on_gpu(job);
    }
    let weights = match job.streaming {
        _ if job.task == Task::Export => return vec![vec![Nothing]],
        Streaming::Off => return vec![vec![Nothing]],
        _ if job.trains_weights() => return vec![vec![Nothing], vec![Inputs]],
        Streaming::Auto => vec![Nothing, Tables, Weights],
        Streaming::On => vec![Weights],
    };
    if job.task != Task::Train {
        return vec![weights];
    }
    vec![weights, vec![WeightsAndInputs], vec![Everything], vec![WeightsForEachMicroBatch]]
}

/// On a GPU, what is offloaded goes to the host. Weights then cross a bus that is slow beside the GPU, so they stay as long
/// as recomputing can make room for them. Adapters always stay.
fn ladder_on_gpu(job: &Job) -> Ladder {
    use Offload::*;
    let steps: &[Offload] = match job.streaming {
        _ if job.trains_weights() => &[Nothing, Inputs],
        Streaming::On => &[Weights, WeightsAndInputs, WeightsForEachMicroBatch],
        _ => &[Nothing, Tables, Weights, WeightsAndInputs, WeightsForEachMicroBatch],
    };
    steps.iter().map(|&offload| vec![offload]).collect()
}

impl Strategy {
    /// The ways in which the host can hold what a GPU does not, from the fastest. On the CPU, it is only the strategy itself.
    pub fn placements(self, job: &Job, spares_disk: bool) -> Vec<Self> {
        if !job.on_gpu {
            return vec![self];
        }
        let on_disk: &[Streamed] = match job.streaming {
            Streaming::On => &[Streamed::Everything],
            Streaming::Auto if !job.trains_weights() => &[Streamed::Nothing, Streamed::Tables, Streamed::Everything],
            _ => &[Streamed::Nothing],
        };
        let with = |tactics| Self { tactics, ..self };
        let inputs_leave = self.tactics.inputs_in_ram || self.tactics.inputs_on_disk;
        let in_ram = Tactics { inputs_in_ram: inputs_leave, inputs_on_disk: false, ..self.tactics };
        let mut placements: Vec<Self> = on_disk.iter().map(|&streamed| with(Tactics { streamed, ..in_ram })).collect();
        if inputs_leave && job.streaming != Streaming::Off && !spares_disk {
            let streamed = on_disk[on_disk.len() - 1];
            placements.push(with(Tactics { streamed, inputs_in_ram: false, inputs_on_disk: true, ..in_ram }));
        }
        placements
    }
}

impl Offload {
    fn has_inputs(self) -> bool {
        matches!(self, Self::Inputs | Self::WeightsAndInputs | Self::Everything)
    }

    fn streamed(self) -> Streamed {
        match self {
            Self::Nothing | Self::Inputs => Streamed::Nothing,
            Self::Tables => Streamed::Tables,
            _ => Streamed::Everything,
        }
    }
}

/// The strategies that a job leaves the planner to choose from.
///
/// Streaming weights is the first thing to be used, because it is nearly free. Recomputation is the second, because a
/// recomputed layer takes almost half as long again. Temporary files that every step writes are the third, because they
/// wear the disk. A smaller micro-batch and an unshared prefix are the last, because they change the rounding.
pub(crate) struct StrategySpace {
    ladder: Ladder,
    fewest_recomputed: usize,
    most_recomputed: usize,
    smallest_micro_batch: usize,
    largest_micro_batch: usize,
    /// The rows of an update. Outside training, that is one pass.
    update_rows: usize,
    /// The values of [`Tactics::repeats_prefix`] to try.
    prefix_choices: &'static [bool],
    /// Whether the job asks for streaming, and so for less memory than it could have.
    must_stream: bool,
    on_gpu: bool,
}

impl StrategySpace {
    /// `depth` is the number of layers in the backward pass, or `None` for a model that is not a transformer.
    pub fn new(job: &Job, depth: Option<usize>, preferred_micro_batch: usize, update_rows: usize) -> Self {
        // Other runtimes run the job as it is given, and so does tightfit if the model is not a transformer.
        let may_choose = job.runtime == Runtime::Tightfit && depth.is_some();
        let trains = job.task == Task::Train;
        let depth = depth.unwrap_or(0);
        let fewest_recomputed = if job.checkpointing { depth } else { 0 };
        let may_shrink = may_choose && trains && job.micro_batch.is_none();
        Self {
            ladder: if may_choose { ladder(job) } else { vec![vec![Offload::Nothing]] },
            fewest_recomputed,
            most_recomputed: if may_choose { depth } else { fewest_recomputed },
            smallest_micro_batch: if may_shrink { 1 } else { preferred_micro_batch },
            largest_micro_batch: preferred_micro_batch,
            update_rows: if trains { update_rows } else { 1 },
            prefix_choices: if may_choose { &[false, true] } else { &[false] },
            must_stream: may_choose && trains && job.streaming == Streaming::On,
            on_gpu: job.on_gpu,
        }
    }

    /// Leaves out the strategies that stream the layers, unless there are no others. The shared prefix is then not given
    /// up in their place, as a run that is free to stream would keep it, and round differently.
    pub fn with_resident_layers(mut self) -> Self {
        if self.offloads().any(|offload| offload.streamed() == Streamed::Everything) {
            self.prefix_choices = &self.prefix_choices[..1];
        }
        self.only(|offload| offload.streamed() != Streamed::Everything)
    }

    /// Leaves out the strategies that share a prefix.
    pub fn repeating_prefix(self) -> Self {
        Self { prefix_choices: &[true], ..self }
    }

    /// Leaves out the strategies that write the layers' inputs to disk.
    pub fn without_inputs_on_disk(self) -> Self {
        self.only(|offload| !offload.has_inputs())
    }

    fn only(mut self, is_allowed: impl Fn(Offload) -> bool) -> Self {
        if self.offloads().any(&is_allowed) {
            self.ladder.iter_mut().for_each(|step| step.retain(|&offload| is_allowed(offload)));
        }
        self
    }

    fn offloads(&self) -> impl Iterator<Item = Offload> {
        self.ladder.iter().flatten().copied()
    }

    fn strategy(
        &self,
        offload: Offload,
        recomputed_layers: usize,
        micro_batch: usize,
        repeats_prefix: bool,
    ) -> Strategy {
        use Offload::*;
        let inputs_leave = offload.has_inputs() && recomputed_layers > 0;
        let tactics = Tactics {
            streamed: if self.on_gpu { Streamed::Nothing } else { offload.streamed() },
            streamed_to_gpu: self.on_gpu.then_some(offload.streamed()),
            layer_by_layer: matches!(offload, Weights | WeightsAndInputs | Everything)
                && micro_batch < self.update_rows,
            recomputed_layers,
            inputs_on_disk: inputs_leave && !self.on_gpu,
            inputs_in_ram: inputs_leave && self.on_gpu,
            streamed_adapters: offload == Everything,
            repeats_prefix,
        };
        Strategy { tactics, micro_batch }
    }

    pub fn fastest(&self) -> Strategy {
        self.strategy(self.ladder[0][0], self.fewest_recomputed, self.largest_micro_batch, self.prefix_choices[0])
    }

    /// The least memory that any strategy needs.
    pub fn least_bytes(&self, needed_bytes: impl Fn(Strategy) -> Result<usize, Error>) -> Result<usize, Error> {
        let repeats_prefix = self.prefix_choices.contains(&true);
        // A later step does not always save memory: streaming holds two layers, which is no use in a model of one.
        let mut least = usize::MAX;
        for offload in self.offloads() {
            let leanest = self.strategy(offload, self.most_recomputed, self.smallest_micro_batch, repeats_prefix);
            least = least.min(needed_bytes(leanest)?);
        }
        Ok(least)
    }

    /// The fastest strategy that needs at most `limit` bytes or, if there is none, the fastest of those that need
    /// least.
    pub fn fastest_within(
        &self,
        mut limit: usize,
        needed_bytes: impl Fn(Strategy) -> Result<usize, Error>,
    ) -> Result<Strategy, Error> {
        if self.must_stream {
            // What streaming saves is not spent again on the activations of all micro-batches.
            let offload = Offload::WeightsForEachMicroBatch;
            limit = limit.min(needed_bytes(self.strategy(
                offload,
                self.fewest_recomputed,
                self.largest_micro_batch,
                self.prefix_choices[0],
            ))?);
        }
        let limit = limit.max(self.least_bytes(&needed_bytes)?);
        let fits = |strategy| needed_bytes(strategy).is_ok_and(|bytes| bytes <= limit);
        if fits(self.fastest()) {
            return Ok(self.fastest());
        }

        // Undo as much of each saving as fits, the most costly first.
        for &repeats_prefix in self.prefix_choices {
            let fits_leanest = |offload, rows| fits(self.strategy(offload, self.most_recomputed, rows, repeats_prefix));
            let fits_rows = |rows| self.offloads().any(|offload| fits_leanest(offload, rows));
            let Some(rows) = largest_where(self.smallest_micro_batch, self.largest_micro_batch, fits_rows) else {
                continue;
            };
            let keeping_most = |&offload: &Offload| {
                let keeping = |layers| self.strategy(offload, self.most_recomputed - layers, rows, repeats_prefix);
                largest_where(0, self.most_recomputed - self.fewest_recomputed, |layers| fits(keeping(layers)))
                    .map(keeping)
            };
            for step in &self.ladder {
                if let Some(best) = step.iter().filter_map(keeping_most).min_by_key(|way| way.tactics.recomputed_layers)
                {
                    return Ok(best);
                }
            }
        }
        unreachable!("the limit is at least what the leanest strategy needs")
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
