//! What was measured, and whether it is within bounds.

mod chart;
mod tables;

use serde::Serialize;
use tightfit_planner::Phase;

use crate::{Comparison, Usage};

/// What a step may allocate: the thread pool's queues do so now and then.
const STEP_BYTES: usize = 4096;

/// One case.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// The table that it is in.
    pub section: String,
    /// What was built and run.
    pub case: String,
    /// The heap's peak that was expected from shapes alone.
    pub estimated_bytes: usize,
    /// The peak that the allocator counted.
    pub counted_bytes: usize,
    /// How far the estimate is above the count, as a share of it.
    pub error: f64,
    /// The peak of one step, beyond what was there before it.
    pub step_bytes: usize,
    /// For a conversion, the bytes of its result.
    pub stored_bytes: Option<usize>,
    /// For a whole run, the same run as a process of its own.
    pub process: Option<Process>,
}

/// A run of the `tightfit` command.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// The peak RSS that it planned.
    pub planned_bytes: usize,
    /// The peak RSS that it had.
    pub rss_bytes: usize,
    /// How far the plan is above that, as a share of it.
    pub error: f64,
    /// The phase of the planned peak.
    pub phase: Phase,
    /// Its speed, if it ran the model.
    pub tokens_per_second: Option<f64>,
}

pub(crate) fn error(estimate: usize, measurement: usize) -> f64 {
    estimate as f64 / measurement as f64 - 1.0
}

impl Row {
    /// A case with the usage of all of it and of one step.
    pub fn new(section: &str, case: &str, estimated_bytes: usize, whole: Usage, step: Usage) -> Self {
        Self {
            section: section.into(),
            case: case.into(),
            estimated_bytes,
            counted_bytes: whole.peak_bytes,
            error: error(estimated_bytes, whole.peak_bytes),
            step_bytes: step.peak_bytes,
            stored_bytes: None,
            process: None,
        }
    }

    /// What is wrong, if anything.
    pub fn miss(&self) -> Option<&'static str> {
        let (estimated, counted) = (self.estimated_bytes, self.counted_bytes);
        let (planned, rss) = self.process.as_ref().map_or((0, 0), |process| (process.planned_bytes, process.rss_bytes));
        let faults = [
            (estimated < counted, "the estimate is under"),
            (estimated > counted + counted / 100 + 1_000_000, "the estimate is over by more than 1% + 1 MB"),
            (self.step_bytes > STEP_BYTES, "a step allocates"),
            (planned < rss, "the planned RSS is under"),
            (planned > rss + rss / 20 + 16_000_000, "the planned RSS is over by more than 5% + 16 MB"),
        ];
        faults.into_iter().find_map(|(holds, fault)| holds.then_some(fault))
    }
}

/// Every case. It displays as tables.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// LoRA against QLoRA.
    pub comparisons: Vec<Comparison>,
    /// The cases, in the order run.
    pub rows: Vec<Row>,
}

impl Report {
    /// The number of cases that miss.
    pub fn misses(&self) -> usize {
        self.rows.iter().filter(|row| row.miss().is_some()).count()
    }

    fn sections(&self) -> impl Iterator<Item = &[Row]> {
        self.rows.chunk_by(|a, b| a.section == b.section)
    }
}
