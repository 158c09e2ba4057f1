//! Whole runs against their plans.
//!
//! Each run is done twice: as the `tightfit` command, to measure the peak of a process, and within this process, where
//! the allocator counts its heap.

mod cases;
mod gpu;
mod heap;
mod quantizing;

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tightfit_planner::{Component, Phase, Plan, Tactics};

use crate::report::relative_error;
use crate::{CountingAllocator, Options, Process, Row, synthetic};
use cases::{Case, Model};
pub(crate) use gpu::measure as measure_on_gpu;

/// The data files that the cases read, each with the number of tokens in its longest row, and the number of words
/// that all its rows start with.
const DATA_FILES: [(&str, usize, usize); 5] = [
    ("rows.jsonl", 128, 0),
    ("long.jsonl", 512, 0),
    ("tiny.jsonl", 12, 0),
    ("sliced.jsonl", 1300, 0),
    ("shared.jsonl", 1400, 400),
];
const ROWS_IN_A_FILE: usize = 4;
const ANSWER_ROWS: &str =
    "generate model --adapter out --max-tokens 4 --data rows.jsonl --out answers.jsonl --overwrite --precision int8";

/// Measures every case on every model. There are none if the options name no command.
pub(crate) fn measure(allocator: &CountingAllocator, options: &Options) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    if options.command.is_empty() {
        return Ok(rows);
    }
    for model in cases::models(options.quick) {
        let folder = tempfile::tempdir()?;
        let section = format!("Training {}", model.name);
        let workspace = Workspace { allocator, command: &options.command, folder: folder.path(), section };
        rows.extend(workspace.measure_model(&model)?);
    }
    Ok(rows)
}

/// A folder in which one model's cases run.
struct Workspace<'a> {
    allocator: &'a CountingAllocator,
    /// The program that is the `tightfit` command, and its first arguments.
    command: &'a [OsString],
    folder: &'a Path,
    /// The title of the table that the cases go into.
    section: String,
}

impl Workspace<'_> {
    /// Writes the model, a copy of it in NF4, and the data.
    fn prepare(&self, model: &Model) -> Result<()> {
        synthetic::write_model(&self.folder.join("model"), &model.config, 0)?;
        for (file, tokens, shared) in DATA_FILES {
            synthetic::write_rows_with_prefix(&self.folder.join(file), ROWS_IN_A_FILE, tokens, shared)?;
        }
        synthetic::write_pairs(&self.folder.join("pairs.jsonl"), ROWS_IN_A_FILE, 60, 30)?;
        synthetic::write_pairs(&self.folder.join("long-pairs.jsonl"), ROWS_IN_A_FILE, 300, 400)?;
        self.run_command("quantize model --out packed")?;
        Ok(())
    }

    fn measure_model(&self, model: &Model) -> Result<Vec<Row>> {
        self.prepare(model)?;
        let mut rows = Vec::new();
        for case in &model.cases {
            rows.push(self.measure_case(case)?);
            if model.runs_other_commands && trains_adapters(case) && !case.has_smallest_budget {
                let generate = format!("generate model --adapter out --max-tokens 4 --prompt {}", "w1,".repeat(200));
                rows.push(self.measure_run("  generating with it", &generate)?);
                rows.push(self.measure_run("  answering a file in int8", ANSWER_ROWS)?);
                rows.push(self.measure_run("  merging it", "export model --adapter out --out merged --overwrite")?);
            }
        }
        if model.runs_other_commands {
            rows.extend(quantizing::measure(self)?);
        }
        Ok(rows)
    }

    fn measure_case(&self, case: &Case) -> Result<Row> {
        let mut arguments = train_arguments(case);
        if case.has_smallest_budget {
            arguments += &format!(" --budget {}", self.smallest_budget(&arguments, "--budget")?);
        }
        self.measure_run_with(case.name, &arguments, |tactics| case.check_tactics(tactics))
    }

    /// The budget that the command names for `flag` when it refuses these arguments a megabyte.
    fn smallest_budget(&self, arguments: &str, flag: &str) -> Result<String> {
        let refusal = self.run_command(&format!("{arguments} {flag} 1MB")).err().context("a run fitted in 1 MB")?;
        let refusal = refusal.to_string();
        let (_, advice) = refusal.split_once(&format!("works is {flag} ")).with_context(|| refusal.clone())?;
        Ok(advice.chars().take_while(char::is_ascii_alphanumeric).collect())
    }

    /// Measures the run with these arguments, first as a process and then on this process's heap.
    fn measure_run(&self, case: &str, arguments: &str) -> Result<Row> {
        self.measure_run_with(case, arguments, |_| Ok(()))
    }

    fn measure_run_with(&self, case: &str, arguments: &str, check: impl Fn(Tactics) -> Result<()>) -> Result<Row> {
        let result = self.run_command(arguments)?;
        let plan: Plan = serde_json::from_value(result["plan"].clone())?;
        check(plan.tactics)?;
        let run = heap::Run { folder: self.folder, arguments, plan: &plan, result: &result };
        let (whole, step) = run.count(self.allocator)?;
        let row = Row::new(&self.section, case, heap_estimate(&plan), whole, step);
        Ok(Row { process: process(&result, plan.peak_bytes, plan.peak_phase), ..row })
    }

    /// Runs the command in the folder, and returns the JSON that it prints. `arguments` are separated by spaces.
    fn run_command(&self, arguments: &str) -> Result<Value> {
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(arguments.split(' ')).arg("--json").current_dir(self.folder);
        let output = command.output()?;
        ensure!(output.status.success(), "tightfit {arguments}: {}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

fn trains_adapters(case: &Case) -> bool {
    !case.flags.contains("--method full")
}

fn train_arguments(case: &Case) -> String {
    let base = if case.base_is_quantized { "packed" } else { "model" };
    let mut arguments = format!("train {base}");
    // A second data file would add to the first, instead of replacing it.
    if !case.flags.contains("--data") {
        arguments += " --data rows.jsonl";
    }
    if !case.flags.contains("--eval-data") {
        arguments += " --eval-data tiny.jsonl";
    }
    let out = if trains_adapters(case) { "out" } else { "whole" };
    format!("{arguments} --steps 2 --out {out} --overwrite {}", case.flags)
}

/// The plan's peak without what the allocator does not count: the process itself, and the data, which is read before.
fn heap_estimate(plan: &Plan) -> usize {
    let mut peak = 0;
    for phase in plan.phases.iter().filter(|phase| phase.phase != Phase::Prepare) {
        let uncounted = phase.components.get(Component::Process) + phase.components.get(Component::Data);
        peak = peak.max(phase.bytes - uncounted);
    }
    peak
}

/// Reads the process's figures from the command's `result`. Some systems do not tell a process its peak.
fn process(result: &Value, planned_bytes: usize, phase: Phase) -> Option<Process> {
    let rss_bytes = result["peak_rss_bytes"].as_u64()? as usize;
    let error = relative_error(planned_bytes, rss_bytes);
    Some(Process { planned_bytes, rss_bytes, error, phase, tokens_per_second: result["tokens_per_second"].as_f64() })
}
