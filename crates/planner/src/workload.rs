//! How large the data's batches are, and the passes that follow from that.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tightfit_model::Outline;
use tightfit_transformer::internal::Capacity;

use crate::strategy::Strategy;
use crate::{Job, Runtime, Tactics, Task};

/// The number of tokens in a pass from which the matrix products run at full speed. Larger passes only take more
/// memory.
const EFFICIENT_TOKENS: usize = 512;
/// Generation reads a prompt in pieces of this many tokens.
const PROMPT_PIECE_TOKENS: usize = EFFICIENT_TOKENS / 2;

/// The number of answers at once from which reading the weights is a small part of a step.
const EFFICIENT_SEQUENCES: usize = 24;

/// The size of the largest pass in a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The most tokens in a pass.
    pub tokens: usize,
    /// The most tokens in a row.
    pub longest_row: usize,
    /// The tokens whose keys and values are cached: a prefix that all rows share, or the context of each of
    /// generation's sequences.
    pub cached: usize,
    /// How many answers are generated at once, if this is generation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequences: Option<Sequences>,
    /// The passes that go through the model [together](Tactics::layer_by_layer), if more than one does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
    /// Whether both sides of a pair are in one pass. Only the prompt of one pair at a time is then `cached`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_whole_pairs: bool,
}

/// Micro-batches that all go through a layer before any goes through the next. They are those of an update, unless they
/// could have more than 2²⁴ tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sweep {
    /// How many there are at most.
    pub micro_batches: usize,
    /// The most tokens in all of them.
    pub tokens: usize,
}

impl Sweep {
    /// As many as can be of an update's `passes`, which have up to `pass_tokens` each and `update_tokens` together.
    fn new(passes: usize, pass_tokens: usize, update_tokens: usize) -> Self {
        let micro_batches = passes.min(Capacity::MOST_TOKENS / pass_tokens.max(1)).max(1);
        Self { micro_batches, tokens: update_tokens.min(micro_batches * pass_tokens) }
    }
}

/// Answers that are generated side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sequences {
    /// How many there are.
    pub count: usize,
    /// The number of tokens that every prompt starts with, not counting any prompt's last. They are cached only once.
    pub shared: usize,
}

impl Sequences {
    const ONE: Self = Self { count: 1, shared: 0 };
}

/// Finds the [`Sequences`] of some prompts, which it is shown one at a time.
#[derive(Debug, Default)]
pub struct PromptCounter {
    count: usize,
    shared: Vec<u32>,
}

impl PromptCounter {
    /// Counts one more prompt.
    pub fn add(&mut self, prompt: &[u32]) {
        let before_last = &prompt[..prompt.len().saturating_sub(1)];
        if self.count == 0 {
            self.shared = before_last.into();
        }
        let common = self.shared.iter().zip(before_last).take_while(|(shared, own)| shared == own).count();
        self.shared.truncate(common);
        self.count += 1;
    }

    /// The prompts so far, if all were answered at once.
    pub fn sequences(&self) -> Sequences {
        Sequences { count: self.count.max(1), shared: self.shared.len() }
    }
}

impl Shape {
    /// The shape of the passes into which evaluation packs the rows of `extent`, whatever the micro-batch.
    #[doc(hidden)]
    pub fn for_evaluation(model: &Outline, extent: Extent, seq_len: usize) -> Self {
        let longest_row = extent.longest_row.min(seq_len);
        let tokens = EFFICIENT_TOKENS.min(seq_len).min(extent.tokens).max(longest_row);
        let cached = extent.prefix.min(longest_prefix(model, seq_len));
        Self { tokens, longest_row, cached, sequences: None, sweep: None, has_whole_pairs: false }
    }

    /// The shape of generation, in which each piece of a prompt may attend to the whole context.
    pub(crate) fn for_generation(context: usize, sequences: Sequences) -> Self {
        let tokens = context.saturating_mul(sequences.count).min(PROMPT_PIECE_TOKENS).max(sequences.count);
        // A single sequence gains nothing from a shared prefix, and its sliding windows could not drop one.
        let shared = if sequences.count > 1 { sequences.shared.min(context - 1) } else { 0 };
        let sequences = Some(Sequences { shared, ..sequences });
        Self { tokens, longest_row: context, cached: context, sequences, sweep: None, has_whole_pairs: false }
    }

    /// The same generation for `count` sequences.
    pub(crate) fn with_sequence_count(self, count: usize) -> Self {
        Self::for_generation(self.cached, Sequences { count, ..self.sequences.unwrap_or(Sequences::ONE) })
    }

    /// The room that a decoder needs for forward passes of this shape.
    #[doc(hidden)]
    pub fn capacity(self, threads: usize) -> Capacity {
        let capacity = Capacity::new(self.tokens, self.longest_row, threads).with_context(self.cached);
        match self.sequences {
            Some(Sequences { count, shared }) => capacity.with_sequences(count, shared),
            None if self.has_whole_pairs => capacity.with_branches(),
            None => capacity,
        }
    }
}

