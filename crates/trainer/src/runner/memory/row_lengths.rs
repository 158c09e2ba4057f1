//! The lengths of rows that are not cut, which decide the length that a job is planned for.

use std::collections::BTreeMap;

use tightfit_planner::internal::message;
use tightfit_planner::{Component, Job, Message, Planner, Setting, Verdict};

use super::VARIATION_BYTES;
use crate::DataReport;
use crate::units::{count, counted};

#[derive(Default)]
pub struct RowLengths {
    rows_by_length: BTreeMap<usize, usize>,
}

impl RowLengths {
    pub fn add(&mut self, report: &DataReport) {
        for (&len, &rows) in &report.lengths {
            *self.rows_by_length.entry(len).or_default() += rows;
        }
    }

    fn longest(&self) -> usize {
        self.rows_by_length.keys().next_back().copied().unwrap_or(0)
    }

    /// A job's length that holds them all. Up to the default, it costs no memory that the rows do not need.
    pub fn seq_len(&self) -> usize {
        self.longest().max(Job::default().seq_len)
    }

    /// For a job that does not fit, the length that would and how many rows it would cut.
    pub fn advice(&self, planner: Planner<'_>, job: &Job) -> Option<Message> {
        let planner = planner.with_component(Component::Process, VARIATION_BYTES, None);
        let fitting = self.longest_that_fits(&planner, job)?;
        let cut: usize = self.rows_by_length.range(fitting + 1..).map(|(_, rows)| rows).sum();
        Some(message!(
            "the longest row has {} tokens, which is too many: {} fits, and would cut {} of {}",
            count(self.longest()),
            Setting::with_value("seq_len", fitting),
            count(cut),
            counted(self.rows_by_length.values().sum(), "row"),
        ))
    }

    fn longest_that_fits(&self, planner: &Planner<'_>, job: &Job) -> Option<usize> {
        let fits = |seq_len| {
            let mut shorter = job.clone();
            shorter.seq_len = seq_len;
            planner.plan_alone(&shorter).is_ok_and(|plan| plan.verdict != Verdict::WontFit)
        };
        let mut fitting = 2;
        let mut too_long = self.longest();
        if too_long <= fitting || !fits(fitting) {
            return None;
        }
        while too_long - fitting > 1 {
            let middle = fitting.midpoint(too_long);
            if fits(middle) { fitting = middle } else { too_long = middle }
        }
        Some(fitting)
    }
}
