//! The order in which a falling budget gives things up, and where that ends.

use serde_json::{Value, json};
use tightfit_planner::{Ceiling, Component, Extent, Outline, Phase, Plan, Planner, Streamed, Verdict, Workload};

use crate::{MODEL, job_from, peak, plan, plan_of, with};

const LAYERS: usize = 16;
const MB: usize = 1_000_000;

/// The plans under budgets that fall from no limit, each just below the peak of the plan before, for as long as
/// they fit.
fn plans_under_falling_budgets(plan_under: impl Fn(usize) -> Plan) -> Vec<Plan> {
    let mut plans = Vec::new();
    let mut plan = plan_under(usize::MAX);
    while plan.verdict != Verdict::WontFit {
        let next = plan_under(plan.peak_bytes - 1);
        plans.push(plan);
        plan = next;
    }
    plans
}

#[test]
fn a_falling_budget_streams_weights_and_recomputes_before_it_writes_to_disk_or_changes_the_rounding() {
    let plan_under = |budget| plan(json!({"method": "qlora", "batch_size": 1}), budget).unwrap();
    let plans = plans_under_falling_budgets(plan_under);
    let in_memory = plans.iter().take_while(|plan| !plan.tactics.inputs_on_disk && !plan.tactics.streamed_adapters);
    let tactics: Vec<_> = in_memory.map(|plan| (plan.tactics.streamed, plan.tactics.recomputed_layers)).collect();
    let mut expected = vec![(Streamed::Nothing, 0), (Streamed::Tables, 0)];
    expected.extend((0..=LAYERS).map(|layers| (Streamed::Everything, layers)));
    assert_eq!(tactics, expected);
    assert_eq!(plan_under(1).peak_bytes, plans.last().unwrap().peak_bytes);

    let plans = plans_under_falling_budgets(|budget| plan(json!({"method": "qlora"}), budget).unwrap());
    let mut savings: Vec<_> = plans
        .iter()
        .map(|plan| [plan.tactics.inputs_on_disk, plan.tactics.streamed_adapters, plan.tactics.repeats_prefix])
        .collect();
    savings.dedup();
    assert_eq!(savings, [[false, false, false], [true, false, false], [true, true, false], [true, true, true]]);
    for plan in plans {
        assert_eq!(plan.tactics.layer_by_layer, plan.tactics.streamed == Streamed::Everything);
        assert_eq!(plan.shape.cached == 0, plan.tactics.repeats_prefix);
    }
}

#[test]
fn asking_for_streaming_never_takes_more_memory_for_a_larger_batch() {
    for checkpointing in [false, true] {
        let job = json!({"method": "qlora", "streaming": "on", "checkpointing": checkpointing, "dropout": 0.1});
        let one_row = peak(with(job.clone(), json!({"batch_size": 1})));
        for rows in [2, 8, 64] {
            let plan = plan(with(job.clone(), json!({"batch_size": rows})), usize::MAX).unwrap();
            assert!(plan.peak_bytes <= one_row, "{rows} rows");
            assert_eq!(plan.shape.sweep.unwrap().micro_batches, rows);
        }
    }
}

#[test]
fn without_streaming_nothing_goes_to_disk_and_full_fine_tuning_stashes_only_its_inputs() {
    let tactics = plan(json!({"method": "qlora", "streaming": "off"}), 1).unwrap().tactics;
    assert!(tactics.streamed == Streamed::Nothing && !tactics.inputs_on_disk && !tactics.streamed_adapters);
    let tactics = plan(json!({"method": "full"}), 1).unwrap().tactics;
    assert!(tactics.streamed == Streamed::Nothing && tactics.inputs_on_disk && !tactics.streamed_adapters);
}

#[test]
fn the_smallest_plan_does_not_grow_with_depth() {
    let least = |layers: usize| {
        let config = json!({
            "model_type": "llama", "vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
            "num_hidden_layers": layers, "num_attention_heads": 64, "num_key_value_heads": 8,
        });
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config.json");
        std::fs::write(&path, config.to_string()).unwrap();
        let model = Outline::read(&path).unwrap();
        let plan = Planner::new(&model, Ceiling::budget(1)).plan_alone(&job_from(json!({"method": "qlora"})));
        plan.unwrap().peak_bytes
    };
    assert!(least(80) <= least(4) + 4 * MB);
}

