//! A plan: the job, its memory, the verdict and any remedies.

use tightfit_planner::{Ceiling, Components, Job, Method, Objective, Plan, Runtime, Task};
use tightfit_quant_core::Isa;
use tightfit_trainer::internal::{bytes, count, counted};
use tightfit_trainer::{ModelPlan, TrainingPlan};

/// The length of a bar for the whole peak, in characters.
const BAR_WIDTH: f64 = 40.0;
/// More targets than this are counted, not named.
const MOST_TARGETS_NAMED: usize = 8;

pub fn plan_text(model_plan: &ModelPlan) -> String {
    let ModelPlan { plan, model, family, .. } = model_plan;
    let approximate = if plan.approximate { " (approximate)" } else { "" };
    let mut lines = vec![format!("Model      {model}: {family}, {} parameters{approximate}", count(plan.params))];
    if plan.job.task == Task::Train {
        lines.extend(training_lines(plan));
    } else {
        lines.push(job_line(plan));
    }
    lines.push(format!("Runtime    {}: {}", plan.job.runtime, plan.tactics));
    if plan.job.runtime == Runtime::Tightfit {
        lines.push(precision_line(plan));
        lines.push(disk_line(plan));
    }
    lines.extend(memory_lines(plan));
    lines.push(verdict_text(plan));

    let remedies_title = format!("To use less, least harmful first{}:", reserve_remark(plan));
    add_section(&mut lines, &remedies_title, &remedy_lines(plan));
    add_section(&mut lines, "This assumes:", &plan.assumptions);
    add_section(&mut lines, "Notes:", &plan.notes);
    lines.join("\n")
}

/// The plan, and a line on the run's length and rate.
pub fn training_plan_text(run: &TrainingPlan) -> String {
    let settings = &run.settings;
    let processes = if run.processes > 1 { format!("{} processes of ", run.processes) } else { String::new() };
    let hint = if run.memory.plan.job.on_gpu { "" } else { "; tightfit devices lists any GPUs for --device" };
    let beta = settings.preference.map(|preference| format!("beta {}, ", preference.beta)).unwrap_or_default();
    format!(
        "{}\n\nDevice     {}{hint}\nTraining   {} ({:.2} epochs), rate {:e}, {beta}{} schedule, {}, seed {}; {processes}{}, {}",
        plan_text(&run.memory),
        run.device,
        counted(run.steps, "step"),
        run.epochs,
        settings.learning_rate,
        settings.schedule,
        counted(settings.warmup(run.steps), "warm-up step"),
        settings.seed,
        counted(run.memory.plan.job.threads, "thread"),
        Isa::current().name()
    )
}

/// Says so if the figures under a heading include the reserve, as a verdict does, or are of two kinds of memory.
pub fn reserve_remark(plan: &Plan) -> &'static str {
    match plan.gpu {
        Some(_) => " (on the GPU + in RAM)",
        None if plan.reserve_bytes > 0 => " (with the reserve)",
        None => "",
    }
}

fn training_lines(plan: &Plan) -> [String; 4] {
    let job = &plan.job;
    let reason = plan.choice.as_ref().map(|reason| format!(" (auto: {reason})")).unwrap_or_default();
    let objective = match job.objective {
        Objective::Sft => String::new(),
        other if other.has_pairs() && !plan.shape.has_whole_pairs => {
            format!(" with {other}, each side of a pair apart")
        }
        other => format!(" with {other}"),
    };
    let trained = if job.method == Method::Full { "every weight".into() } else { adapters_text(job) };
    [
        format!("Method     {}{objective}, base in {}{reason}", job.method, plan.base_format),
        format!("Trained    {trained}: {} parameters", count(plan.trainable_params)),
        format!("Optimizer  {}", optimizer_text(plan)),
        format!(
            "Batches    batch size {}, micro-batch {} (up to {}), rows of up to {}",
            job.batch_size(),
            job.micro_batch.unwrap_or(1),
            counted(plan.shape.tokens, "token"),
            counted(job.seq_len, "token")
        ),
    ]
}

fn precision_line(plan: &Plan) -> String {
    let job = &plan.job;
    let mut line = format!("Precision  {}", job.precision);
    if let Some(reason) = &plan.precision_choice {
        line += &format!(" (auto: {reason})");
    }
    if job.task == Task::Train && plan.evaluation_shape.is_some() && job.eval_precision != job.precision {
        line += &format!("; evaluation in {}", job.eval_precision);
    }
    line
}

fn disk_line(plan: &Plan) -> String {
    let files = if plan.disk_bytes == 0 { "no".into() } else { format!("{} of", bytes(plan.disk_bytes)) };
    let mut line = format!("Disk       {files} temporary files");
    if plan.bytes_read_per_update > 0 {
        let reader = if plan.job.task == Task::Train { "an update" } else { "a pass" };
        line += &format!("; {reader} reads {}", bytes(plan.bytes_read_per_update));
    }
    line
}

