//! What `plan` shows beside the job itself: the other methods, the limits and the grid.

use tightfit_planner::{Plan, Runtime, Tactics, Task};

use crate::terminal::{bytes, counted};

pub fn comparisons_text(plan: &Plan, grid: &[Plan]) -> String {
    let mut lines = vec![format!("\nSide by side{}:", super::reserve_remark(plan))];
    for other in &plan.methods {
        let is_own_choice = plan.job.runtime == Runtime::Tightfit && other.tactics != Tactics::default();
        let tactics = if is_own_choice { other.tactics.to_string() } else { String::new() };
        let line =
            format!("  {:<14}{:>10}  {:<12}  {tactics}", other.description, bytes(other.needed_bytes()), other.verdict);
        lines.push(line.trim_end().into());
    }
    if let Some(saving) = plan.saving_against_full.filter(|&saving| saving > 0.0) {
        lines.push(format!("  This job saves {:.1}% against full fine-tuning.", 100.0 * saving));
    }
    let rows = if plan.job.task == Task::Train { "micro-batch" } else { "batch-size" };
    let limits = [(rows, plan.largest_micro_batch), ("seq-len", plan.largest_seq_len)];
    let limits: Vec<_> = limits.iter().filter_map(|(flag, most)| Some(format!("--{flag} {}", (*most)?))).collect();
    if !limits.is_empty() {
        lines.push(format!("\nThe most that fits, changing one at a time: {}", limits.join(", or ")));
    }
    lines.extend(grid_lines(grid));
    if (plan.job.runtime, plan.job.task) == (Runtime::Tightfit, Task::Train) {
        lines
            .push("\nThis is for rows of full length, and longer rows need more. Unless it is given --seq-len,".into());
        lines.push(
            "train keeps every row whole, so plan with the length of your longest, which tightfit data shows.".into(),
        );
        lines.push("Your data adds 32 bytes a row, and up to 4 MiB.".into());
    }
    lines.join("\n")
}

/// A column for each length. The cells come a line at a time.
fn grid_lines(grid: &[Plan]) -> Vec<String> {
    let mut lines = Vec::new();
    // `auto` chooses a base for each cell, so a larger job can have the smaller peak.
    let bases_differ = grid.iter().any(|cell| cell.base_format != grid[0].base_format);
    let base =
        |cell: &Plan| cell.job.quantization.quant.filter(|_| bases_differ).map(|quant| format!(", --quant {quant}"));
    let width = if bases_differ { 37 } else { 23 };
    for line in grid.chunk_by(|a, b| (a.job.rank, a.job.micro_batch) == (b.job.rank, b.job.micro_batch)) {
        let cells = |text: &dyn Fn(&Plan) -> String| {
            line.iter().map(|cell| format!("  {:<width$}", text(cell))).collect::<String>()
        };
        if lines.is_empty() {
            lines.push(format!(
                "\n  rank  micro-batch{}",
                cells(&|cell| format!("{:>16}", counted(cell.job.seq_len, "token")))
            ));
        }
        let (rank, rows) = (line[0].job.rank, line[0].job.micro_batch.unwrap_or(1));
        lines.push(format!(
            "{rank:>6}  {rows:>11}{}",
            cells(&|cell| format!(
                "{:>9} {}{}",
                bytes(cell.needed_bytes()),
                cell.verdict,
                base(cell).unwrap_or_default()
            ))
        ));
    }
    lines.iter().map(|line| line.trim_end().into()).collect()
}
