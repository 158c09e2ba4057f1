use std::fmt;

use serde::Serialize;

use crate::Usage;

/// What a step may allocate: the thread pool's queues do so now and then.
const STEP_BYTES: usize = 4096;
/// An estimate may exceed the count by a hundredth and this much.
const SLACK_BYTES: usize = 1_000_000;

/// One case.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Row {
    /// What was built and run.
    pub case: String,
    /// The peak that was expected from shapes alone.
    pub estimated_bytes: usize,
    /// The peak that the allocator counted.
    pub counted_bytes: usize,
    /// The peak of one step, beyond what was there before it.
    pub step_bytes: usize,
}

impl Row {
    /// A case with the usage of all of it and of one step.
    pub fn new(case: String, estimated_bytes: usize, whole: Usage, step: Usage) -> Self {
        Self { case, estimated_bytes, counted_bytes: whole.peak_bytes, step_bytes: step.peak_bytes }
    }

    /// What is wrong, if anything.
    pub fn miss(&self) -> Option<&'static str> {
        if self.estimated_bytes < self.counted_bytes {
            Some("the estimate is under")
        } else if self.estimated_bytes > self.counted_bytes + self.counted_bytes / 100 + SLACK_BYTES {
            Some("the estimate is over by more than 1% + 1 MB")
        } else if self.step_bytes > STEP_BYTES {
            Some("a step allocates")
        } else {
            None
        }
    }
}

/// Every case. It displays as a table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The cases, in the order run.
    pub rows: Vec<Row>,
}

impl Report {
    /// The number of cases that miss.
    pub fn misses(&self) -> usize {
        self.rows.iter().filter(|row| row.miss().is_some()).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.rows.iter().map(|row| row.case.len()).max().unwrap_or(0);
        writeln!(f, "{:width$}  {:>11}  {:>11}  {:>7}  {:>9}", "case", "estimated", "counted", "error", "in a step")?;
        for row in &self.rows {
            let Row { case, estimated_bytes, counted_bytes, step_bytes } = row;
            let error = 100.0 * (*estimated_bytes as f64 / *counted_bytes as f64 - 1.0);
            let miss = row.miss().map(|miss| format!("  MISS: {miss}")).unwrap_or_default();
            writeln!(
                f,
                "{case:width$}  {estimated_bytes:>11}  {counted_bytes:>11}  {error:>+6.2}%  {step_bytes:>9}{miss}"
            )?;
        }
        write!(f, "{} passed, {} failed", self.rows.len() - self.misses(), self.misses())
    }
}
