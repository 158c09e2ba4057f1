//! A plan, as text and as JSON.

mod accuracy;
mod comparisons;

use serde_json::{Value, json};
use tightfit_planner::{Ceiling, Job, Method, Outline, Plan, Runtime, Task, Verdict};

use crate::terminal::{bytes, count, counted};
use crate::{Refusal, process};
pub use accuracy::accuracy_text;
pub use comparisons::comparisons_text;

const BAR: f64 = 40.0;

fn adapters_text(job: &Job) -> String {
    let targets = if job.targets.len() > 8 { format!("{} modules", job.targets.len()) } else { job.targets.join(",") };
    let dropout = format!(", dropout {}", job.dropout);
    let has_exceptions = job.rank_pattern.len() + job.alpha_pattern.len() > 0;
    let extras = [
        (has_exceptions, " with exceptions"),
        (job.rslora, ", rsLoRA"),
        (job.loftq, ", LoftQ"),
        (job.dropout > 0.0, &dropout),
    ];
    let extras: String = extras.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect();
    format!("adapters of rank {}, alpha {}{extras}, on {targets}", job.rank, job.alpha())
}

fn job_lines(model: &str, outline: &Outline, plan: &Plan) -> Vec<String> {
    let (job, rows) = (&plan.job, plan.job.micro_batch.unwrap_or(1));
    let approximate = if plan.approximate { " (approximate)" } else { "" };
    let mut lines =
        vec![format!("Model      {model}: {}, {} parameters{approximate}", outline.family(), count(plan.params))];
    if job.task == Task::Train {
        let reason = plan.choice.as_ref().map(|reason| format!(" (auto: {reason})")).unwrap_or_default();
        let trained = match job.method {
            Method::Full => "every weight".into(),
            _ => adapters_text(job),
        };
        let packed = format!(", with packed moments on {:.1}% of them", 100.0 * plan.packed_moments_share);
        lines.extend([
            format!("Method     {}, base in {}{reason}", job.method, plan.base_format),
            format!("Trained    {trained}: {} parameters", count(plan.trainable_params)),
            format!("Optimizer  {}{}", job.optimizer(), if plan.packed_moments_share > 0.0 { &packed } else { "" }),
            format!(
                "Batches    batch size {}, micro-batch {rows} (up to {}), rows of up to {}",
                job.batch_size(),
                counted(plan.shape.tokens, "token"),
                counted(job.seq_len, "token")
            ),
        ]);
    } else {
        let batch = if job.task == Task::Inference { format!("batch size {rows}, ") } else { String::new() };
        lines.push(format!(
            "Job        {}: {batch}{}, weights in {}",
            job.task,
            counted(job.seq_len, "token"),
            plan.base_format
        ));
    }
    lines.push(format!("Runtime    {}: {}", job.runtime, plan.tactics));
    lines
}

fn verdict_text(plan: &Plan) -> String {
    let ceiling = &plan.ceiling;
    let memory =
        format!("{}: {} of {} ({})", plan.verdict, bytes(plan.needed_bytes()), bytes(ceiling.bytes), ceiling.source);
    let Some(reason) = &plan.cannot_run else { return format!("\nVerdict    {memory}") };
    let verb = if plan.job.task == Task::Train { "train" } else { "run" };
    format!(
        "\nVerdict    tightfit cannot {verb} this model: {reason}.\n           To plan it for another runtime, add \
         --runtime pytorch or --runtime mlx.\n           By memory alone: {memory}"
    )
}

/// Says so if the figures under a heading include the reserve, as a verdict does.
fn reserve_remark(plan: &Plan) -> &'static str {
    if plan.reserve_bytes > 0 { " (with the reserve)" } else { "" }
}

pub fn plan_text(model: &str, outline: &Outline, plan: &Plan) -> String {
    let mut lines = job_lines(model, outline, plan);
    let each = if plan.job.gpus > 1 { format!(", on each of {} GPUs", plan.job.gpus) } else { String::new() };
    lines.push(format!("\nMemory at its peak, in the {} phase{each}:", plan.peak_phase));
    let line = |name: &str, size, rest: &str| format!("  {name:<14}{:>10}  {rest}", bytes(size)).trim_end().to_owned();
    for (name, size) in plan.components.iter() {
        lines.push(line(name, size, &"#".repeat((BAR * size as f64 / plan.peak_bytes as f64).round() as usize)));
    }
    lines.push(line("total", plan.peak_bytes, ""));
    if plan.reserve_bytes > 0 {
        lines.push(line(
            "reserve",
            plan.reserve_bytes,
            "for the device's context and allocator; the verdict includes it",
        ));
    }
    lines.push(verdict_text(plan));

    let mut section = |title: &str, items: Vec<String>| {
        lines.extend((!items.is_empty()).then(|| format!("\n{title}\n  {}", items.join("\n  "))));
    };
    let remedies = plan.remedies.iter().map(|remedy| {
        format!(
            "{:>10}  {:<12}  {}  ({})",
            bytes(remedy.needed_bytes()),
            remedy.verdict,
            remedy.flags,
            remedy.description
        )
    });
    section(&format!("To use less, least harmful first{}:", reserve_remark(plan)), remedies.collect());
    section("This assumes:", plan.assumptions.clone());
    section("Notes:", plan.notes.clone());
    lines.join("\n")
}

pub fn plan_json(model: &str, plan: &Plan) -> Value {
    let mut object = json!(plan);
    object["model"] = model.into();
    object
}

/// Fails, with its own exit code, if the plan does not fit.
pub fn require_fit(plan: &Plan) -> Result<(), Refusal> {
    if plan.verdict != Verdict::WontFit {
        return Ok(());
    }
    let variation = if plan.job.runtime == Runtime::Tightfit { process::VARIATION_BYTES } else { 0 };
    let mut fitting =
        plan.smallest_set.iter().chain(&plan.remedies).filter(|remedy| remedy.verdict != Verdict::WontFit);
    let advice = fitting.next().map_or("choose a smaller model".into(), |remedy| format!("add {}", remedy.flags));
    Err(will_not_fit(plan.needed_bytes(), variation, &plan.ceiling, &advice))
}

/// The refusal of a run that needs `needed` bytes, or up to `variation` more the next time. `advice` is the other way out.
pub fn will_not_fit(needed: usize, variation: usize, ceiling: &Ceiling, advice: &str) -> Refusal {
    let remedy = match budget_for(needed + variation, ceiling) {
        Some(budget) => format!("The smallest budget that works is {budget}; or {advice}"),
        None => format!("Even the smallest budget that works is more than there is, so {advice}"),
    };
    let (needed, allowed) = (bytes(needed), bytes(ceiling.bytes));
    Refusal::will_not_fit(format!("the run needs {needed}, but may use {allowed} ({}). {remedy}", ceiling.source))
}

/// The option that allows `needed` bytes, unless the hardware does not have them.
pub fn budget_for(needed: usize, ceiling: &Ceiling) -> Option<String> {
    let megabytes = needed.div_ceil(1_000_000);
    let is_there = ceiling.hardware_bytes.is_none_or(|hardware| megabytes * 1_000_000 <= hardware);
    is_there.then(|| format!("--budget {megabytes}MB"))
}
