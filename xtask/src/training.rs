//! Trains every weight of a model with 32-bit and with 4-bit moments, and plots the held-out losses.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tightfit_bench::internal::{LlamaSizes, write_model};
use tightfit_model::Checkpoint;
use tightfit_planner::{Ceiling, Job, Method, Optimizer, Planner};
use tightfit_trainer::{Curriculum, Dataset, Length, Reading, Settings, Tokenizer, Trainer};

use crate::chart::{self, Series};

/// The model that is trained from scratch. Its tokens are bytes.
const BYTE_MODEL: LlamaSizes =
    LlamaSizes { vocabulary: 256, hidden: 128, intermediate: 384, layers: 2, heads: 4, kv_heads: 4 };
/// The number of bytes in each of its rows.
const ROW_BYTES: usize = 128;
/// The number of held-out rows in fine-tuning.
const HELD_OUT_ROWS: usize = 16;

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
    /// Updates in each run
    #[arg(long, default_value_t = 2000)]
    steps: usize,
    /// Runs to average
    #[arg(long, default_value_t = 3)]
    seeds: u64,
    /// Where to write the chart
    #[arg(long)]
    svg: PathBuf,
}

struct Data {
    training: Dataset,
    held_out: Dataset,
}

/// Pairs of a step and the held-out loss after it.
type Curve = Vec<(f64, f64)>;

pub fn run(options: &Options) -> Result<()> {
    ensure!(options.seeds > 0, "--seeds must be at least 1");
    let data = read_data(options)?;
    let mut series = Vec::new();
    for optimizer in [Optimizer::Adamw32, Optimizer::Adamw4] {
        let mut curves = Vec::new();
        for seed in 0..options.seeds {
            curves.push(train(options, &data, optimizer, seed)?);
        }
        let points = mean_curve(&curves);
        let last = points.len() - 1;
        let (first_step, first_loss) = points[0];
        let (_, last_loss) = points[last];
        let last_losses: Vec<f64> = curves.iter().map(|curve| curve[last].1).collect();
        println!(
            "{optimizer}: held-out loss {first_loss:.4} at step {first_step}, {last_loss:.4} at the end; \
             each run {last_losses:.4?}"
        );
        series.push(Series { name: optimizer.to_string(), points });
    }
    let title = match options.model {
        Some(_) => "Held-out loss in full fine-tuning",
        None => "Held-out loss in training from scratch",
    };
    std::fs::write(&options.svg, chart::lines(title, "step", &series))
        .with_context(|| format!("cannot write {}", options.svg.display()))
}

fn read_data(options: &Options) -> Result<Data> {
    let (Some(model), Some(eval_data)) = (&options.model, &options.eval_data) else {
        let text = std::fs::read(&options.data).with_context(|| format!("cannot read {}", options.data.display()))?;
        let (training, held_out) = text.split_at(text.len() / 20 * 19);
        return Ok(Data { training: byte_rows(training)?, held_out: byte_rows(held_out)? });
    };
    let vocabulary = Checkpoint::open(model)?.architecture().dimensions().vocabulary;
    let tokenizer = Tokenizer::load(model, vocabulary)?;
    let mut reading = Reading::new(Job::default().seq_len);
    let (training, _) = Dataset::read(&options.data, &tokenizer, &reading)?;
    reading.max_rows = Some(HELD_OUT_ROWS);
    let (held_out, _) = Dataset::read(eval_data, &tokenizer, &reading)?;
    Ok(Data { training, held_out })
}

/// Cuts text into rows in which every byte is a token with a loss.
fn byte_rows(text: &[u8]) -> Result<Dataset> {
    let mut data = Dataset::default();
    for row in text.chunks_exact(ROW_BYTES) {
        data.push_row(row.iter().map(|&byte| (byte.into(), true)))?;
    }
    Ok(data)
}

/// Does one run, and returns its held-out loss at several steps.
fn train(options: &Options, data: &Data, optimizer: Optimizer, seed: u64) -> Result<Curve> {
    let folder = tempfile::tempdir()?;
    let from_scratch = options.model.is_none();
    if from_scratch {
        write_model(folder.path(), &BYTE_MODEL.untied_config(), seed)?;
    }
    let checkpoint = Checkpoint::open(options.model.as_deref().unwrap_or(folder.path()))?;

    let mut job = Job::default();
    job.method = Method::Full;
    job.optimizer = Some(optimizer);
    let mut settings = Settings::for_model(checkpoint.architecture(), Method::Full);
    settings.seed = seed;
    settings.length = Length::Steps(options.steps);
    if from_scratch {
        job.batch_size = Some(8);
        settings.learning_rate = 3e-3;
    }
    let curriculum = Curriculum::new(&data.training, Some(&data.held_out), settings, job.batch_size())?;
    let planner = Planner::new(checkpoint.architecture(), Ceiling::budget(usize::MAX));
    let plan = planner.with_workload(&curriculum).plan(&job)?;
    let mut trainer = Trainer::new(&checkpoint, &plan, curriculum, folder.path())?;

    let evaluate_every = options.steps.div_ceil(if from_scratch { 10 } else { 5 });
    let mut curve = Vec::new();
    for step in 0..=options.steps {
        // The loss of random weights is so high that it would flatten the rest of the chart.
        let is_untrained = from_scratch && step == 0;
        if step == options.steps || (step % evaluate_every == 0 && !is_untrained) {
            let evaluation = trainer.evaluate(&mut |_| {})?.context("the run has no held-out data")?;
            curve.push((step as f64, evaluation.loss));
        }
        trainer.step()?;
    }
    Ok(curve)
}

/// The mean of curves that have the same steps.
fn mean_curve(curves: &[Curve]) -> Curve {
    let mut mean = Vec::new();
    for (index, &(step, _)) in curves[0].iter().enumerate() {
        let sum: f64 = curves.iter().map(|curve| curve[index].1).sum();
        mean.push((step, sum / curves.len() as f64));
    }
    mean
}
