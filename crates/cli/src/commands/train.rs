use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::json;
use tightfit_model::{Architecture, CheckpointWriter};
use tightfit_planner::{Ceiling, Job, Method, Plan, Planner};
use tightfit_quant_core::Isa;
use tightfit_trainer::{Curriculum, DataReport, Dataset, Settings, Trainer};

use crate::args::TrainOptions;
use crate::output::OutputFolder;
use crate::source::Source;
use crate::terminal::{bytes, count, duration, print};
use crate::{Refusal, process, report};

pub fn run(options: &TrainOptions, json: bool) -> Result<()> {
    let mut jobs = options.job.jobs();
    let (Some(job), None) = (jobs.next(), jobs.next()) else {
        bail!(Refusal::bad_usage(
            "train takes one --rank, --seq-len and --micro-batch. Compare lists with tightfit plan"
        ));
    };
    super::in_pool(job.threads, || train(options, &job, json))
}

fn train(options: &TrainOptions, job: &Job, json: bool) -> Result<()> {
    let (ceiling, out) =
        (super::ceiling(options.job.resources.budget)?, OutputFolder::claim(&options.out, options.overwrite)?);
    let source = Source::resolve(&options.model)?;
    let architecture = source.architecture()?;
    let settings = options.settings.settings(&architecture, job.method);
    job.validate(&architecture)?;
    settings.validate()?;

    let (data, data_report, held_out) = prepare(options, &source, &architecture, job.seq_len)?;
    let curriculum = Curriculum::new(&data, held_out.as_ref(), settings, job.batch_size())?;
    let plan_for = |architecture: &Architecture| -> Result<Plan> {
        let plan = make_plan(architecture, job, &curriculum, ceiling.clone())?;
        super::fitting(&options.model, architecture, plan, json)
    };
    // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
    plan_for(&architecture)?;
    let is_full = job.method == Method::Full;
    let checkpoint = if is_full { source.whole_checkpoint()? } else { source.checkpoint()? };
    if is_full {
        CheckpointWriter::check_destination(&checkpoint, out.path())?;
    }
    let plan = plan_for(checkpoint.architecture())?;
    note!("\n{}\n", report::plan_text(&options.model, checkpoint.architecture().as_ref(), &plan));
    describe_run(&curriculum, &settings, job);

    let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, out.path())?;
    let evaluate = |trainer: &mut Trainer<'_>| -> Result<Option<f64>> {
        let Some(data) = &held_out else { return Ok(None) };
        Ok(super::with_row_progress(data.rows(), |progress| trainer.evaluate(progress))?.map(|result| result.loss))
    };
    let before = evaluate(&mut trainer)?.inspect(|loss| note!("Evaluation loss before training: {loss:.4}"));
    let progress = run_steps(&mut trainer, curriculum.steps())?;
    trainer.save(out.path(), &source.name())?;
    let (after, peak) = (evaluate(&mut trainer)?, process::peak_resident_bytes());

    if json {
        return print(json!({
            "out": out.path().to_string_lossy(),
            "steps": progress.losses.len(),
            "skipped_steps": progress.skipped,
            "train_tokens": progress.tokens,
            "tokens_per_second": progress.tokens_per_second(),
            "trainable_params": plan.trainable_params,
            "truncated_rows": data_report.truncated_rows,
            "dropped_rows": data_report.dropped_rows,
            "losses": progress.losses,
            "eval_loss_before": before,
            "eval_loss_after": after,
            "planned_peak_bytes": plan.peak_bytes,
            "peak_rss_bytes": peak,
            "settings": settings,
            "plan": report::plan_json(&options.model, &plan),
        }));
    }
    let (tokens, rate) = (count(progress.tokens), progress.tokens_per_second());
    print(format!("\nTrained on {tokens} tokens in {}, at {rate:.0} tokens/s", duration(progress.time)))?;
    if let Some((before, after)) = before.zip(after) {
        print(format!("Evaluation loss: {before:.4} before, {after:.4} after"))?;
    }
    print(format!("Peak memory: {} planned, {} measured", bytes(plan.peak_bytes), peak.map_or("not".into(), bytes)))?;
    print(format!("The {} is in {}", if is_full { "model" } else { "adapter" }, out.path().display()))
}

/// The tokenizer is gone when this returns, so that its memory and the weights' do not add up.
fn prepare(
    options: &TrainOptions,
    source: &Source,
    architecture: &Architecture,
    seq_len: usize,
) -> Result<(Dataset, DataReport, Option<Dataset>)> {
    let tokenizer = source.tokenizer(architecture)?;
    if tokenizer.uses_plain_format() {
        note!("The model has no chat template, so conversations are written as \"User:\" and \"Assistant:\" turns");
    }
    let read = |path, max_rows| super::read_data(path, (&tokenizer, architecture), seq_len, max_rows);
    let (data, report) = read(&options.data, None)?;
    let held_out = options.eval_data.as_deref().map(|path| read(path, options.eval_rows)).transpose()?;
    Ok((data, report, held_out.map(|(data, _)| data)))
}

fn make_plan(architecture: &Architecture, job: &Job, curriculum: &Curriculum<'_>, ceiling: Ceiling) -> Result<Plan> {
    let data = curriculum.bytes() + size_of::<f32>() * curriculum.steps();
    let planner = Planner::new(architecture, ceiling).with_workload(curriculum).with_component("data", data, None);
    Ok(process::from_now(planner, architecture.as_ref(), job.threads, curriculum.bytes()).plan(job)?)
}

fn describe_run(curriculum: &Curriculum<'_>, settings: &Settings, job: &Job) {
    let (steps, epochs) = (curriculum.steps(), curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64);
    note!(
        "Training   {} steps ({epochs:.2} epochs), rate {:e}, {} schedule, {} warm-up steps, seed {}; {} threads, {}",
        count(steps),
        settings.learning_rate,
        settings.schedule,
        settings.warmup(steps),
        settings.seed,
        job.threads,
        Isa::current().name()
    );
}

#[derive(Default)]
struct Progress {
    losses: Vec<f32>,
    skipped: usize,
    tokens: usize,
    time: Duration,
}

impl Progress {
    fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.time.as_secs_f64()
    }
}

fn run_steps(trainer: &mut Trainer<'_>, steps: usize) -> Result<Progress> {
    const BETWEEN_LINES: Duration = Duration::from_millis(500);
    let (mut progress, started, mut last_line) = (Progress::default(), Instant::now(), None::<Instant>);
    while let Some(step) = trainer.step()? {
        progress.losses.push(step.loss as f32);
        progress.skipped += usize::from(step.skipped);
        progress.tokens += step.tokens;
        progress.time = started.elapsed();
        if step.skipped {
            note!("warning: step {} was skipped, as its loss or gradient was not finite", step.number);
        } else if step.number == steps || last_line.is_none_or(|time| time.elapsed() >= BETWEEN_LINES) {
            let left = duration(progress.time.mul_f64((steps - step.number) as f64 / step.number as f64));
            let (rate, width) = (progress.tokens_per_second(), steps.to_string().len());
            note!("step {:>width$}/{steps}  loss {:.4}  {rate:.0} tokens/s  {left} left", step.number, step.loss);
            last_line = Some(Instant::now());
        }
    }
    Ok(progress)
}
