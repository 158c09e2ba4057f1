//! Real training of every weight, with 32-bit and with 4-bit moments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tightfit_bench::synthetic;
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Method, Optimizer, Planner};
use tightfit_trainer::{Curriculum, Dataset, Length, Reading, Settings, Tokenizer, Trainer};

use crate::chart::{self, Series};

const WINDOW: usize = 128;

#[derive(clap::Args)]
pub struct Options {
    /// Text to learn byte by byte from scratch, with its last twentieth held out; or with --model, training data
    #[arg(long)]
    data: PathBuf,
    /// Fine-tune the model in this folder, on default settings
    #[arg(long, requires = "eval_data")]
    model: Option<PathBuf>,
    /// Held-out data for --model, of which 16 rows are used
    #[arg(long, requires = "model")]
    eval_data: Option<PathBuf>,
    #[arg(long, default_value_t = 2000)]
    steps: usize,
    /// Runs to average
    #[arg(long, default_value_t = 3)]
    seeds: u64,
    /// Where to write the chart
    #[arg(long)]
    svg: PathBuf,
}

fn byte_rows(text: &[u8]) -> Result<Dataset> {
    let mut data = Dataset::default();
    for window in text.chunks_exact(WINDOW) {
        data.push_row(window.iter().map(|&byte| (byte.into(), true)))?;
    }
    Ok(data)
}

impl Options {
    fn datasets(&self) -> Result<[Dataset; 2]> {
        let Some((model, eval_data)) = self.model.as_ref().zip(self.eval_data.as_ref()) else {
            let text = std::fs::read(&self.data).with_context(|| format!("cannot read {}", self.data.display()))?;
            let (trained, held_out) = text.split_at(text.len() / 20 * 19);
            return Ok([byte_rows(trained)?, byte_rows(held_out)?]);
        };
        let tokenizer = Tokenizer::load(model, Checkpoint::open(model)?.architecture().dimensions().vocabulary)?;
        let read = |path: &Path, rows| {
            let mut reading = Reading::new(Job::default().seq_len);
            reading.max_rows = rows;
            Dataset::read(path, &tokenizer, &reading).map(|(data, _)| data)
        };
        Ok([read(&self.data, None)?, read(eval_data, Some(16))?])
    }

    /// The held-out loss at steps along one run. From scratch the first is left out, as it would flatten the chart.
    fn curve(&self, [data, held_out]: &[Dataset; 2], optimizer: Optimizer, seed: u64) -> Result<Vec<(f64, f64)>> {
        let (folder, from_scratch) = (tempfile::tempdir()?, self.model.is_none());
        if from_scratch {
            synthetic::write_model(folder.path(), &synthetic::llama([256, 128, 384, 2, 4, 4], false), seed)?;
        }
        let checkpoint = Checkpoint::open(self.model.as_deref().unwrap_or(folder.path()))?;
        let (mut job, mut settings) = (Job::default(), Settings::for_model(checkpoint.architecture(), Method::Full));
        (job.method, job.optimizer, settings.seed, settings.length) =
            (Method::Full, Some(optimizer), seed, Length::Steps(self.steps));
        if from_scratch {
            (job.batch_size, settings.learning_rate) = (Some(8), 3e-3);
        }
        let curriculum = Curriculum::new(data, Some(held_out), settings, job.batch_size())?;
        let plan = Planner::new(checkpoint.architecture(), Ceiling::budget(usize::MAX))
            .with_workload(&curriculum)
            .plan(&job)?;
        let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, folder.path())?;

        let (mut curve, every) = (Vec::new(), self.steps.div_ceil(if from_scratch { 10 } else { 5 }));
        for done in 0..=self.steps {
            if done == self.steps || done % every == 0 && !(from_scratch && done == 0) {
                curve.push((done as f64, trainer.evaluate(&mut |_| {})?.context("there is held-out data")?.loss));
            }
            trainer.step()?;
        }
        Ok(curve)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let (datasets, mut series) = (options.datasets()?, Vec::new());
    for optimizer in [Optimizer::Adamw32, Optimizer::Adamw4] {
        let curves =
            (0..options.seeds).map(|seed| options.curve(&datasets, optimizer, seed)).collect::<Result<Vec<_>>>()?;
        let mean = |(index, &(step, _)): (usize, &(f64, f64))| {
            (step, curves.iter().map(|curve| curve[index].1).sum::<f64>() / curves.len() as f64)
        };
        let points: Vec<_> =
            curves.first().context("--seeds must be at least 1")?.iter().enumerate().map(mean).collect();
        let ((first_step, first), last) = (points[0], points.len() - 1);
        let each: Vec<_> = curves.iter().map(|curve| curve[last].1).collect();
        println!(
            "{optimizer}: held-out loss {first:.4} at step {first_step}, {:.4} at the end; each run {each:.4?}",
            points[last].1
        );
        series.push(Series { name: optimizer.to_string(), points });
    }
    let title = if options.model.is_some() {
        "Held-out loss in full fine-tuning"
    } else {
        "Held-out loss in training from scratch"
    };
    std::fs::write(&options.svg, chart::lines(title, "step", &series))
        .with_context(|| format!("cannot write {}", options.svg.display()))
}
