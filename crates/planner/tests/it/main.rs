//! Choices, verdicts and refusals. `tightfit-bench` holds tightfit's own bytes to real allocations.

mod advice;
mod jobs;
mod models;
mod runtimes;

use serde_json::Value;
use tightfit_planner::{Ceiling, Error, Outline, Plan, Planner};

fn plan_of(model: &str, job: &Value, budget: usize) -> Result<Plan, Error> {
    let outline = Outline::parse(model)?.unwrap();
    Planner::new(&outline, Ceiling::budget(budget)).plan(&serde_json::from_value(job.clone()).unwrap())
}

fn plan(job: Value, budget: usize) -> Result<Plan, Error> {
    plan_of("Llama-3.2-1B", &job, budget)
}

fn peak(job: Value) -> usize {
    plan(job, usize::MAX).unwrap().peak_bytes
}

/// `job`, with the fields of `changes`.
fn with(mut job: Value, changes: Value) -> Value {
    job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    job
}
