//! Tests of the planner's choices, verdicts and refusals. `tightfit-bench` checks tightfit's own bytes against real
//! allocations.

mod advice;
mod components;
mod jobs;
mod ladder;
mod ledgers;
mod models;
mod runtimes;
mod settings;

use serde_json::Value;
use tightfit_planner::{Ceiling, Error, Job, Outline, Plan, Planner};

/// The model of the tests that name none.
const MODEL: &str = "Llama-3.2-1B";

fn job_from(fields: Value) -> Job {
    serde_json::from_value(fields).unwrap()
}

fn plan_of(model: &str, job: &Value, budget: usize) -> Result<Plan, Error> {
    let outline = Outline::parse(model)?.unwrap();
    Planner::new(&outline, Ceiling::budget(budget)).plan(&job_from(job.clone()))
}

fn plan(job: Value, budget: usize) -> Result<Plan, Error> {
    plan_of(MODEL, &job, budget)
}

/// The job's peak if memory is unlimited.
fn peak(job: Value) -> usize {
    plan(job, usize::MAX).unwrap().peak_bytes
}

/// Adds the fields of `changes` to `job`.
fn with(mut job: Value, changes: Value) -> Value {
    job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    job
}
