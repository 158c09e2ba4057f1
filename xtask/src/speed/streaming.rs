//! What streaming the weights costs, with the page cache warm and with it emptied as fast as it fills.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tightfit_bench::internal::write_rows;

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

/// What Linux has counted of a process's reads.
#[derive(Clone, Copy, Default)]
struct Reads {
    /// The bytes that it has asked for, whether or not the page cache had them.
    asked: f64,
    from_disk: f64,
}

impl Reads {
    fn of(process: u32) -> Result<Self> {
        let counts = std::fs::read_to_string(format!("/proc/{process}/io"))?;
        let count = |name: &str| counts.lines().find_map(|line| line.strip_prefix(name)?.parse().ok());
        Ok(Self {
            asked: count("rchar: ").context(counts.clone())?,
            from_disk: count("read_bytes: ").context(counts.clone())?,
        })
    }
}

/// What the second update of a run reads, while the page cache is emptied again and again.
fn reads_of_an_update(model: &Path, folder: &Path, micro_batches: usize) -> Result<Reads> {
    let rows = folder.join("short.jsonl");
    write_rows(&rows, 3 * micro_batches, 64)?;
    let flags = "--method qlora --streaming on --micro-batch 1 --steps 3 --no-checkpoints --overwrite";
    let mut command = tightfit(&format!("train {flags} --batch-size {micro_batches}"))?;
    command.arg(model).arg("--data").arg(rows).arg("--out").arg(folder.join("adapter"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let process = child.id();
    let mut messages = BufReader::new(child.stderr.take().expect("it is piped")).lines().map_while(Result::ok);
    let mut after_next_step = || {
        messages.find(|line| line.starts_with("step ")).context("the run failed")?;
        Reads::of(process)
    };
    let is_over = AtomicBool::new(false);
    let counts = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) && evict(process).is_ok() {
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        let counts = after_next_step().and_then(|first| Ok((first, after_next_step()?)));
        is_over.store(true, Ordering::Relaxed);
        counts
    });
    child.kill()?;
    child.wait()?;
    let (before, after) = counts?;
    Ok(Reads { asked: after.asked - before.asked, from_disk: after.from_disk - before.from_disk })
}

/// Compares what an update of one micro-batch reads with what one of eight does. Activations in temporary files count too.
fn compare_reads(model: &Path, folder: &Path) -> Result<()> {
    print_headings(&["Micro-batches", "MB asked for in an update", "MB read from the disk"]);
    for micro_batches in [1, 8] {
        let Reads { asked, from_disk } = reads_of_an_update(model, folder, micro_batches)?;
        println!("| {micro_batches} | {:.0} | {:.0} |", asked / 1e6, from_disk / 1e6);
    }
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
    compare_reads(model, folder.path())?;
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
