//! The result of planning.

use serde::{Deserialize, Serialize};

use crate::{Alternative, Ceiling, Components, GpuPlan, Job, Shape, Tactics, Verdict};

/// A part of a run that needs its own amount of memory. The phases are ordered as a run goes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Turning text into tokens, before any weight is read.
    Prepare,
    /// Reading and quantizing the weights.
    Load,
    /// One of tightfit's training steps.
    Step,
    /// The part of another runtime's step that computes the loss and its gradient.
    Loss,
    /// The part of another runtime's step that goes backward through the layers.
    Backward,
    /// The part of another runtime's step in which the optimizer updates the weights.
    Update,
    /// Measuring the loss on held-out data.
    Evaluate,
    /// Generating text, once the context is full.
    Generate,
    /// Writing the result.
    Save,
}

impl Phase {
    /// Whether the two phases share any time. A step consists of its loss, its backward pass and its update.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Step, Self::Loss | Self::Backward | Self::Update) => true,
            (Self::Loss | Self::Backward | Self::Update, Self::Step) => true,
            _ => self == other,
        }
    }
}

/// What is in memory during one phase.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PhasePlan {
    /// The phase.
    pub phase: Phase,
    /// The sum of its components.
    pub bytes: usize,
    /// The bytes of each thing that it holds.
    pub components: Components,
}

/// The memory that a job needs. It serializes as `tightfit plan --json` prints it.
///
/// Its sizes are of the memory that the ceiling limits: RAM for tightfit, and the GPU's memory for the other runtimes.
/// [`Planner::ledger`](crate::Planner::ledger) gives the other kinds of memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The number of parameters in the model.
    pub params: usize,
    /// The number of parameters that are trained.
    pub trainable_params: usize,
    /// The share of the trained parameters whose optimizer moments have fewer than 32 bits, from 0 to 1. Small tensors
    /// keep 32 bits under any optimizer.
    pub packed_moments_share: f64,
    /// Whether the model's shapes were guessed, or some of them are unknown.
    pub approximate: bool,
    /// The job, with every choice made.
    pub job: Job,
    /// Why [`Method::Auto`](crate::Method::Auto) chose this method, if there was a choice to make.
    pub choice: Option<String>,
    /// Why [`Precision::Auto`](crate::Precision::Auto) chose the job's precision, if it was asked to.
    #[serde(default)]
    pub precision_choice: Option<String>,
    /// The format of the layers' matrices, in words.
    pub base_format: String,
    /// What the run does to save memory without changing its results.
    pub tactics: Tactics,
    /// The size of the largest pass.
    pub shape: Shape,
    /// The size of the largest pass in evaluation, if the job evaluates.
    pub evaluation_shape: Option<Shape>,
    /// The size of the largest pass in generation, if the job generates text. Evaluation does so to measure accuracy.
    pub generation_shape: Option<Shape>,
    /// The most memory that the run holds at once. If a job for tightfit does not fit, this is the least that it can
    /// run in.
    pub peak_bytes: usize,
    /// The first phase that needs that much.
    pub peak_phase: Phase,
    /// What that phase holds.
    pub components: Components,
    /// Every phase, in order.
    pub phases: Vec<PhasePlan>,
    /// What another runtime's device context and allocator take beyond the peak. The verdict includes it.
    pub reserve_bytes: usize,
    /// The most that its temporary files take at once, which is the peak of the ledger for the disk.
    #[serde(default)]
    pub disk_bytes: usize,
    /// The bytes that each update reads from disk. If the job does not train, they are those of each pass.
    #[serde(default)]
    pub bytes_read_per_update: usize,
    /// The memory that the job may use.
    pub ceiling: Ceiling,
    /// The most that it holds on a GPU, if tightfit runs it on one. Its other sizes are still of RAM.
    #[serde(default)]
    pub gpu_bytes: usize,
    /// What it holds there, and what it may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuPlan>,
    /// How the peak and the reserve together compare with the ceiling. On a GPU, it is the worse of the two verdicts.
    pub verdict: Verdict,
    /// Why tightfit cannot run this model, if the plan is for tightfit and it cannot. The verdict is then about memory
    /// alone.
    #[serde(default)]
    pub cannot_run: Option<String>,
    /// The settings of the runtime that the plan assumes.
    pub assumptions: Vec<String>,
    /// What was guessed, left out or never measured.
    pub notes: Vec<String>,
    /// The same job under each method or, if it does not train, on each base.
    pub methods: Vec<Alternative>,
    /// The share of full fine-tuning's peak that this job saves.
    pub saving_against_full: Option<f64>,
    /// Changes that need less memory, the least harmful first. If the job does not fit and no single change is enough,
    /// the last remedy is [`smallest_set`](Self::smallest_set). The list is empty if the verdict is `Fits`.
    pub remedies: Vec<Alternative>,
    /// The fewest changes that make the job fit on the same model, if it does not fit and any changes are enough.
    pub smallest_set: Option<Alternative>,
    /// The largest micro-batch that fits, at the job's length.
    pub largest_micro_batch: Option<usize>,
    /// The longest rows that fit, at the job's micro-batch and within the length that the model was made for.
    pub largest_seq_len: Option<usize>,
}

impl Plan {
    /// What the verdict compares with the ceiling: the peak and the reserve.
    pub fn needed_bytes(&self) -> usize {
        self.peak_bytes + self.reserve_bytes
    }
}
