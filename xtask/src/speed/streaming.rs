//! What streaming the weights costs, with the page cache warm and with it emptied as fast as it fills.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::rounds::Results;
use crate::measure::{compare_rates, median, print_headings};
use crate::peers::tightfit;

struct Case {
    name: &'static str,
    /// The value of `--streaming`.
    streaming: &'static str,
    /// Whether the run's files are dropped from the page cache again and again.
    evicts: bool,
}

/// The others are compared with the first.
const CASES: [Case; 3] = [
    Case { name: "resident", streaming: "off", evicts: false },
    Case { name: "warm", streaming: "on", evicts: false },
    Case { name: "evicted", streaming: "on", evicts: true },
];

/// Drops from the page cache every file that a process has open. This works only on Linux.
fn evict(process: u32) -> Result<()> {
    let script = "for file in /proc/$0/fd/*; do [ -f $file ] && sync $file && dd if=$file iflag=nocache count=0; done";
    Command::new("sh").args(["-c", script, &process.to_string()]).output()?;
    Ok(())
}

/// Trains for one step, and returns the JSON that the command prints.
fn train_one_step(model: &Path, folder: &Path, case: &Case) -> Result<Value> {
    let flags = "--method qlora --precision f32 --checkpointing --batch-size 1 --steps 1 --no-shuffle --overwrite";
    let mut command = tightfit(&format!("train {flags} --streaming {}", case.streaming))?;
    command.arg(model).arg("--data").arg(model.join("rows.jsonl")).arg("--out").arg(folder.join("adapter"));
    // Its one line of results fits in the pipe, so it can end before that is read.
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    while case.evicts && child.try_wait()?.is_none() {
        evict(child.id())?;
        std::thread::sleep(Duration::from_secs(2));
    }
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn run(model: &Path, rounds: u8) -> Result<()> {
    // The system's temporary folder may be in memory.
    let folder = tempfile::tempdir_in(model)?;
    let mut results = vec![Results::default(); CASES.len()];
    for _ in 0..rounds {
        for (case, results) in CASES.iter().zip(&mut results) {
            results.push(train_one_step(model, folder.path(), case)?);
        }
    }
    let resident = results[0].tokens_per_second()?;
    print_headings(&["Weights", "Tokens/s", "Against resident", "Peak RSS, MB"]);
    for (case, results) in CASES.iter().zip(&results) {
        let rates = results.tokens_per_second()?;
        let peak = results.peak_megabytes()?;
        println!("| {} | {:.1} | {} | {peak:.0} |", case.name, median(&rates), compare_rates(&rates, &resident));
    }
    Ok(())
}
