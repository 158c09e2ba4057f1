#![doc = include_str!("../README.md")]

mod ceiling;
mod error;
mod job;
mod plan;
mod planner;
mod recipe;
mod remedy;
mod workload;

pub use ceiling::{Ceiling, Verdict};
pub use error::Error;
pub use job::{Job, Method, Optimizer, Quant, Quantization};
pub use plan::{Component, Phase, PhasePlan, Plan, Remedy};
pub use planner::Planner;
pub use recipe::Recipe;
pub use tightfit_model::Architecture;
pub use tightfit_quant_core::{Format, Grouping, Symmetry};
pub use workload::{Shape, Workload};
