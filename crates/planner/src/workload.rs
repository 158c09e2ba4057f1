//! How large the data's batches are.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tightfit_model::Outline;
use tightfit_transformer::Capacity;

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
    /// The tokens whose keys and values are cached: a prefix that all rows share, or generation's context.
    pub cached: usize,
}

impl Shape {
    /// Evaluation packs rows into passes of this shape, whatever the micro-batch.
    #[doc(hidden)]
    pub fn for_evaluation(model: &Outline, extent: Extent, seq_len: usize) -> Self {
        let longest_row = extent.longest_row.min(seq_len);
        let tokens = EFFICIENT_TOKENS.min(seq_len).min(extent.tokens).max(longest_row);
        Self { tokens, longest_row, cached: extent.prefix.min(longest_prefix(model, seq_len)) }
    }

    /// Generation takes a prompt in pieces, each of which attends to the whole context.
    pub(crate) fn for_generation(context: usize) -> Self {
        Self { tokens: context.min(EFFICIENT_TOKENS / 2), longest_row: context, cached: context }
    }

    /// The room for forward passes of this shape.
    #[doc(hidden)]
    pub fn capacity(self, threads: usize) -> Capacity {
        Capacity::new(self.tokens, self.longest_row, threads).with_context(self.cached)
    }
}

fn longest_prefix(model: &Outline, seq_len: usize) -> usize {
    model.dimensions().map_or(0, |sizes| Capacity::longest_prefix(sizes, seq_len))
}

/// The size of some rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The most tokens in a row.
    pub longest_row: usize,
    /// The tokens in all rows.
    pub tokens: usize,
    /// The tokens that every row starts with, before any has a loss.
    pub prefix: usize,
}

impl Extent {
    /// Rows of these sizes.
    pub fn new(longest_row: usize, tokens: usize, prefix: usize) -> Self {
        Self { longest_row, tokens, prefix }
    }
}

/// What a plan needs to know of the data.
pub trait Workload: Sync {
    /// The most tokens in any micro-batch of up to `rows` rows.
    fn most_tokens(&self, rows: usize) -> usize;

    /// The tokens that every training row starts with, before any has a loss. They are run once for an update.
    fn prefix(&self) -> usize {
        0
    }

    /// The evaluation data, if there is any.
    fn evaluation(&self) -> Option<Extent> {
        None
    }

    /// The longest prompt with its answer, if answers are generated to measure accuracy.
    fn generation(&self) -> Option<usize> {
        None
    }
}

/// Real data or, as the upper bound, rows that are all as long as the job allows.
pub(crate) struct Rows<'a> {
    workload: Option<&'a dyn Workload>,
    /// An answer takes a look at the whole run.
    most_tokens: RefCell<BTreeMap<usize, usize>>,
    prefix: usize,
    evaluation: Option<Extent>,
    generation: Option<usize>,
}

impl Default for Rows<'_> {
    fn default() -> Self {
        let (any, most_tokens) = (usize::MAX, RefCell::default());
        Self {
            workload: None,
            most_tokens,
            prefix: any,
            evaluation: Some(Extent::new(any, any, any)),
            generation: Some(any),
        }
    }
}

impl<'a> Rows<'a> {
    pub fn of(workload: &'a dyn Workload) -> Self {
        let (prefix, evaluation, generation) = (workload.prefix(), workload.evaluation(), workload.generation());
        Self { workload: Some(workload), most_tokens: RefCell::default(), prefix, evaluation, generation }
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
                (EFFICIENT_TOKENS.min(job.seq_len) / self.longest_row(job)).clamp(1, job.batch_size())
            }
            _ => job.batch_size(),
        }
    }

    fn longest_row(&self, job: &Job) -> usize {
        self.most_tokens(1).clamp(1, job.seq_len)
    }

    pub fn shape(&self, model: &Outline, job: &Job, rows: usize) -> Shape {
        // With dropout, each row has its own masks on the prefix.
        let shares =
            (job.runtime, job.task) == (Runtime::Tightfit, Task::Train) && job.batch_size() > 1 && job.dropout == 0.0;
        let (longest_row, cached) = (self.longest_row(job), self.prefix.min(longest_prefix(model, job.seq_len)));
        Shape {
            tokens: self.most_tokens(rows).min(rows * longest_row),
            longest_row,
            cached: if shares { cached } else { 0 },
        }
    }

    pub fn evaluation(&self, model: &Outline, job: &Job) -> Option<Shape> {
        self.evaluation.filter(|_| evaluates(job)).map(|extent| Shape::for_evaluation(model, extent, job.seq_len))
    }

    pub fn generation(&self, model: &Outline, job: &Job) -> Option<Shape> {
        let context = match job.task {
            Task::Inference => job.seq_len,
            _ => self.generation.filter(|_| evaluates(job))?.min(job.seq_len),
        };
        (job.runtime == Runtime::Tightfit && model.has_head()).then(|| Shape::for_generation(context))
    }
}

fn evaluates(job: &Job) -> bool {
    job.runtime == Runtime::Tightfit && matches!(job.task, Task::Train | Task::Evaluate)
}
