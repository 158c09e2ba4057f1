//! What the first release's READMEs of `tightfit-planner` and `tightfit-model` name.

use std::path::Path;

use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::{Ceiling, Job, Outline, Phase, Plan, Planner};

use crate::{MODEL_FOLDER, Result};

/// This function asks NVIDIA's driver, so only its signature is checked.
const _: fn(usize) -> Option<Ceiling> = Ceiling::this_machines_gpus;

fn seven_billion() -> Result<Outline> {
    Ok(Outline::parse("7B")?.expect("that is a size"))
}

pub fn reads_a_model() -> Result {
    let folder = Path::new(MODEL_FOLDER);
    let outline: tightfit_model::Outline = Outline::read(&folder.join("config.json"))?;
    let checkpoint = Checkpoint::open(folder)?;
    let architecture: &Architecture = checkpoint.architecture();
    let plan = Planner::new(architecture, Ceiling::budget(1 << 30)).plan(&Job::default())?;
    assert_eq!(plan.params, outline.parameters());
    assert!((6_000_000_000..8_000_000_000).contains(&seven_billion()?.parameters()));
    Ok(())
}

pub fn counts_the_callers_memory() -> Result {
    let model = seven_billion()?;
    let planner = || Planner::new(&model, Ceiling::budget(1 << 40));
    let tensors_alone = planner().plan(&Job::default())?;
    let with_process = planner()
        .with_component("process", 30_000_000, None)
        .with_component("tokenizer", 50_000_000, Some(Phase::Prepare))
        .plan(&Job::default())?;
    assert_eq!(with_process.peak_bytes, tensors_alone.peak_bytes + 30_000_000);
    Ok(())
}

pub fn stores_jobs_and_plans() -> Result {
    let job: Job = serde_json::from_str(r#"{"method": "qlora", "rank": 8}"#)?;
    let plan = Planner::new(&seven_billion()?, Ceiling::budget(1 << 30)).plan(&job)?;
    assert_eq!(serde_json::to_value(&plan.job)?["rank"], 8);
    let loaded: Plan = serde_json::from_str(&serde_json::to_string(&plan)?)?;
    assert_eq!(loaded, plan);
    Ok(())
}
