//! How large the data's batches are.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Job, Runtime, Task};

/// Tokens from which the products run at full speed. Larger passes only take more memory.
const EFFICIENT_TOKENS: usize = 512;

/// The largest pass of a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The most tokens in a pass.
    pub tokens: usize,
    /// The most tokens in a row.
    pub longest_row: usize,
}

impl Shape {
    /// Evaluation packs rows into passes of this shape, whatever the micro-batch.
    pub fn for_evaluation(longest_row: usize, total_tokens: usize, seq_len: usize) -> Self {
        let longest_row = longest_row.min(seq_len);
        Self { tokens: EFFICIENT_TOKENS.min(seq_len).min(total_tokens).max(longest_row), longest_row }
    }
}

/// What a plan needs to know of the data.
pub trait Workload {
    /// The most tokens in any micro-batch of up to `rows` rows.
    fn most_tokens(&self, rows: usize) -> usize;

    /// The longest row and the total tokens of the evaluation data, if there is any.
    fn evaluation(&self) -> Option<(usize, usize)>;
}

/// Real data or, as the upper bound, rows that are all as long as the job allows.
#[derive(Default)]
pub(crate) struct Rows<'a> {
    workload: Option<&'a dyn Workload>,
    /// An answer takes a look at the whole run.
    most_tokens: RefCell<BTreeMap<usize, usize>>,
    evaluation: Option<(usize, usize)>,
}

impl<'a> Rows<'a> {
    pub fn of(workload: &'a dyn Workload) -> Self {
        Self { workload: Some(workload), most_tokens: RefCell::default(), evaluation: workload.evaluation() }
    }

    pub fn are_real(&self) -> bool {
        self.workload.is_some()
    }

    fn most_tokens(&self, rows: usize) -> usize {
        let ask =
            |data: &dyn Workload| *self.most_tokens.borrow_mut().entry(rows).or_insert_with(|| data.most_tokens(rows));
        self.workload.map_or(usize::MAX, ask)
    }

    /// The micro-batch that the job takes unless nothing else fits.
    pub fn micro_batch(&self, job: &Job) -> usize {
        match (job.micro_batch, job.runtime, job.task) {
            (Some(rows), _, Task::Train) => rows,
            (None, Runtime::Tightfit, Task::Train) => {
                (EFFICIENT_TOKENS.min(job.seq_len) / self.shape(job, 1).longest_row).clamp(1, job.batch_size())
            }
            _ => job.batch_size(),
        }
    }

    pub fn shape(&self, job: &Job, rows: usize) -> Shape {
        let longest_row = self.most_tokens(1).clamp(1, job.seq_len);
        Shape { tokens: self.most_tokens(rows).min(rows * longest_row), longest_row }
    }

    pub fn evaluation(&self, job: &Job) -> Option<Shape> {
        let (longest, total) = if self.are_real() { self.evaluation? } else { (usize::MAX, usize::MAX) };
        (job.runtime == Runtime::Tightfit && job.task != Task::Inference)
            .then(|| Shape::for_evaluation(longest, total, job.seq_len))
    }
}
