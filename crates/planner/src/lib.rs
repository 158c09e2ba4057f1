#![doc = include_str!("../README.md")]

mod advice;
mod ceiling;
mod census;
mod choices;
mod device;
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

pub use ceiling::{Ceiling, Verdict};
pub use choices::{Method, Optimizer, Quant, Runtime, Sharding, Streaming, Task};
pub use device::Device;
pub use error::Error;
pub use job::Job;
#[doc(hidden)]
pub use message::MessageWriter;
pub use message::{Message, Setting};
pub use plan::{Alternative, Components, Phase, PhasePlan, Plan};
pub use planner::Planner;
pub use quantization::Quantization;
#[doc(hidden)]
pub use recipe::Recipe;
pub use tactics::Tactics;
pub use tightfit_model::{Architecture, Outline, Streamed};
pub use tightfit_quant_core::{Format, Grouping, Symmetry, half, ndarray};
pub use workload::{Extent, Shape, Workload};
