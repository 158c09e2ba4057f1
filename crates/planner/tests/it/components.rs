//! A plan's components, and the memory that a caller adds to them.

use serde_json::json;
use tightfit_planner::{Ceiling, Component, Job, Outline, Phase, Plan, Planner, Verdict};

use crate::{MODEL, job_from, peak};

/// More than any job here needs for itself.
const CALLERS_BYTES: usize = 100 << 30;

fn plan_with_callers_memory(job: &Job, phase: Phase, budget: usize) -> Plan {
    let model = Outline::built_in(MODEL).unwrap();
    let planner = Planner::new(&model, Ceiling::budget(budget)).with_component("mine", CALLERS_BYTES, Some(phase));
    planner.plan_alone(job).unwrap()
}

#[test]
fn the_callers_memory_counts_in_whatever_phase_it_names() {
    use Phase::{Backward, Evaluate, Generate, Load, Loss, Prepare, Save, Step, Update};
    for runtime in ["tightfit", "pytorch", "mlx"] {
        for task in ["train", "evaluate", "inference", "export"] {
            let job = job_from(json!({"runtime": runtime, "task": task}));
            for phase in [Prepare, Load, Step, Loss, Backward, Update, Evaluate, Generate, Save] {
                let plan = plan_with_callers_memory(&job, phase, 64 << 30);
                assert_eq!(plan.components.by_name("mine"), Some(CALLERS_BYTES), "{runtime}, {task}, {phase}");
                assert_eq!(plan.verdict, Verdict::WontFit, "{runtime}, {task}, {phase}");
                assert!(plan.phases.is_sorted_by_key(|phase| phase.phase));
            }
        }
    }
}

#[test]
fn a_step_and_its_parts_stand_for_each_other() {
    for (runtime, phase) in [("tightfit", Phase::Backward), ("pytorch", Phase::Step)] {
        let job = json!({"runtime": runtime, "method": "lora"});
        let plan = plan_with_callers_memory(&job_from(job.clone()), phase, usize::MAX);
        assert_eq!(plan.peak_bytes, peak(job) + CALLERS_BYTES);
    }
}

#[test]
fn a_phase_that_only_the_caller_has_still_holds_the_model() {
    let job = job_from(json!({"runtime": "pytorch", "method": "lora"}));
    let plan = plan_with_callers_memory(&job, Phase::Save, usize::MAX);
    assert_eq!(plan.peak_phase, Phase::Save);
    assert!(plan.components.get(Component::Weights) > 1 << 30);
}

#[test]
fn a_string_names_the_same_component_as_its_variant_and_an_unknown_one_has_no_size() {
    let model = Outline::built_in(MODEL).unwrap();
    let planner = Planner::new(&model, Ceiling::budget(usize::MAX))
        .with_component("process", 1000, None)
        .with_component(Component::Process, 234, None)
        .with_component("web server", 5, None);
    let plan = planner.plan_alone(&Job::default()).unwrap();
    assert_eq!(plan.components.get(Component::Process), 1234);
    assert_eq!(plan.components.by_name("process"), Some(1234));
    assert_eq!(plan.components.by_name("web server"), Some(5));
    assert_eq!(plan.components.by_name("tokenizer"), Some(0));
    assert_eq!(plan.components.by_name("proces"), None);

    let stored = serde_json::to_value(&plan).unwrap();
    let names: Vec<_> = stored["components"].as_object().unwrap().keys().map(String::as_str).collect();
    let expected = "weights,embeddings,bookkeeping,adapters,gradients,optimizer,activations,logits,kv_cache,scratch,\
                    process,web server";
    assert_eq!(names.join(","), expected);
    assert_eq!(serde_json::from_value::<Plan>(stored).unwrap(), plan);
}