fn adapters_text(job: &Job) -> String {
    let mut text = format!("adapters of rank {}, alpha {}", job.rank, job.alpha());
    if !job.rank_pattern.is_empty() || !job.alpha_pattern.is_empty() {
        text += " with exceptions";
    }
    if job.rslora {
        text += ", rsLoRA";
    }
    if job.loftq {
        text += ", LoftQ";
    }
    if job.dropout > 0.0 {
        text += &format!(", dropout {}", job.dropout);
    }
    if job.targets.len() > MOST_TARGETS_NAMED {
        text += &format!(", on {} modules", job.targets.len());
    } else {
        text += &format!(", on {}", job.targets.join(","));
    }
    if !job.modules_to_save.is_empty() {
        text += &format!("; all of {}", job.modules_to_save.join(" and "));
    } else if !job.trained_tokens.is_empty() {
        text += &format!("; the rows of {}", counted(job.trained_tokens.len(), "token"));
    }
    text
}

fn optimizer_text(plan: &Plan) -> String {
    let optimizer = plan.job.optimizer();
    let share = plan.packed_moments_share;
    if share == 0.0 {
        return optimizer.to_string();
    }
    let rest = if share < 1.0 { ", and small tensors keep 32 bits" } else { "" };
    format!("{optimizer}; {:.1}% of the trained parameters have compressed moments{rest}", 100.0 * share)
}

/// The line for a job that does not train.
fn job_line(plan: &Plan) -> String {
    let job = &plan.job;
    let mut size = counted(job.seq_len, "token");
    if job.task == Task::Inference {
        size = format!("batch size {}, {size}", job.micro_batch.unwrap_or(1));
    }
    format!("Job        {}: {size}, weights in {}", job.task, plan.base_format)
}

fn memory_lines(plan: &Plan) -> Vec<String> {
    let each = if plan.job.gpus > 1 { format!(", on each of {} GPUs", plan.job.gpus) } else { String::new() };
    let memory = if plan.gpu.is_some() { "RAM" } else { "Memory" };
    let mut lines = vec![format!("\n{memory} at its peak, in the {} phase{each}:", plan.peak_phase)];
    lines.extend(component_lines(&plan.components, plan.peak_bytes));
    if plan.reserve_bytes > 0 {
        let purpose = "for the device's context and allocator; the verdict includes it";
        lines.push(size_line("reserve", plan.reserve_bytes, purpose));
    }
    if let Some(gpu) = &plan.gpu {
        lines.push("\nThe GPU's memory at its peak:".into());
        lines.extend(component_lines(&gpu.components, plan.gpu_bytes));
    }
    lines
}

fn component_lines(components: &Components, total: usize) -> impl Iterator<Item = String> {
    let bar = move |size: usize| "#".repeat((BAR_WIDTH * size as f64 / total as f64).round() as usize);
    let lines = components.iter().map(move |(component, size)| size_line(component.as_ref(), size, &bar(size)));
    lines.chain([size_line("total", total, "")])
}

fn size_line(name: &str, size: usize, rest: &str) -> String {
    format!("  {name:<15}{:>9}  {rest}", bytes(size)).trim_end().into()
}

/// What a job needs, in a column of a table. On a GPU, its RAM follows.
pub fn needs_text(needed_bytes: usize, gpu_bytes: usize) -> String {
    if gpu_bytes == 0 { bytes(needed_bytes) } else { format!("{:>9} + {:>9}", bytes(gpu_bytes), bytes(needed_bytes)) }
}

fn verdict_text(plan: &Plan) -> String {
    let ceiling = &plan.ceiling;
    let share =
        |needed, ceiling: &Ceiling| format!("{} of {} ({})", bytes(needed), bytes(ceiling.bytes), ceiling.source);
    let mut memory = format!("{}: {}", plan.verdict, share(plan.needed_bytes(), ceiling));
    if let Some(gpu) = &plan.gpu {
        memory += &format!(" in RAM,\n           and {} on the GPU", share(plan.gpu_bytes, &gpu.memory.ceiling));
    }
    let Some(reason) = &plan.cannot_run else { return format!("\nVerdict    {memory}") };
    let verb = if plan.job.task == Task::Train { "train" } else { "run" };
    format!(
        "\nVerdict    tightfit cannot {verb} this model: {reason}.\n           To plan it for another runtime, add \
         --runtime pytorch or --runtime mlx.\n           By memory alone: {memory}"
    )
}

fn remedy_lines(plan: &Plan) -> Vec<String> {
    let mut lines = Vec::new();
    for remedy in &plan.remedies {
        let size = needs_text(remedy.needed_bytes(), remedy.gpu_bytes);
        lines.push(format!("{size:>10}  {:<12}  {}  ({})", remedy.verdict, remedy.flags, remedy.description));
    }
    lines
}

fn add_section(lines: &mut Vec<String>, title: &str, items: &[String]) {
    if !items.is_empty() {
        lines.push(format!("\n{title}\n  {}", items.join("\n  ")));
    }
}
