use anyhow::Result;
use tightfit_planner::{Phase, Planner};

use crate::args::PlanOptions;
use crate::source::Source;
use crate::terminal::print;
use crate::{process, report};

pub fn run(options: &PlanOptions, json: bool) -> Result<()> {
    let (ceiling, job) = (super::ceiling(options.job.budget)?, options.job.job());
    let architecture = Source::resolve(&options.model)?.architecture()?;
    let plan = Planner::new(&architecture, ceiling)
        .with_component(
            "tokenizer",
            process::expected_tokenizer_bytes(&architecture, job.threads),
            Some(Phase::Prepare),
        )
        .with_component("process", process::expected_overhead(&architecture, job.threads), None)
        .plan(&job)?;
    if json {
        print(report::plan_json(&options.model, &plan))?;
    } else {
        print(report::plan_text(&options.model, &architecture, job.method, &plan))?;
        print("\nThis is for rows of full length. Your data adds 4 bytes a token.")?;
    }
    Ok(report::require_fit(&plan)?)
}
