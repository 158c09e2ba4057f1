//! What a plan holds in each kind of memory.

use serde_json::{Value, json};
use tightfit_planner::{Ceiling, Component, MemoryKind, Outline, Phase, PhasePlan, Plan, Planner, Streamed, Verdict};

use crate::{MODEL, job_from, plan};

/// The values in the projections of the model's 16 layers: queries and output, keys and values, and the MLP's three.
const PROJECTION_VALUES: usize = 16 * (2 * 2048 * 2048 + 2 * 512 * 2048 + 3 * 8192 * 2048);
const EMBEDDING_VALUES: usize = 128_256 * 2048;

fn plan_and_ledger(job: Value, memory: MemoryKind) -> (Plan, Vec<PhasePlan>) {
    let model = Outline::built_in(MODEL).unwrap();
    let planner = Planner::new(&model, Ceiling::budget(usize::MAX)).with_component(Component::Process, 1000, None);
    let plan = planner.plan_alone(&job_from(job)).unwrap();
    let ledger = planner.ledger(&plan, memory).unwrap();
    (plan, ledger)
}

#[test]
fn a_plans_phases_are_the_ledger_of_the_memory_that_its_runtime_works_in() {
    use MemoryKind::{Device, Ram};
    for (runtime, used, unused) in [("tightfit", Ram, Device), ("pytorch", Device, Ram), ("mlx", Device, Ram)] {
        for task in ["train", "evaluate", "inference", "export"] {
            let job = json!({"runtime": runtime, "task": task, "method": "qlora"});
            let (plan, ledger) = plan_and_ledger(job.clone(), used);
            assert_eq!(ledger, plan.phases, "{job}");
            let (_, other_ledger) = plan_and_ledger(job.clone(), unused);
            assert_eq!(other_ledger, [], "{job}");
        }
    }
}

#[test]
fn the_disk_holds_the_streamed_weights_that_need_converting() {
    let disk = |job| plan_and_ledger(job, MemoryKind::Disk).1;
    assert_eq!(disk(json!({"method": "qlora", "streaming": "off"})), []);
    assert_eq!(disk(json!({"method": "lora", "streaming": "on"})), []);

    let converted = disk(json!({"method": "lora", "streaming": "on", "dtype": "f32"}));
    let phases: Vec<_> = converted.iter().map(|phase| phase.phase).collect();
    assert_eq!(phases, [Phase::Load, Phase::Step, Phase::Evaluate, Phase::Generate, Phase::Save]);
    assert!(converted.iter().all(|phase| phase.bytes == 4 * (PROJECTION_VALUES + EMBEDDING_VALUES)));

    // NF4 has half a byte for each value and an f32 scale for every 64. The embeddings stay in the model's own file.
    let quantized = disk(json!({"method": "qlora", "streaming": "on", "quantization": {"no_double_quant": true}}));
    assert_eq!(quantized[0].bytes, PROJECTION_VALUES / 2 + 4 * PROJECTION_VALUES / 64);
}

#[test]
fn a_plan_that_does_not_suit_the_planners_model_is_refused() {
    let plan = plan(json!({"targets": ["q_proj"]}), usize::MAX).unwrap();
    let other_model = Outline::parse("64x32").unwrap().unwrap();
    assert!(Planner::new(&other_model, Ceiling::budget(usize::MAX)).ledger(&plan, MemoryKind::Ram).is_err());
}

#[test]
fn a_model_that_is_stored_quantized_takes_no_disk() {
    for case in ["llama-nf4", "llama-int8", "llama-mixed", "stored/checkpoint-v1"] {
        let model = Outline::open(&tightfit_testkit::fixture(case)).unwrap();
        let planner = Planner::new(&model, Ceiling::budget(usize::MAX));
        let plan = planner.plan_alone(&job_from(json!({"streaming": "on"}))).unwrap();
        assert_eq!(planner.ledger(&plan, MemoryKind::Disk).unwrap(), [], "{case}");
    }
}

#[test]
fn a_plan_has_the_peak_of_its_temporary_files() {
    let (plan, ledger) = plan_and_ledger(json!({"method": "qlora", "streaming": "on"}), MemoryKind::Disk);
    assert_eq!(Some(plan.disk_bytes), ledger.iter().map(|phase| phase.bytes).max());
    assert!(plan.disk_bytes > PROJECTION_VALUES / 2);
    let (resident, _) = plan_and_ledger(json!({"method": "qlora"}), MemoryKind::Disk);
    assert_eq!((resident.disk_bytes, resident.bytes_read_per_update), (0, 0));
}

#[test]
fn an_update_reads_a_streamed_layer_once_in_each_direction_that_reaches_it() {
    let read = |mut job: Value| {
        job["method"] = json!("lora");
        job["streaming"] = json!("on");
        plan(job, usize::MAX).unwrap().bytes_read_per_update
    };
    // The matrices are bf16, and each layer has two norms in f32.
    let layer = 2 * PROJECTION_VALUES / 16 + 2 * 4 * 2048;
    let head = 2 * EMBEDDING_VALUES;
    assert_eq!(read(json!({"batch_size": 1})), 32 * layer + head);
    assert_eq!(read(json!({"batch_size": 4, "micro_batch": 1})), 32 * layer + head);
    // Each layer's f32 input is read three times from its temporary file, and the gradient of its output once.
    let activations = 16 * 4 * (8 * 512 * 2048 * 4);
    assert_eq!(read(json!({"batch_size": 8, "checkpointing": true})), 32 * layer + head + activations);
    assert_eq!(read(json!({"layers": 4})), 20 * layer + head);
    assert_eq!(read(json!({"task": "inference"})), 16 * layer + head);
}

#[test]
fn a_head_that_is_streamed_alone_is_read_for_each_micro_batch() {
    let job = json!({"method": "lora", "batch_size": 5, "micro_batch": 2});
    let resident = plan(job.clone(), usize::MAX).unwrap();
    let tables = plan(job, resident.peak_bytes - 1).unwrap();
    assert_eq!(tables.tactics.streamed, Streamed::Tables);
    assert_eq!(tables.bytes_read_per_update, 3 * 2 * EMBEDDING_VALUES);
}

#[test]
fn temporary_files_in_ram_count_against_the_ceiling_and_steer_the_tactics() {
    let model = Outline::built_in(MODEL).unwrap();
    let plan_with = |job: &Value, budget, in_ram| {
        let planner = Planner::new(&model, Ceiling::budget(budget)).with_temporary_files_in_ram(in_ram);
        planner.plan_alone(&job_from(job.clone())).unwrap()
    };
    let streamed = json!({"method": "qlora", "streaming": "on", "batch_size": 1});
    let on_disk = plan_with(&streamed, usize::MAX, false);
    let in_ram = plan_with(&streamed, usize::MAX, true);
    assert_eq!(in_ram.components.get(Component::TemporaryFiles), on_disk.disk_bytes);
    assert_eq!(in_ram.peak_bytes, on_disk.peak_bytes + on_disk.disk_bytes);

    // Moving the layers into a file saves nothing there, so they stay, and more is recomputed.
    let job = json!({"method": "qlora", "batch_size": 1});
    let on_disk = plan_with(&job, 1_000_000_000, false);
    let in_ram = plan_with(&job, 1_000_000_000, true);
    assert_eq!(on_disk.tactics.streamed, Streamed::Everything);
    assert_eq!(in_ram.tactics.streamed, Streamed::Tables);
    assert_ne!(in_ram.verdict, Verdict::WontFit);
}
