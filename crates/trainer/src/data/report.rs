//! What reading found in the data.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tightfit_planner::Message;
use tightfit_planner::internal::message;

use crate::{Error, Place};

/// What reading found in the data.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataReport {
    /// How the fields were understood, in words.
    pub mapping: String,
    /// Things in the data that the user may not have meant, in words.
    pub warnings: Vec<Message>,
    /// How many rows were shortened to the length limit, and still have a target.
    pub truncated_rows: usize,
    /// How many rows were left out because no target fell within the limit.
    pub dropped_rows: usize,
    /// How many bad rows were skipped.
    pub skipped_rows: usize,
    /// The first bad row that was skipped.
    pub first_skipped: Option<BadRow>,
    /// How many rows are longer than the model's context. There can be any only with
    /// [`Reading::allows_overlong_rows`](crate::Reading::allows_overlong_rows).
    pub overlong_rows: usize,
    /// The lengths of the overlong rows that were too large to tokenize at once. Those rows were only measured, and
    /// are not in the data set.
    pub measured_lengths: Vec<usize>,
    /// How many rows had each length before they were shortened. If rows are cut, one of more than 64 KiB may count
    /// with only a part of its length.
    pub lengths: BTreeMap<usize, usize>,
}

impl DataReport {
    /// Counts one more row of this many tokens.
    pub(super) fn count_length(&mut self, tokens: usize) {
        *self.lengths.entry(tokens).or_default() += 1;
    }
}

/// A row that cannot be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadRow {
    /// The file that has it.
    pub path: PathBuf,
    /// Where it is in that file.
    pub place: Place,
    /// What is wrong with it.
    pub problem: Message,
}

impl BadRow {
    /// An error that states the problem and ends with `advice`.
    pub(super) fn into_error(self, advice: impl Into<Message>) -> Error {
        Error::Row { path: self.path, place: self.place, problem: message!("{}. {}", self.problem, advice) }
    }
}
