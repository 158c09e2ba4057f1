//! How large the data's batches are.

/// Tokens from which the products run at full speed. Larger passes only take more memory.
const EFFICIENT_TOKENS: usize = 512;

/// The largest pass of a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// The most tokens in a training row.
    fn longest_row(&self) -> usize;

    /// The most tokens in any micro-batch of up to `rows` rows.
    fn most_tokens(&self, rows: usize) -> usize;

    /// The longest row and the total tokens of the evaluation data, if there is any.
    fn evaluation(&self) -> Option<(usize, usize)>;
}

/// The upper bound: every row is as long as the job allows.
pub(crate) struct FullRows;

impl Workload for FullRows {
    fn longest_row(&self) -> usize {
        usize::MAX
    }

    fn most_tokens(&self, _: usize) -> usize {
        usize::MAX
    }

    fn evaluation(&self) -> Option<(usize, usize)> {
        Some((usize::MAX, usize::MAX))
    }
}

/// The micro-batch of a job, and the shape of its passes.
pub(crate) fn training_shape(job: &crate::Job, workload: &dyn Workload) -> (usize, Shape) {
    let longest_row = workload.longest_row().clamp(1, job.seq_len);
    let rows = job.micro_batch.unwrap_or((EFFICIENT_TOKENS.min(job.seq_len) / longest_row).clamp(1, job.batch_size));
    (rows, Shape { tokens: workload.most_tokens(rows).min(rows * longest_row), longest_row })
}
