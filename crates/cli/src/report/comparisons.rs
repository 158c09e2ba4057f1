//! What `plan` shows beside the job itself: the other methods, the limits and the grid.

use tightfit_planner::{Plan, Runtime, Tactics, Task};
use tightfit_trainer::internal::counted;

use super::plan::{needs_text, reserve_remark};

const ROW_LENGTH_REMARK: &str = "\n\
    This is for rows of full length, and longer rows need more. Unless it is given --seq-len,\n\
    train keeps every row whole, so plan with the length of your longest, which tightfit data shows.\n\
    Your data adds 32 bytes a row, and up to 4 MiB.";

pub fn comparisons_text(plan: &Plan, grid: &[Plan]) -> String {
    let mut lines = method_lines(plan);
    lines.extend(limits_line(plan));
    lines.extend(grid_lines(grid));
    if plan.job.runtime == Runtime::Tightfit && plan.job.task == Task::Train {
        lines.push(ROW_LENGTH_REMARK.into());
    }
    lines.join("\n")
}

fn method_lines(plan: &Plan) -> Vec<String> {
    if plan.methods.is_empty() {
        return Vec::new();
    }
    let mut lines = vec![format!("\nSide by side{}:", reserve_remark(plan))];
    for other in &plan.methods {
        // Only our own runtime chooses tactics by itself.
        let has_chosen = plan.job.runtime == Runtime::Tightfit && other.tactics != Tactics::default();
        let tactics = if has_chosen { other.tactics.to_string() } else { String::new() };
        let line = format!(
            "  {:<14}{:>10}  {:<12}  {tactics}",
            other.description,
            needs_text(other.needed_bytes(), other.gpu_bytes),
            other.verdict
        );
        lines.push(line.trim_end().into());
    }
    if let Some(saving) = plan.saving_against_full.filter(|&saving| saving > 0.0) {
        lines.push(format!("  This job saves {:.1}% against full fine-tuning.", 100.0 * saving));
    }
    lines
}

fn limits_line(plan: &Plan) -> Option<String> {
    let mut limits = Vec::new();
    if let Some(rows) = plan.largest_micro_batch {
        let flag = if plan.job.task == Task::Train { "--micro-batch" } else { "--batch-size" };
        limits.push(format!("{flag} {rows}"));
    }
    if let Some(seq_len) = plan.largest_seq_len {
        limits.push(format!("--seq-len {seq_len}"));
    }
    if limits.is_empty() {
        return None;
    }
    Some(format!("\nThe most that fits, changing one at a time: {}", limits.join(", or ")))
}

/// A line for each rank and micro-batch, and a column for each length. The cells come a line at a time.
fn grid_lines(grid: &[Plan]) -> Vec<String> {
    // `auto` chooses a base for each cell, so a larger job can have the smaller peak.
    let bases_differ = grid.iter().any(|cell| cell.base_format != grid[0].base_format);
    let for_gpu = if grid.iter().any(|cell| cell.gpu.is_some()) { 12 } else { 0 };
    let width = for_gpu + if bases_differ { 37 } else { 23 };
    let line = |start: String, cells: &[Plan], text: &dyn Fn(&Plan) -> String| {
        let cells: String = cells.iter().map(|cell| format!("  {:<width$}", text(cell))).collect();
        format!("{start}{cells}").trim_end().to_owned()
    };
    let heading = |cell: &Plan| format!("{:>16}", counted(cell.job.seq_len, "token"));
    let figure = |cell: &Plan| {
        let text = format!("{:>9} {}", needs_text(cell.needed_bytes(), cell.gpu_bytes), cell.verdict);
        match cell.job.quantization.quant {
            Some(quant) if bases_differ => format!("{text}, --quant {quant}"),
            _ => text,
        }
    };

    let mut lines = Vec::new();
    let is_same_line =
        |one: &Plan, next: &Plan| one.job.rank == next.job.rank && one.job.micro_batch == next.job.micro_batch;
    for cells in grid.chunk_by(is_same_line) {
        if lines.is_empty() {
            lines.push(line("\n  rank  micro-batch".into(), cells, &heading));
        }
        let job = &cells[0].job;
        lines.push(line(format!("{:>6}  {:>11}", job.rank, job.micro_batch.unwrap_or(1)), cells, &figure));
    }
    lines
}
