//! What streaming the weights costs, with the page cache warm and with it emptied as fast as it fills.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::jobs::{compared, figures};
use super::median;
use crate::peers::tightfit;

/// Drops from the page cache every file that a process has open. Linux only.
fn evict(process: u32) -> Result<()> {
    let script = "for file in /proc/$0/fd/*; do [ -f $file ] && sync $file && dd if=$file iflag=nocache count=0; done";
    Command::new("sh").args(["-c", script, &process.to_string()]).output()?;
    Ok(())
}

fn step(model: &Path, folder: &Path, streaming: &str, evicts: bool) -> Result<Value> {
    let flags = "--method qlora --checkpointing --batch-size 1 --steps 1 --no-shuffle --overwrite";
    let mut command = tightfit(&format!("train {flags} --streaming {streaming}"))?;
    command.arg(model).arg("--data").arg(model.join("rows.jsonl")).arg("--out").arg(folder.join("adapter"));
    // Its one line of results fits in the pipe.
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    while evicts && child.try_wait()?.is_none() {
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
    let (cases, mut results) =
        ([("resident", "off", false), ("warm", "on", false), ("evicted", "on", true)], <[Vec<_>; 3]>::default());
    for _ in 0..rounds {
        for ((_, streaming, evicts), results) in cases.iter().zip(&mut results) {
            results.push(step(model, folder.path(), streaming, *evicts)?);
        }
    }
    let resident = figures(&results[0], "/tokens_per_second")?;
    println!("| Weights | Tokens/s | Against resident | Peak RSS, MB |\n|---|---|---|---|");
    for ((name, ..), results) in cases.iter().zip(&results) {
        let (rates, peak) =
            (figures(results, "/tokens_per_second")?, median(figures(results, "/peak_rss_bytes")?) / 1e6);
        println!("| {name} | {:.1} | {} | {peak:.0} |", median(rates.clone()), compared(&rates, &resident));
    }
    Ok(())
}
