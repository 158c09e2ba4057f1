//! The subcommands, and what they share.

pub mod data;
pub mod eval;
pub mod export;
pub mod generate;
pub mod plan;
pub mod quantize;
pub mod train;
mod whole_rows;

use anyhow::{Context, Result};
use tightfit_model::Architecture;
use tightfit_planner::{Ceiling, Plan, Verdict};
use tightfit_trainer::{AccuracyTest, Dataset, NoAccuracy};

use crate::report;
use crate::terminal::{self, print};
pub use whole_rows::WholeRows;

/// Runs all of `work` inside a pool, so that the thread that hands out tasks also takes them.
fn in_pool(threads: usize, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
    pool.with_context(|| format!("cannot start {threads} threads"))?.install(work)
}

fn ceiling(budget: Option<usize>) -> Result<Ceiling> {
    budget
        .map(Ceiling::budget)
        .or_else(Ceiling::this_machine)
        .context("cannot tell how much memory is free. Pass --budget")
}

/// The plan if it fits. Otherwise it is printed, and the command fails.
pub fn fitting(model: &str, architecture: &Architecture, plan: Plan, json: bool) -> Result<Plan> {
    if plan.verdict == Verdict::WontFit {
        let text = report::plan_text(model, architecture.as_ref(), &plan);
        print(if json { report::plan_json(model, &plan).to_string() } else { text })?;
    }
    Ok(report::require_fit(&plan).map(|()| plan)?)
}

/// Why `data` gets no accuracy, unless the user has `declined` it. No `accuracy_test` is tried for plain text.
fn reason_for_no_accuracy(
    data: &Dataset,
    accuracy_test: Option<&Result<AccuracyTest<'_>, NoAccuracy>>,
    declined: bool,
) -> Option<String> {
    match accuracy_test {
        _ if declined => None,
        _ if !data.is_chat() => Some(NoAccuracy::PlainText.to_string()),
        accuracy_test => accuracy_test?.as_ref().err().map(NoAccuracy::to_string),
    }
}

/// Runs `work` on `rows` under a progress bar.
fn with_row_progress<T>(title: &str, rows: usize, work: impl FnOnce(&mut dyn FnMut(usize)) -> T) -> T {
    let bar = terminal::progress_bar(title, rows as u64, "{pos} of {len} rows");
    let result = work(&mut |done| bar.set_position(done as u64));
    bar.finish_and_clear();
    result
}