/// The most tokens of a shared prefix that the decoder caches.
fn longest_prefix(model: &Outline, seq_len: usize) -> usize {
    model.dimensions().map_or(0, |dimensions| Capacity::longest_prefix(dimensions, seq_len))
}

/// The size of a set of rows, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Extent {
    /// The length of the longest row.
    pub longest_row: usize,
    /// The length of all rows together.
    pub tokens: usize,
    /// The number of tokens that every row starts with, and that have no loss.
    pub prefix: usize,
}

impl Extent {
    /// Describes rows by the three fields of the same names.
    pub fn new(longest_row: usize, tokens: usize, prefix: usize) -> Self {
        Self { longest_row, tokens, prefix }
    }
}

/// The size of rows that are a prompt with two answers, in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pairs {
    /// The length of the longest prompt with one of its answers.
    pub longest_side: usize,
    /// The most tokens that the two sides of a pair share.
    pub longest_prompt: usize,
}

impl Pairs {
    /// Describes pairs by the two fields of the same names.
    pub fn new(longest_side: usize, longest_prompt: usize) -> Self {
        Self { longest_side, longest_prompt }
    }
}

/// What a plan needs to know of real data. Give it to [`Planner::with_workload`](crate::Planner::with_workload).
pub trait Workload: Sync {
    /// The most tokens in any micro-batch of up to `rows` rows.
    fn most_tokens(&self, rows: usize) -> usize;

    /// The most rows that this process has in an update, if that may be fewer than the batch size.
    #[doc(hidden)]
    fn most_rows(&self) -> usize {
        usize::MAX
    }

    /// The number of tokens that every training row starts with, and that have no loss. An update runs them only once.
    fn prefix(&self) -> usize {
        0
    }

    /// The size of the training rows, if they are pairs. [`most_tokens`](Self::most_tokens) then counts each prompt once.
    fn pairs(&self) -> Option<Pairs> {
        None
    }

    /// The size of the evaluation data, if there is any.
    fn evaluation(&self) -> Option<Extent> {
        None
    }

    /// The length of the longest prompt with its answer, if answers are generated to measure accuracy.
    fn generation(&self) -> Option<usize> {
        None
    }

    /// All the prompts that are answered. A plan has as many of them answered at once as is worth the memory.
    #[doc(hidden)]
    fn prompts(&self) -> Option<Sequences> {
        None
    }
}

/// The sizes of the data that is planned for: a real [`Workload`], or rows that are as long as each job allows.
pub(crate) struct DataSizes<'a> {
    workload: Option<&'a dyn Workload>,
    /// The workload's answers for each number of rows. Each takes a look at all of the run's batches.
    most_tokens: Mutex<BTreeMap<usize, usize>>,
    prefix: usize,
    pairs: Option<Pairs>,
    evaluation: Option<Extent>,
    generation: Option<usize>,
    prompts: Sequences,
}

impl<'a> DataSizes<'a> {
    /// The upper bound for any data. Every size is unlimited, so the job's own limits decide.
    pub fn full_rows() -> Self {
        const UNLIMITED: usize = usize::MAX;
        Self {
            workload: None,
            most_tokens: Mutex::default(),
            prefix: UNLIMITED,
            pairs: None,
            evaluation: Some(Extent::new(UNLIMITED, UNLIMITED, UNLIMITED)),
            generation: Some(UNLIMITED),
            prompts: Sequences::ONE,
        }
    }

    pub fn of(workload: &'a dyn Workload) -> Self {
        Self {
            workload: Some(workload),
            most_tokens: Mutex::default(),
            prefix: workload.prefix(),
            pairs: workload.pairs(),
            evaluation: workload.evaluation(),
            generation: workload.generation(),
            prompts: workload.prompts().unwrap_or(Sequences::ONE),
        }
    }

    pub fn is_real(&self) -> bool {
        self.workload.is_some()
    }

    /// The micro-batch that the job takes if there is memory for it.
    pub fn preferred_micro_batch(&self, job: &Job) -> usize {
        if job.task != Task::Train {
            return job.batch_size();
        }
        match job.micro_batch {
            Some(rows) => rows,
            None if job.runtime == Runtime::Tightfit => {
                let efficient_rows = EFFICIENT_TOKENS.min(job.seq_len) / self.longest_row(job);
                efficient_rows.clamp(1, job.batch_size())
            }
            None => job.batch_size(),
        }
    }

    /// The most rows in an update.
    pub fn update_rows(&self, job: &Job) -> usize {
        job.batch_size().min(self.workload.map_or(usize::MAX, Workload::most_rows))
    }

