//! Rows that are not cut, and so decide the length that a job is planned for.

use std::collections::BTreeMap;

use tightfit_planner::{Job, Planner, Verdict};
use tightfit_trainer::DataReport;

use crate::process::VARIATION_BYTES;
use crate::terminal::{count, counted};
use crate::{Refusal, WILL_NOT_FIT};

/// How many rows have each length.
#[derive(Default)]
pub struct WholeRows(BTreeMap<usize, usize>);

impl WholeRows {
    pub fn add(&mut self, report: &DataReport) {
        for (&len, &rows) in &report.lengths {
            *self.0.entry(len).or_default() += rows;
        }
    }

    fn longest(&self) -> usize {
        self.0.keys().next_back().copied().unwrap_or(0)
    }

    /// A job's length that holds them all. Up to the default, it costs no memory that the rows do not need.
    pub fn seq_len(&self) -> usize {
        self.longest().max(Job::default().seq_len)
    }

    /// Adds, to the refusal of a job that does not fit, the length that would.
    pub fn explain(rows: Option<&Self>, error: anyhow::Error, planner: Planner<'_>, job: &Job) -> anyhow::Error {
        let refusal = error.downcast_ref::<Refusal>().filter(|refusal| refusal.code == WILL_NOT_FIT);
        let Some((rows, refusal)) = rows.zip(refusal) else { return error };
        let planner = planner.with_component("process", VARIATION_BYTES, None);
        let Some(fitting) = rows.longest_that_fits(&planner, job) else { return error };
        let cut: usize = rows.0.range(fitting + 1..).map(|(_, rows)| rows).sum();
        Refusal::will_not_fit(format!(
            "the longest row has {} tokens, which is too many: --seq-len {fitting} fits, and would cut {} of {}. With \
             every row whole, {refusal}",
            count(rows.longest()),
            count(cut),
            counted(rows.0.values().sum(), "row"),
        ))
        .into()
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