#[test]
fn large_models_and_long_rows_have_small_plans() {
    for (model, seq_len, megabytes) in
        [("Llama-3.1-70B", 512, 1500), ("Llama-3.1-8B", 512, 500), ("Llama-3.1-8B", 32768, 3700)]
    {
        let job = json!({"method": "qlora", "seq_len": seq_len, "threads": 16});
        assert!(plan_of(model, &job, 1).unwrap().peak_bytes <= megabytes * MB, "{model} at {seq_len}");
    }
}

/// Data in which every row has this many tokens.
pub struct EqualRows(pub usize);

impl Workload for EqualRows {
    fn most_tokens(&self, rows: usize) -> usize {
        rows * self.0
    }
}

fn plan_real(workload: &dyn Workload, job: &Value, budget: usize) -> Plan {
    let model = Outline::built_in(MODEL).unwrap();
    Planner::new(&model, Ceiling::budget(budget)).with_workload(workload).plan(&job_from(job.clone())).unwrap()
}

#[test]
fn real_rows_stay_under_the_plan_for_full_ones_and_the_micro_batch_shrinks_last() {
    let job = json!({"method": "qlora"});
    let plan_real_rows = |budget| plan_real(&EqualRows(100), &job, budget);
    for budget in (100..2500).step_by(50).map(|megabytes| megabytes * MB) {
        assert!(plan_real_rows(budget).peak_bytes <= plan(job.clone(), budget).unwrap().peak_bytes, "{budget}");
    }
    // Each micro-batch is given up only when all else has been.
    let plans = plans_under_falling_budgets(plan_real_rows);
    let mut last_with_each_micro_batch = Vec::new();
    for same_micro_batch in plans.chunk_by(|a, b| a.job.micro_batch == b.job.micro_batch) {
        let last = same_micro_batch.last().unwrap();
        assert!(last.tactics.streamed_adapters && last.tactics.inputs_on_disk);
        last_with_each_micro_batch.push((last.job.micro_batch.unwrap(), last.tactics.recomputed_layers));
    }
    assert_eq!(last_with_each_micro_batch, [4, 3, 2, 1].map(|rows| (rows, LAYERS)));
}

/// Rows of 30,000 tokens. Accuracy is measured on rows of this many.
struct Answered(usize);

impl Workload for Answered {
    fn most_tokens(&self, rows: usize) -> usize {
        rows * 30_000
    }

    fn evaluation(&self) -> Option<Extent> {
        Some(Extent::new(self.0, self.0, 0))
    }

    fn generation(&self) -> Option<usize> {
        Some(self.0)
    }
}

#[test]
fn accuracy_is_planned_for_the_real_rows_and_left_out_where_only_training_fits() {
    let job = json!({"method": "qlora", "seq_len": 30_000, "threads": 2});
    let cache = |plan: &Plan| {
        let generating = plan.phases.iter().find(|phase| phase.phase == Phase::Generate);
        generating.map(|phase| phase.components.get(Component::KvCache))
    };
    let for_tokens = |tokens: usize| Some(tokens * LAYERS * 2 * 512 * 4);
    let budget = 1900 * MB;
    assert_eq!(cache(&plan_real(&Answered(200), &job, budget)), for_tokens(200));
    assert_eq!(cache(&plan_real(&Answered(30_000), &job, 3000 * MB)), for_tokens(30_000));
    let short_of_room = plan_real(&Answered(30_000), &job, budget);
    assert_eq!((cache(&short_of_room), short_of_room.verdict), (None, Verdict::Tight));

    // Without data, the plan says how long the answered rows may be.
    let bound = plan(job, budget).unwrap();
    let longest = bound.generation_shape.unwrap().cached;
    assert_eq!((bound.peak_phase, cache(&bound)), (Phase::Step, for_tokens(longest)));
    assert!(bound.notes.iter().any(|note| note.contains(&format!("more than {longest} tokens"))));
}

/// Rows of 2,000 tokens that mostly start alike, and whose accuracy is measured.
struct Labelled;

impl Workload for Labelled {
    fn most_tokens(&self, rows: usize) -> usize {
        rows * 2000
    }

    fn prefix(&self) -> usize {
        1500
    }

    fn generation(&self) -> Option<usize> {
        Some(8000)
    }
}

#[test]
fn auto_keeps_layers_in_memory_at_the_cost_of_neither_accuracy_nor_the_prefix() {
    let job = json!({"seq_len": 8000, "threads": 2});
    for megabytes in (1000..3500).step_by(50) {
        let plan = plan_real(&Labelled, &job, megabytes * MB);
        assert!(plan.generation_shape.is_some() && !plan.tactics.repeats_prefix, "{megabytes} MB");
    }
}
