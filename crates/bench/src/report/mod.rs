//! What was measured, and whether the estimates are within their bounds.

mod chart;
mod gpu;
mod tables;

use serde::Serialize;
use tightfit_planner::Phase;

pub use gpu::GpuRun;

use crate::{Comparison, Usage};

/// The most that a step may allocate. Its own code allocates nothing, but the thread pool's queues do now and then.
const MOST_STEP_BYTES: usize = 4096;

/// The estimate and the measurement of one case.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The title of the table that the case is in.
    pub section: String,
    /// What was built and run.
    pub case: String,
    /// The peak of the heap that was estimated from the shapes alone.
    pub estimated_bytes: usize,
    /// The peak that the allocator counted.
    pub counted_bytes: usize,
    /// How far the estimate is above the count, as a share of the count.
    pub error: f64,
    /// The peak of one step, beyond what was allocated before it.
    pub step_bytes: usize,
    /// The bytes of the result, if the case converts a tensor.
    pub stored_bytes: Option<usize>,
    /// The same work as a process of its own, if the case is a whole run.
    pub process: Option<Process>,
}

/// The planned and the measured memory of one run of the `tightfit` command.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// The peak resident size (RSS) that the command planned.
    pub planned_bytes: usize,
    /// The peak RSS that it had.
    pub rss_bytes: usize,
    /// How far the plan is above the measured peak, as a share of that peak.
    pub error: f64,
    /// The phase of the planned peak.
    pub phase: Phase,
    /// The command's speed, if it ran the model.
    pub tokens_per_second: Option<f64>,
}

/// How far `estimate` is above `measurement`, as a share of it.
pub(crate) fn relative_error(estimate: usize, measurement: usize) -> f64 {
    estimate as f64 / measurement as f64 - 1.0
}

impl Row {
    /// Makes the row of a case. `whole` is the usage of all of the case, and `step` that of one step within it.
    pub fn new(section: &str, case: &str, estimated_bytes: usize, whole: Usage, step: Usage) -> Self {
        Self {
            section: section.into(),
            case: case.into(),
            estimated_bytes,
            counted_bytes: whole.peak_bytes,
            error: relative_error(estimated_bytes, whole.peak_bytes),
            step_bytes: step.peak_bytes,
            stored_bytes: None,
            process: None,
        }
    }

    /// Says which bound the case misses, or returns `None` if it is within all of them.
    pub fn miss(&self) -> Option<&'static str> {
        let counted = self.counted_bytes;
        if self.estimated_bytes < counted {
            return Some("the estimate is under");
        }
        if self.estimated_bytes > counted + counted / 100 + 1_000_000 {
            return Some("the estimate is over by more than 1% + 1 MB");
        }
        if self.step_bytes > MOST_STEP_BYTES {
            return Some("a step allocates");
        }
        if let Some(Process { planned_bytes, rss_bytes, .. }) = self.process {
            if planned_bytes < rss_bytes {
                return Some("the planned RSS is under");
            }
            if planned_bytes > rss_bytes + rss_bytes / 20 + 16_000_000 {
                return Some("the planned RSS is over by more than 5% + 16 MB");
            }
        }
        None
    }
}

/// The results of all cases. It displays as tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The memory of LoRA against that of QLoRA, for each suite of layers.
    pub comparisons: Vec<Comparison>,
    /// The cases, in the order in which they ran.
    pub rows: Vec<Row>,
    /// The runs on a GPU, in the order in which they ran.
    pub gpu_runs: Vec<GpuRun>,
}

impl Report {
    /// The number of cases that [miss](Row::miss) a bound.
    pub fn misses(&self) -> usize {
        self.rows.iter().filter_map(Row::miss).chain(self.gpu_runs.iter().filter_map(GpuRun::miss)).count()
    }

    /// The rows of each table.
    fn sections(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.section == b.section)
    }
}
