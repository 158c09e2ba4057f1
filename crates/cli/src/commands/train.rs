use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::json;
use tightfit_model::{Architecture, CheckpointWriter};
use tightfit_planner::{Ceiling, Job, Method, Plan, Planner};
use tightfit_quant_core::Isa;
use tightfit_trainer::{
    Accuracy, Curriculum, DataReport, Dataset, Quiz, Record, Settings, Trainer, Vocabulary, adopt_adapters,
};

use crate::args::TrainOptions;
use crate::output::OutputFolder;
use crate::source::Source;
use crate::terminal::{bytes, count, duration, print};
use crate::{Refusal, process, report, subject};

pub fn run(options: &TrainOptions, json: bool) -> Result<()> {
    let mut jobs = options.job.jobs();
    let (Some(job), None) = (jobs.next(), jobs.next()) else {
        bail!(Refusal::bad_usage(
            "train takes one --rank, --seq-len and --micro-batch. Compare lists with tightfit plan"
        ));
    };
    super::in_pool(job.threads, || train(options, job, json))
}

/// The job with what an adapter that is trained further decides.
fn continuing(options: &TrainOptions, mut job: Job, adapter: &Path, architecture: &Architecture) -> Result<Job> {
    if let Some(option) = options.job.shaping_option() {
        bail!(Refusal::bad_usage(format!("--{option} is for new adapters, and {} has its own", adapter.display())));
    }
    if matches!(job.method, Method::Auto | Method::Qlora | Method::Dora) {
        job.quantization = subject::quantization(job.quantization, Record::read(adapter)?.as_ref(), architecture);
    }
    adopt_adapters(&mut job, adapter, architecture)?;
    job.dropout = options.job.dropout.unwrap_or(job.dropout);
    Ok(job)
}

fn train(options: &TrainOptions, job: Job, json: bool) -> Result<()> {
    let started = Instant::now();
    let (ceiling, out) =
        (super::ceiling(options.job.resources.budget)?, OutputFolder::claim(&options.out, options.overwrite)?);
    let (source, start) = subject::base_and_adapter(&options.model, options.adapter.as_deref())?;
    let architecture = source.architecture()?;
    let job = &start.iter().try_fold(job, |job, adapter| continuing(options, job, adapter, &architecture))?;
    let settings = options.settings.settings(&architecture, job.method);
    job.validate(&architecture)?;
    settings.validate()?;
    if job.method == Method::Full && settings.lora_plus != 1.0 {
        bail!(Refusal::bad_usage("--lora-plus applies to adapters, and --method full has none"));
    }

    let Prepared { data, data_report, held_out, vocabulary, files } =
        prepare(options, &source, &architecture, job.seq_len)?;
    let quiz = held_out
        .as_ref()
        .zip(vocabulary.as_ref())
        .and_then(|(held_out, words)| Quiz::new(held_out, Some(&data), words));
    let curriculum = Curriculum::new(&data, held_out.as_ref(), settings, job.batch_size())?.with_quiz(quiz.as_ref());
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

    let mut trainer = Trainer::starting_from(&checkpoint, &plan, curriculum, out.path(), start.as_deref())?;
    let rows = held_out.as_ref().map_or(0, Dataset::rows);
    let evaluate = |trainer: &mut Trainer<'_>| -> Result<(Option<f64>, Option<Accuracy>)> {
        let loss = super::with_row_progress("Evaluating", rows, |progress| trainer.evaluate(progress))?
            .map(|result| result.loss);
        Ok((loss, super::with_row_progress("Answering", rows, |progress| trainer.accuracy(progress))?))
    };
    let (before, accuracy_before) = evaluate(&mut trainer)?;
    before.inspect(|loss| note!("Evaluation loss before training: {loss:.4}"));
    let waited = started.elapsed();
    let progress = run_steps(&mut trainer, curriculum.steps())?;
    trainer.save_with(out.path(), &source.name(), &files)?;
    let ((after, accuracy_after), peak) = (evaluate(&mut trainer)?, process::peak_resident_bytes());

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
            "accuracy_before": accuracy_before,
            "accuracy_after": accuracy_after,
            "seconds_before_first_step": waited.as_secs_f64(),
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
    if let Some((before, after)) = accuracy_before.zip(accuracy_after) {
        print(report::accuracy_text(&[(" before", &before), (" after", &after)]))?;
    }
    print(format!("Peak memory: {} planned, {} measured", bytes(plan.peak_bytes), peak.map_or("not".into(), bytes)))?;
    print(format!("The {} is in {}", if is_full { "model" } else { "adapter" }, out.path().display()))
}

struct Prepared {
    data: Dataset,
    data_report: DataReport,
    held_out: Option<Dataset>,
    /// Kept only if answers will be marked.
    vocabulary: Option<Vocabulary>,
    /// For a whole model's folder.
    files: Vec<(&'static str, String)>,
}

/// The tokenizer is gone when this returns, so that its memory and the weights' do not add up.
fn prepare(options: &TrainOptions, source: &Source, architecture: &Architecture, seq_len: usize) -> Result<Prepared> {
    let tokenizer = source.tokenizer(architecture)?;
    let read = |path, max_rows| super::read_data(path, (&tokenizer, architecture), seq_len, max_rows);
    let (data, data_report) = read(&options.data, None)?;
    if data.is_chat() && tokenizer.uses_plain_format() {
        note!("The model has no chat template, so conversations are written as \"User:\" and \"Assistant:\" turns");
    }
    let held_out =
        options.eval_data.as_deref().map(|path| read(path, options.eval_rows)).transpose()?.map(|(data, _)| data);
    let vocabulary = held_out.as_ref().filter(|_| !options.no_accuracy).and_then(|held_out| {
        Some(tokenizer.vocabulary()).filter(|vocabulary| Quiz::new(held_out, None, vocabulary).is_some())
    });
    Ok(Prepared { files: tokenizer.amended_files(data.is_chat()), data, data_report, held_out, vocabulary })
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
