#![doc = include_str!("../README.md")]

mod account;
mod advice;
mod alternative;
mod base_choice;
mod candidate;
mod ceiling;
mod change;
mod choices;
mod component;
mod device;
mod difference;
mod disk;
mod error;
mod external;
mod gpu;
mod job;
mod ledger;
mod message;
mod model;
mod native;
mod plan;
mod planner;
mod quantization;
mod recipe;
mod remedy;
mod scenario;
mod strategy;
mod svg;
mod tactics;
mod workload;

pub use alternative::Alternative;
pub use ceiling::{Ceiling, Verdict};
pub use change::Change;
pub use choices::{Method, Objective, Optimizer, Precision, Quant, Runtime, Sharding, Streaming, Task};
pub use component::{Component, ComponentName, Components};
pub use device::Device;
pub use difference::{Difference, Effect};
pub use error::Error;
pub use gpu::{GpuMemory, GpuPlan};
pub use job::Job;
pub use ledger::MemoryKind;
pub use message::{Message, Setting};
pub use plan::{Phase, PhasePlan, Plan};
pub use planner::Planner;
pub use quantization::Quantization;
pub use tactics::Tactics;
pub use tightfit_model::{Architecture, Outline, Streamed};
pub use tightfit_quant_core::{Format, Grouping, Symmetry, half, ndarray};
pub use workload::{Extent, Pairs, Sequences, Shape, Sweep, Workload};

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::difference::Differences;
    pub use crate::disk::SavedSizes;
    pub use crate::message;
    pub use crate::message::MessageWriter;
    pub use crate::recipe::Recipe;
    pub use crate::svg::{Svg, SvgAttribute};
    pub use crate::workload::PromptCounter;
}
