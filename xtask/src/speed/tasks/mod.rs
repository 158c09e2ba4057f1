//! How a training step spreads over threads: its tasks, its serial share, and its speed against one thread.
//!
//! The recorder times each task of a step that is cut for some number of threads, on one core. That gives an estimate
//! for any number. The step is also really run on as many of those threads as the machine has cores for.

mod schedule;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};
use tightfit::HuggingFaceHub;
use tightfit_bench::internal::{write_model, write_rows};
use tightfit_model::{Checkpoint, Outline};
use tightfit_planner::{Ceiling, Job, Method, Planner, Precision};
use tightfit_quant_core::internal::recorder::{self, Recording};
use tightfit_trainer::{Curriculum, Dataset, Hub, Length, Reading, Settings, Tokenizer, Trainer};

use super::training::training_data;
use super::{MODEL, Options};
use crate::measure::{median, print_headings, ratio, timed};
use crate::peers;
use schedule::{Times, median_recording};

/// The thread counts that are compared with one thread. The table of phases is for the last.
const THREADS: [usize; 3] = [2, 16, 64];
const LARGE_MODEL: &str = "Llama-3.2-1B";
/// The large model keeps one in this many of its layers, and of its vocabulary, so that the head keeps its share.
const SHRINKING: u64 = 4;

/// What a step is taken on.
struct Workload {
    name: String,
    model: PathBuf,
    data: PathBuf,
    rows: usize,
}

pub fn run(options: &Options, folder: &Path) -> Result<()> {
    for workload in [reference_job(options, folder)?, large_model(folder)?] {
        println!("\n{}:\n", workload.name);
        measure(&workload, options.rounds, folder)?;
    }
    Ok(())
}

fn reference_job(options: &Options, folder: &Path) -> Result<Workload> {
    // This downloads the model if need be.
    peers::json(&mut peers::tightfit(&format!("generate {MODEL} --prompt Hello --max-tokens 1"))?)?;
    let model = HuggingFaceHub.cached_folder(MODEL, None).context("the model was not downloaded")?;
    Ok(Workload { name: format!("{MODEL}, four rows"), model, data: training_data(options, folder)?, rows: 4 })
}

fn large_model(folder: &Path) -> Result<Workload> {
    let (_, mut config) = Outline::built_in_config(LARGE_MODEL).context("the model is not built in")?;
    for key in ["num_hidden_layers", "vocab_size"] {
        let size = config[key].as_u64().with_context(|| format!("{key} is not a number"))?;
        config[key] = (size / SHRINKING).into();
    }
    let name = format!("{} layers of {LARGE_MODEL}'s shapes, one row of 512 tokens", config["num_hidden_layers"]);
    let model = folder.join("large-model");
    write_model(&model, &config.into(), 0)?;
    let data = model.join("rows.jsonl");
    write_rows(&data, 1, 512)?;
    Ok(Workload { name, model, data, rows: 1 })
}

/// A QLoRA run in a pool of its own, which takes the same step again and again.
struct Run<'a> {
    pool: ThreadPool,
    trainer: Trainer<'a>,
    recordings: Vec<Recording>,
    /// The times of the steps that really ran on the pool's threads.
    seconds: Vec<f64>,
}

impl<'a> Run<'a> {
    fn new(checkpoint: &'a Checkpoint, data: &'a Dataset, threads: usize, folder: &Path) -> Result<Self> {
        let mut job = Job::default();
        job.method = Method::Qlora;
        job.precision = Precision::Auto;
        job.batch_size = Some(data.rows());
        job.threads = threads;
        let model = checkpoint.architecture();
        let mut settings = Settings::for_model(model, job.method);
        settings.length = Length::Steps(1000);
        settings.shuffle = false;
        let curriculum = Curriculum::new(data, None, settings, job.batch_size())?;
        // With this much, nothing is streamed or recomputed.
        let plan = Planner::new(model, Ceiling::budget(8 << 30)).with_workload(&curriculum).plan(&job)?;
        let pool = ThreadPoolBuilder::new().num_threads(threads).build()?;
        let mut trainer = Trainer::new(checkpoint, &plan, curriculum, folder)?;
        // The first step allocates, and touches its memory for the first time.
        pool.install(|| trainer.step())?;
        Ok(Self { pool, trainer, recordings: Vec::new(), seconds: Vec::new() })
    }