    /// The largest pass of the job's own task.
    pub fn shape(&self, model: &Outline, job: &Job, strategy: Strategy) -> Shape {
        if let Some(pairs) = self.pairs(job) {
            return self.shape_of_pairs(model, job, strategy, pairs);
        }
        let Strategy { tactics, micro_batch } = strategy;
        let longest_row = self.longest_row(job);
        let tokens_of = |rows: usize| self.most_tokens(rows).min(rows * longest_row);
        let tokens = tokens_of(micro_batch);
        // With dropout, each row has its own masks on the prefix, so the rows cannot share it.
        let shares_prefix =
            job.runtime == Runtime::Tightfit && job.task == Task::Train && job.batch_size() > 1 && job.dropout == 0.0;
        let prefix = if shares_prefix { self.prefix(tactics) } else { 0 };

        let rows = self.update_rows(job);
        let sweep = tactics.layer_by_layer.then(|| Sweep::new(rows.div_ceil(micro_batch), tokens, tokens_of(rows)));
        Shape {
            tokens,
            longest_row,
            cached: prefix.min(longest_prefix(model, job.seq_len)),
            sequences: None,
            sweep,
            has_whole_pairs: false,
        }
    }

    /// The size of the job's pairs, if it trains on any.
    fn pairs(&self, job: &Job) -> Option<Pairs> {
        let of_full_rows = job.objective.has_pairs() && job.task == Task::Train && !self.is_real();
        let pairs = self.pairs.or(of_full_rows.then_some(Pairs::new(usize::MAX, usize::MAX)))?;
        let longest_side = pairs.longest_side.clamp(1, job.seq_len);
        Some(Pairs::new(longest_side, pairs.longest_prompt.min(longest_side - 1)))
    }

    /// A pass has whole pairs. Where memory is too short to share a prefix, it has one side of one.
    fn shape_of_pairs(&self, model: &Outline, job: &Job, strategy: Strategy, pairs: Pairs) -> Shape {
        let Strategy { tactics, micro_batch } = strategy;
        let has_whole_pairs = !tactics.repeats_prefix;
        let is_recurrent = model.dimensions().is_some_and(|sizes| sizes.recurrence.is_some());
        let cached = if has_whole_pairs && !is_recurrent { pairs.longest_prompt } else { 0 };
        let repeated = pairs.longest_prompt - cached;
        let tokens_of =
            |rows: usize| self.most_tokens(rows).saturating_add(rows * repeated).min(2 * rows * pairs.longest_side);

        let rows = self.update_rows(job);
        let (passes, tokens) = if has_whole_pairs {
            (rows.div_ceil(micro_batch), tokens_of(micro_batch))
        } else {
            (2 * rows, pairs.longest_side)
        };
        let sweep = tactics.layer_by_layer.then(|| Sweep::new(passes, tokens, tokens_of(rows)));
        Shape { tokens, longest_row: pairs.longest_side, cached, sequences: None, sweep, has_whole_pairs }
    }

    fn prefix(&self, tactics: Tactics) -> usize {
        if tactics.repeats_prefix { 0 } else { self.prefix }
    }

    /// The largest pass of tightfit's evaluation, if the job has one.
    pub fn evaluation_shape(&self, model: &Outline, job: &Job, tactics: Tactics) -> Option<Shape> {
        if job.runtime != Runtime::Tightfit || !matches!(job.task, Task::Train | Task::Evaluate) {
            return None;
        }
        let shape = Shape::for_evaluation(model, self.evaluation?, job.seq_len);
        Some(if tactics.repeats_prefix { Shape { cached: 0, ..shape } } else { shape })
    }

    /// The least and the most answers that may be generated at once.
    pub fn sequence_counts(&self, job: &Job) -> RangeInclusive<usize> {
        if job.task == Task::Inference && (job.batch_size.is_some() || job.micro_batch.is_some()) {
            let count = if self.is_real() { job.batch_size().min(self.prompts.count) } else { job.batch_size() };
            return count..=count;
        }
        1..=self.prompts.count.min(EFFICIENT_SEQUENCES)
    }

    /// The largest pass of tightfit's generation of `count` answers at once, if the job generates text. Training
    /// answers rows of up to `longest_answered` tokens.
    pub fn generation_shape(&self, model: &Outline, job: &Job, count: usize, longest_answered: usize) -> Option<Shape> {
        if job.runtime != Runtime::Tightfit || !model.has_head() {
            return None;
        }
        let context = match job.task {
            Task::Inference => job.seq_len,
            Task::Train if longest_answered == 0 => return None,
            Task::Train => self.generation?.min(job.seq_len).min(longest_answered),
            Task::Evaluate => self.generation?.min(job.seq_len),
            Task::Export => return None,
        };
        Some(Shape::for_generation(context, Sequences { count, ..self.prompts }))
    }

    fn longest_row(&self, job: &Job) -> usize {
        let sides = if self.pairs(job).is_some() { 2 } else { 1 };
        self.most_tokens(1).clamp(1, sides * job.seq_len)
    }

    fn most_tokens(&self, rows: usize) -> usize {
        let Some(workload) = self.workload else { return usize::MAX };
        // A panic on another thread cannot leave a wrong entry in the cache.
        let mut answers = self.most_tokens.lock().unwrap_or_else(PoisonError::into_inner);
        *answers.entry(rows).or_insert_with(|| workload.most_tokens(rows))
    }
}
