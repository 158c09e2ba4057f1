//! A run's plan, for its real rows and this process.

use anyhow::Result;
use serde_json::json;
use tightfit_model::Architecture;
use tightfit_planner::{Ceiling, Job, Plan, Planner, Verdict};
use tightfit_trainer::{Curriculum, Settings};

use super::prepare::Prepared;
use super::team::Team;
use super::{estimate, outcome};
use crate::commands::{WholeRows, fitting};
use crate::terminal::{duration, print};
use crate::{process, report};

pub struct Planning<'a> {
    /// As it was given.
    pub model: &'a str,
    pub job: &'a Job,
    pub settings: &'a Settings,
    /// That of a run that goes on.
    pub saved_micro_batch: Option<usize>,
    pub curriculum: &'a Curriculum<'a>,
    pub prepared: &'a Prepared,
    pub ceiling: &'a Ceiling,
    pub team: Team<'a>,
    pub json: bool,
}

impl Planning<'_> {
    /// The plan if it fits. A saved run keeps its micro-batch, and so its rounding, if there is room.
    pub fn plan(&self, architecture: &Architecture) -> Result<Plan> {
        let Self { job, curriculum, .. } = *self;
        let data_bytes = curriculum.bytes() + size_of::<f32>() * curriculum.steps();
        let planner = Planner::new(architecture, self.ceiling.clone())
            .with_workload(curriculum)
            .with_component("data", data_bytes, None)
            .with_component("process", self.team.network_bytes(), None);
        let planner = process::from_now(planner, architecture.as_ref(), job.threads, curriculum.bytes());
        let mut as_saved = job.clone();
        as_saved.micro_batch = job.micro_batch.or(self.saved_micro_batch.filter(|&rows| rows <= job.batch_size()));
        let mut plan = planner.plan(&as_saved)?;
        if plan.verdict == Verdict::WontFit && as_saved != *job {
            plan = planner.plan(job)?;
        }
        fitting(self.model, architecture, plan, self.json)
            .map_err(|refusal| WholeRows::explain(self.prepared.whole_rows.as_ref(), refusal, planner, job))
    }

    pub fn describe(&self, architecture: &Architecture, plan: &Plan) -> String {
        let memory = report::plan_text(self.model, architecture.as_ref(), plan);
        format!("{memory}\n\n{}", outcome::run_text(self.curriculum, self.settings, self.job, self.team))
    }

    pub fn print_dry_run(&self, architecture: &Architecture, plan: &Plan) -> Result<()> {
        if !self.team.leads() {
            return Ok(());
        }
        let time = estimate::time(architecture, plan, self.curriculum, &self.prepared.data)? / self.team.count() as u32;
        if !self.json {
            return print(format!(
                "{}\nTime       about {} for the steps",
                self.describe(architecture, plan),
                duration(time)
            ));
        }
        print(json!({
            "steps": self.curriculum.steps(),
            "estimated_seconds": time.as_secs_f64(),
            "planned_peak_bytes": plan.peak_bytes,
            "settings": self.settings,
            "plan": report::plan_json(self.model, plan),
        }))
    }
}
