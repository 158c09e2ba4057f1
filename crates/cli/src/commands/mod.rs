//! The subcommands, and what they share.

pub mod eval;
pub mod export;
pub mod generate;
pub mod plan;
pub mod quantize;
pub mod train;

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result};
use tightfit_model::Architecture;
use tightfit_planner::{Ceiling, Plan, Verdict};
use tightfit_trainer::{DataReport, Dataset, Tokenizer};

use crate::report;
use crate::terminal::{self, count, print};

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

/// Reads a data file, and says what was found.
fn read_data(
    path: &Path,
    (tokenizer, architecture): (&Tokenizer, &Architecture),
    seq_len: usize,
    max_rows: Option<NonZeroUsize>,
) -> Result<(Dataset, DataReport)> {
    let (is_limited, seq_len) =
        architecture.position_limit().filter(|&limit| limit < seq_len).map_or((false, seq_len), |limit| (true, limit));
    let advice = if is_limited { "The model can take no more" } else { "Raise --seq-len" };
    let (data, report) = Dataset::read(path, tokenizer, seq_len, max_rows.map(usize::from))?;
    let (rows, tokens, targets) = (count(data.rows()), count(data.tokens()), count(data.target_tokens()));
    note!("{}: {rows} rows, {tokens} tokens, {targets} of them targets; {}", path.display(), report.mapping);
    if report.truncated_rows > 0 {
        note!("warning: {} rows were cut at {seq_len} tokens. {advice}", count(report.truncated_rows));
    }
    if report.dropped_rows > 0 {
        note!(
            "warning: {} rows were left out, as their answers start beyond {seq_len} tokens. {advice}",
            count(report.dropped_rows)
        );
    }
    let longest = (0..data.rows()).map(|row| data.row(row).len()).max().unwrap_or(0);
    if let Some(limit) = architecture.max_positions().filter(|&limit| longest > limit) {
        note!("warning: a row has {longest} tokens, but the model was made for at most {limit}");
    }
    Ok((data, report))
}

/// Runs `work` on `rows` under a progress bar.
fn with_row_progress<T>(title: &str, rows: usize, work: impl FnOnce(&mut dyn FnMut(usize)) -> T) -> T {
    let bar = terminal::progress_bar(title, rows as u64, "{pos} of {len} rows");
    let result = work(&mut |done| bar.set_position(done as u64));
    bar.finish_and_clear();
    result
}
