//! The result of planning.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Ceiling, Recipe, Verdict};

/// A stretch of a run with its own memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// Turning text into tokens, before any weight is read.
    Prepare,
    /// Reading and packing the weights.
    Load,
    /// A training step.
    Step,
    /// Evaluation between or after steps.
    Evaluate,
    /// Writing the result.
    Save,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A named share of memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Component {
    /// Such as `weights` or `activations`.
    pub name: String,
    /// Its size.
    pub bytes: usize,
}

/// What is in memory during a phase.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PhasePlan {
    /// Which phase.
    pub phase: Phase,
    /// Its components, none of them empty.
    pub components: Vec<Component>,
}

impl PhasePlan {
    /// The sum of the components.
    pub fn bytes(&self) -> usize {
        self.components.iter().fold(0, |sum, component| sum.saturating_add(component.bytes))
    }
}

/// A change to the job that lowers its peak.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Remedy {
    /// What it does and costs.
    pub description: String,
    /// What to add to the command.
    pub flags: String,
    /// The peak with it.
    pub peak_bytes: usize,
    /// The verdict with it.
    pub verdict: Verdict,
}

/// The memory of a job.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The job with every choice made.
    pub recipe: Recipe,
    /// The model's parameters.
    pub params: usize,
    /// The parameters that are trained.
    pub trainable_params: usize,
    /// The share of those whose moments are packed, from 0 to 1.
    pub packed_moments_share: f64,
    /// Every phase, in order.
    pub phases: Vec<PhasePlan>,
    /// What the peak was compared with.
    pub ceiling: Ceiling,
    /// How the peak compares.
    pub verdict: Verdict,
    /// Ways to need less, least harmful first. Empty if the verdict is `Fits`.
    pub remedies: Vec<Remedy>,
}

impl Plan {
    /// The phase that needs the most.
    pub fn peak(&self) -> &PhasePlan {
        self.phases.iter().max_by_key(|phase| phase.bytes()).expect("a plan has phases")
    }

    /// The most memory that the run holds at once.
    pub fn peak_bytes(&self) -> usize {
        self.peak().bytes()
    }
}
