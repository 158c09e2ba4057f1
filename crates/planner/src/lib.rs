#![doc = include_str!("../README.md")]

mod advice;
mod alternative;
mod ceiling;
mod census;
mod change;
mod choices;
mod device;
mod difference;
mod error;
mod job;
mod ledger;
mod message;
mod plan;
mod planner;
mod quantization;
mod recipe;
mod remedy;
mod tactics;
mod targets;
mod workload;

pub use alternative::Alternative;
pub use ceiling::{Ceiling, Verdict};
pub use change::Change;
pub use choices::{Method, Optimizer, Quant, Runtime, Sharding, Streaming, Task};
pub use device::Device;
pub use difference::{Difference, Effect};
pub use error::Error;
pub use job::Job;
pub use message::{Message, Setting};
pub use plan::{Components, Phase, PhasePlan, Plan};
pub use planner::Planner;
pub use quantization::Quantization;
pub use tactics::Tactics;
pub use tightfit_model::{Architecture, Outline, Streamed};
pub use tightfit_quant_core::{Format, Grouping, Symmetry, half, ndarray};
pub use workload::{Extent, Shape, Workload};

#[doc(hidden)]
pub use {difference::Differences, message::MessageWriter, recipe::Recipe};