    fn record_step(&mut self) -> Result<()> {
        let (step, recording) = self.pool.install(|| recorder::record(|| self.trainer.step()));
        step?.context("the run is over")?;
        self.recordings.push(recording);
        Ok(())
    }

    fn time_step(&mut self) -> Result<()> {
        let (step, seconds) = self.pool.install(|| timed(|| self.trainer.step()));
        step?.context("the run is over")?;
        self.seconds.push(seconds);
        Ok(())
    }
}

fn measure(workload: &Workload, rounds: u8, folder: &Path) -> Result<()> {
    let checkpoint = Checkpoint::open(&workload.model)?;
    let tokenizer = Tokenizer::load(&workload.model, checkpoint.architecture().dimensions().vocabulary)?;
    let mut reading = Reading::new(Job::default().seq_len);
    reading.max_rows = Some(workload.rows);
    let (data, _) = Dataset::read(&workload.data, &tokenizer, &reading)?;

    let cores = std::thread::available_parallelism()?.get();
    let mut alone = Run::new(&checkpoint, &data, 1, folder)?;
    let mut runs = Vec::new();
    for threads in THREADS {
        runs.push(Run::new(&checkpoint, &data, threads, folder)?);
    }
    for round in 1..=rounds {
        eprintln!("Round {round} of {rounds}");
        alone.record_step()?;
        for (run, threads) in runs.iter_mut().zip(THREADS) {
            run.record_step()?;
            if threads <= cores {
                run.time_step()?;
            }
        }
    }

    let on_most_threads = runs.last().expect("there are runs");
    print_phases(&median_recording(&on_most_threads.recordings)?);
    println!();
    print_speeds(&alone, &runs)
}

fn print_phases(recording: &Recording) {
    let step = Times::of(recording.values());
    let mut phases: Vec<_> = recording.iter().map(|(&name, phase)| (name, Times::of([phase]))).collect();
    phases.sort_by(|(_, first), (_, second)| second.work.total_cmp(&first.work));

    let headings = ["Phase", "Share of the work", "Regions", "Tasks in a region", "Serial share", "Busy threads"];
    print_headings(&headings);
    for (name, times) in phases.iter().map(|(name, times)| (*name, times)).chain([("The whole step", &step)]) {
        let share = 100.0 * times.work / step.work;
        let serial_share = 100.0 * times.serial / step.work;
        let regions = times.regions.len();
        let tasks = times.typical_tasks();
        let busy_threads = times.work / times.elapsed;
        println!("| {name} | {share:.1}% | {regions} | {tasks} | {serial_share:.2}% | {busy_threads:.0} |");
    }
}

/// A step on one thread runs the same whether or not it is recorded.
fn print_speeds(alone: &Run<'_>, runs: &[Run<'_>]) -> Result<()> {
    let estimate = |run: &Run<'_>| median_recording(&run.recordings).map(|recording| Times::of(recording.values()));
    let on_one_thread = estimate(alone)?;
    let rounds: Vec<f64> = alone.recordings.iter().map(|recording| Times::of(recording.values()).work).collect();

    print_headings(&["Threads", "Work against one thread's", "Estimated speed", "Measured speed"]);
    for (run, threads) in runs.iter().zip(THREADS) {
        let times = estimate(run)?;
        let work = ratio(times.work / on_one_thread.work);
        let estimated = ratio(on_one_thread.work / times.elapsed);
        let measured =
            if run.seconds.is_empty() { "too few cores".into() } else { ratio(median(&rounds) / median(&run.seconds)) };
        println!("| {threads} | {work} | {estimated} | {measured} |");
    }
    Ok(())
}
