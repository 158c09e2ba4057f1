//! The table of the built-in models on which a job fits.

use tightfit_planner::{Ceiling, Plan, Runtime, Streamed, Task};
use tightfit_trainer::internal::{bytes, counted};
use tightfit_trainer::{KnownModel, LargestModels};

use super::forecast::{command_text, rate};
use super::plan::needs_text;
use crate::terminal::duration;

const HEADINGS: [&str; 8] = ["Model", "Size", "Download", "Memory", "Temporary", "Tokens/s", "1,000 rows", "How"];

pub fn largest_models_text(largest: &LargestModels) -> String {
    let ceiling = &largest.ceiling;
    let mut lines = vec![format!("Memory     {} ({})", bytes(ceiling.bytes), ceiling.source)];
    if let Some(free) = largest.free_disk_bytes {
        lines.push(format!("Disk       {} free here, for temporary files and perhaps the download", bytes(free)));
    }
    let Some(first) = largest.models.first() else { return lines.join("\n") };

    let job = &first.plan.plan.job;
    let work = if job.task == Task::Train { "train on rows of" } else { "run with a context of" };
    lines.push(format!("\nThe models that {} can {work} {}:\n", largest.runtime, counted(job.seq_len, "token")));
    lines.extend(table(&largest.models.iter().map(cells).collect::<Vec<_>>()));
    if let Some(gpu) = &first.plan.plan.gpu {
        let Ceiling { bytes: limit, source, .. } = &gpu.memory.ceiling;
        lines.push(format!("\nThe memory is that on the GPU, which has {} ({source}), and then RAM.", bytes(*limit)));
    } else if first.forecast.is_some() {
        lines.push("\nThe speeds are rough, and are those of this machine's CPU.".into());
    }
    lines.push("\nName a model for its whole plan, with the ways to use less.".into());
    if let Some(command) = &largest.command {
        lines.push(command_text("To run the largest that needs neither days nor a larger disk", command));
    }
    lines.join("\n")
}

/// A cell for each of the [`HEADINGS`]. It is empty if the job has no such figure.
fn cells(model: &KnownModel) -> [String; 8] {
    let plan = &model.plan.plan;
    let forecast = model.forecast.as_ref();
    let unless_zero = |size| if size == 0 { "none".into() } else { bytes(size) };
    [
        model.plan.model.clone(),
        format!("{:.1}B", plan.params as f64 / 1e9),
        unless_zero(model.download_bytes),
        needs_text(plan.needed_bytes(), plan.gpu_bytes),
        forecast.map(|_| unless_zero(plan.disk_bytes)).unwrap_or_default(),
        forecast.and_then(rate).unwrap_or_default(),
        forecast.and_then(|forecast| forecast.seconds_per_1000_rows).map(duration).unwrap_or_default(),
        how(plan),
    ]
}

/// The method, the base, and what the job does to save memory.
fn how(plan: &Plan) -> String {
    let job = &plan.job;
    let base = plan.base_format.split([' ', ',']).next().unwrap_or_default();
    let mut parts = vec![if job.task == Task::Train { format!("{} on {base}", job.method) } else { base.into() }];
    if plan.tactics.streamed_to_gpu.unwrap_or(plan.tactics.streamed) == Streamed::Everything {
        parts.push("streamed".into());
    }
    if plan.tactics.recomputed_layers > 0 {
        parts.push("checkpointing".into());
    }
    if let Some(rows) = job.micro_batch.filter(|&rows| job.runtime != Runtime::Tightfit && rows < job.batch_size()) {
        parts.push(format!("micro-batch {rows}"));
    }
    parts.join(", ")
}

/// Aligns the rows under their headings, with the figures to the right. Empty columns are left out.
fn table(rows: &[[String; 8]]) -> Vec<String> {
    let mut lines = vec![String::new(); 1 + rows.len()];
    for (column, heading) in HEADINGS.into_iter().enumerate() {
        let cells = rows.iter().map(|row| row[column].as_str());
        let Some(widest) = cells.clone().map(str::len).max().filter(|&widest| widest > 0) else { continue };
        let width = widest.max(heading.len());
        for (line, cell) in lines.iter_mut().zip([heading].into_iter().chain(cells)) {
            *line += &match heading {
                "Model" => format!("  {cell:<width$}"),
                "How" => format!("  {cell}"),
                _ => format!("  {cell:>width$}"),
            };
        }
    }
    lines
}
