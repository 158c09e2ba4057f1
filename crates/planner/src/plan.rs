//! The result of planning.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Alternative, Ceiling, Job, Shape, Tactics, Verdict};

/// A stretch of a run with its own memory. They are ordered as a run goes through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Turning text into tokens, before any weight is read.
    Prepare,
    /// Reading and packing the weights.
    Load,
    /// One of tightfit's training steps.
    Step,
    /// In another runtime's step, the loss and its gradient.
    Loss,
    /// In another runtime's step, the backward pass through the layers.
    Backward,
    /// In another runtime's step, the optimizer's update.
    Update,
    /// Evaluation.
    Evaluate,
    /// Generation, with the context full.
    Generate,
    /// Writing the result.
    Save,
}

impl Phase {
    /// Whether the two share any time: a step is its loss, its backward pass and its update.
    pub(crate) fn overlaps(self, other: Self) -> bool {
        let is_part_of_step = |phase| matches!(phase, Self::Loss | Self::Backward | Self::Update);
        self == other || self == Self::Step && is_part_of_step(other) || other == Self::Step && is_part_of_step(self)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Named shares of memory, such as `weights` or `activations`. It serializes as a map from names to bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Components(Vec<(String, usize)>);

impl Components {
    /// The bytes of one; 0 if there is none of that name.
    pub fn get(&self, name: &str) -> usize {
        self.iter().find(|(known, _)| *known == name).map_or(0, |(_, bytes)| bytes)
    }

    /// Each name and its bytes. None is empty.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, bytes)| (name.as_str(), *bytes))
    }

    pub(crate) fn add(&mut self, name: &str, bytes: usize) {
        match self.0.iter_mut().find(|(known, _)| known == name) {
            Some((_, sum)) => *sum = sum.saturating_add(bytes),
            None => self.0.extend((bytes > 0).then(|| (name.into(), bytes))),
        }
    }
}

impl Serialize for Components {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Components {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct InOrder;
        impl<'de> Visitor<'de> for InOrder {
            type Value = Components;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map from names to bytes")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Components, A::Error> {
                let mut components = Components::default();
                while let Some((name, bytes)) = map.next_entry::<String, usize>()? {
                    components.add(&name, bytes);
                }
                Ok(components)
            }
        }
        deserializer.deserialize_map(InOrder)
    }
}

/// What is in memory during a phase.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PhasePlan {
    /// Which phase.
    pub phase: Phase,
    /// The sum of its components.
    pub bytes: usize,
    /// What it holds.
    pub components: Components,
}

/// The memory of a job. It serializes as `tightfit plan --json` prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Plan {
    /// The model's parameters.
    pub params: usize,
    /// The parameters that are trained.
    pub trainable_params: usize,
    /// The share of those whose moments are packed, from 0 to 1.
    pub packed_moments_share: f64,
    /// Whether the model's shapes were guessed, or some are unknown.
    pub approximate: bool,
    /// The job, with every choice made.
    pub job: Job,
    /// Why `auto` chose this method, if it had to choose.
    pub choice: Option<String>,
    /// The format of the layers' matrices, in words.
    pub base_format: String,
    /// What is done to save memory without changing the results.
    pub tactics: Tactics,
    /// The largest pass.
    pub shape: Shape,
    /// The largest pass in evaluation, if there is any.
    pub evaluation_shape: Option<Shape>,
    /// The same in generation, which evaluation includes where answers are short.
    pub generation_shape: Option<Shape>,
    /// The most memory that the run holds at once. If it does not fit, tightfit's is the least that it can run in.
    pub peak_bytes: usize,
    /// The phase that needs that much.
    pub peak_phase: Phase,
    /// What that phase holds.
    pub components: Components,
    /// Every phase, in order.
    pub phases: Vec<PhasePlan>,
    /// For other runtimes, what the device's context and allocator take beyond the peak. The verdict includes it.
    pub reserve_bytes: usize,
    /// What the peak was compared with.
    pub ceiling: Ceiling,
    /// How the peak compares.
    pub verdict: Verdict,
    /// Why tightfit cannot run this model, if the plan is for its own runtime and it cannot. The verdict is then about
    /// memory alone.
    #[serde(default)]
    pub cannot_run: Option<String>,
    /// The runtime's settings that the plan is for.
    pub assumptions: Vec<String>,
    /// What was guessed, left out or never measured.
    pub notes: Vec<String>,
    /// The same job under each method or, for inference, on each base.
    pub methods: Vec<Alternative>,
    /// How much of full fine-tuning's peak it saves, from 0 to 1.
    pub saving_against_full: Option<f64>,
    /// Ways to need less, least harmful first; then, if the job does not fit and one is not enough, the fewest that
    /// are. Empty if the verdict is `Fits`.
    pub remedies: Vec<Alternative>,
    /// The fewest changes that make the job fit, if it does not and any do. They keep the model.
    pub smallest_set: Option<Alternative>,
    /// The most rows in a pass that fit, at this length.
    pub largest_micro_batch: Option<usize>,
    /// The longest rows that fit, at this micro-batch and within the model's positions.
    pub largest_seq_len: Option<usize>,
}

impl Plan {
    /// What the verdict compares with the ceiling: the peak and the reserve.
    pub fn needed_bytes(&self) -> usize {
        self.peak_bytes + self.reserve_bytes
    }
}
