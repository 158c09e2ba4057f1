//! What a plan means for its user: about how fast the job runs, and how to start it.

use std::time::Duration;

use serde::Serialize;
use tightfit_planner::{Job, Outline, Runtime, Task};

use super::command::command;
use super::target::Target;
use crate::Error;
use crate::options::PlanOptions;
use crate::runner::memory::ModelPlan;
use crate::runner::thread_pool;
use crate::runner::timing::{
    ASSUMED_DISK_SPEED, ProductRates, RowSizes, epochs_of_work, overlapped, reading_speed, seconds_per_generated_token,
    seconds_per_row,
};

/// For each kind of product. It is shorter than a dry run's, as a plan should come at once.
const MEASURING_TIME: Duration = Duration::from_millis(30);
/// The share of a job that is assumed to gain nothing from more threads.
const SERIAL_SHARE: f64 = 0.05;
/// Generation waits for its weights, and about this many threads read them as fast as the memory gives them.
const MOST_GENERATING_THREADS: usize = 8;
const TWO_DAYS: f64 = 2.0 * 24.0 * 3600.0;

/// What to expect of a job that tightfit runs. On a CPU, its speed is that of this machine's, even in a plan for another.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Forecast {
    /// Roughly how many tokens it trains on, or generates, in a second. On a GPU, that is known only for training
    /// on this machine's, and is otherwise NaN.
    pub tokens_per_second: f64,
    /// If it trains, the time for one pass over 1,000 rows of full length.
    pub seconds_per_1000_rows: Option<f64>,
    /// Whether that is two days or more.
    pub takes_days: bool,
    /// The room that there is for its temporary files, if it runs on this machine.
    pub free_disk_bytes: Option<usize>,
    /// The command that runs it, quoted for a POSIX shell. It reads any data from [`DATA_FILE`](Self::DATA_FILE), and
    /// names the model [`ANY_MODEL`](Self::ANY_MODEL) if the plan was made from a size or a config alone.
    ///
    /// If the job does not fit, the command has the changes that make it fit, and is `None` if there are none.
    pub command: Option<String>,
}

impl Forecast {
    /// What a command calls the user's data.
    pub const DATA_FILE: &str = "data.jsonl";
    /// What a command calls a model whose weights the plan does not know of.
    pub const ANY_MODEL: &str = "MODEL";
}

/// Makes forecasts for one set of options, and measures the machine only once for them all.
pub struct Forecaster<'a> {
    options: &'a PlanOptions,
    target: &'a Target,
    rates: ProductRates,
}

impl<'a> Forecaster<'a> {
    pub fn new(options: &'a PlanOptions, target: &'a Target) -> Self {
        Self { options, target, rates: ProductRates::new(MEASURING_TIME, target.own_gpu.as_ref()) }
    }

    /// The forecast for a plan of `model`, or `None` if tightfit would not run it.
    pub fn forecast(&mut self, model: &Outline, planned: &ModelPlan) -> Result<Option<Forecast>, Error> {
        let plan = &planned.plan;
        let job = &plan.job;
        let runs = job.runtime == Runtime::Tightfit && plan.cannot_run.is_none();
        let Some(sizes) = model.dimensions().filter(|_| runs) else { return Ok(None) };

        // For longer than a plan may take, new threads can share one core. So one is timed, and stands for all.
        let pool = thread_pool(1)?;
        let trains = job.task == Task::Train;
        let row_tokens = job.seq_len as f64;
        let rates = &mut self.rates;
        // An update takes each of its rows whole, and a pass of generation gives one token for each.
        let (tokens_per_row, per_row) = if job.on_gpu && (!trains || self.target.own_gpu.is_none()) {
            (f64::NAN, f64::NAN)
        } else if trains {
            let rows = RowSizes { tokens: row_tokens, targets: row_tokens, shared: 0.0 };
            let sides = if job.objective.has_pairs() { 2.0 } else { 1.0 };
            let per_side = pool.install(|| seconds_per_row(model, sizes, plan, rows, rates))?;
            (sides * row_tokens, sides * per_side * epochs_of_work(plan, 1.0))
        } else {
            (1.0, pool.install(|| seconds_per_generated_token(model, sizes, plan, rates))?)
        };
        let rows = job.batch_size() as f64;
        let reading_seconds = plan.bytes_read_per_update as f64 / reading_speed(model, plan, || ASSUMED_DISK_SPEED)?;
        let tokens_per_second = rows * tokens_per_row / overlapped(rows * per_row / speedup(job), reading_seconds);

        let seconds_per_1000_rows =
            (trains && !tokens_per_second.is_nan()).then(|| 1000.0 * tokens_per_row / tokens_per_second);
        Ok(Some(Forecast {
            tokens_per_second,
            seconds_per_1000_rows,
            takes_days: seconds_per_1000_rows.is_some_and(|seconds| seconds >= TWO_DAYS),
            free_disk_bytes: self.target.free_disk_bytes(),
            command: command(self.options, model, planned)?,
        }))
    }
}

/// How many times as fast the job's threads are as one, by Amdahl's law.
fn speedup(job: &Job) -> f64 {
    if job.on_gpu {
        return 1.0;
    }
    let cores = Job::default().threads;
    let mut threads = job.threads.min(cores);
    if job.task != Task::Train {
        threads = threads.min(MOST_GENERATING_THREADS);
    }
    1.0 / (SERIAL_SHARE + (1.0 - SERIAL_SHARE) / threads as f64)
}
