use serde_json::json;
use tightfit_planner::{Ceiling, Job, Outline, Phase, Plan, Planner, Quant, Streamed, Verdict, Workload};
use tightfit_testkit::assert_error;

use crate::{peak, plan, plan_of, with};

#[test]
fn targets_and_layers_choose_the_adapters() {
    let trainable = |job| plan(job, 0).unwrap().trainable_params;
    assert_eq!(trainable(json!({"rank": 8, "targets": ["q_proj", "self_attn.v_proj"]})), 851_968);
    assert_eq!(trainable(json!({"layers": 4})), 11_272_192 / 4);
    assert_eq!(trainable(json!({"targets": ["layers.3.mlp.up_proj"]})), 16 * (2048 + 8192));
    assert_eq!(trainable(json!({"method": "dora"})), 11_272_192 + 16 * (3 * 2048 + 2 * 512 + 2 * 8192));
}

#[test]
fn patterns_may_look_ahead_and_behind_as_pefts_do() {
    let trainable = |job| plan(job, 0).unwrap().trainable_params;
    let query = 16 * (2048 + 2048);
    for target in [r"^(?!.*layers\.0\.).*q_proj$", r"(?!.*layers\.0\.).*q_proj", r"(?<!\.0\.)self_attn\.q_proj"] {
        assert_eq!(trainable(json!({"targets": [target]})), 15 * query, "{target}");
    }
    assert_eq!(trainable(json!({"targets": ["(?![kvo])._proj"]})), 16 * query);
    let all_but_the_first = json!({"targets": ["q_proj"], "rank_pattern": [[r"layers\.(?!0\.).*", 32]]});
    assert_eq!(trainable(all_but_the_first), query + 15 * 2 * query);
    assert_error(plan(json!({"targets": ["q_proj)|(v_proj"]}), 0), &["--targets", "regular expression"]);
    assert_error(plan(json!({"targets": [r"(.*)*(?=x)\1"]}), 0), &["--targets"]);
}

#[test]
fn the_callers_memory_counts_in_whatever_phase_it_names() {
    use Phase::{Backward, Evaluate, Generate, Load, Loss, Prepare, Save, Step, Update};
    const MINE: usize = 100 << 30;
    let model = Outline::built_in("Llama-3.2-1B").unwrap();
    for runtime in ["tightfit", "pytorch", "mlx"] {
        for task in ["train", "evaluate", "inference", "export"] {
            let job: Job = serde_json::from_value(json!({"runtime": runtime, "task": task})).unwrap();
            for phase in [Prepare, Load, Step, Loss, Backward, Update, Evaluate, Generate, Save] {
                let planner = Planner::new(&model, Ceiling::budget(64 << 30)).with_component("mine", MINE, Some(phase));
                let plan = planner.plan_alone(&job).unwrap();
                let found = (plan.components.get("mine"), plan.verdict);
                assert_eq!(found, (MINE, Verdict::WontFit), "{runtime}, {task}, {phase}");
                assert!(plan.phases.is_sorted_by_key(|phase| phase.phase));
            }
        }
    }
    let with_mine = |runtime: &str, phase| {
        let job = json!({"runtime": runtime, "method": "lora"});
        let planner = Planner::new(&model, Ceiling::budget(usize::MAX)).with_component("mine", MINE, Some(phase));
        (planner.plan(&serde_json::from_value(job.clone()).unwrap()).unwrap(), peak(job))
    };
    for (runtime, phase) in [("tightfit", Backward), ("pytorch", Step)] {
        let (plan, alone) = with_mine(runtime, phase);
        assert_eq!(plan.peak_bytes, alone + MINE);
    }
    assert!(with_mine("pytorch", Save).0.components.get("weights") > 1 << 30);
}

#[test]
fn a_row_may_be_a_single_input() {
    for runtime in ["tightfit", "pytorch", "mlx"] {
        let activations = |seq_len| {
            let job = json!({"runtime": runtime, "method": "lora", "seq_len": seq_len, "micro_batch": 4});
            let phases = plan_of("256x784,10x256", &job, usize::MAX).unwrap().phases;
            phases.iter().map(|phase| phase.components.get("activations")).max().unwrap()
        };
        assert!(activations(1) > 0 && activations(2) == 2 * activations(1));
        assert_eq!(plan(json!({"runtime": runtime, "seq_len": 1}), 1).unwrap().shape.longest_row, 1);
        let remedies = plan(json!({"runtime": runtime, "seq_len": 3}), 1).unwrap().remedies;
        assert!(remedies.iter().all(|remedy| !remedy.flags.contains("--seq-len")), "{remedies:?}");
    }
    assert_error(plan(json!({"seq_len": 0}), 1), &["--seq-len", "from 1"]);
}

#[test]
fn the_verdict_turns_at_three_quarters_and_at_the_ceiling() {
    let job = json!({"method": "lora", "streaming": "off", "checkpointing": true});
    let bytes = peak(job.clone());
    let roomy = (4 * bytes).div_ceil(3);
    let verdicts = [roomy, roomy - 1, bytes, bytes - 1].map(|budget| plan(job.clone(), budget).unwrap().verdict);
    assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::Tight, Verdict::WontFit]);
}

#[test]
fn auto_takes_the_most_accurate_base_that_fits_in_memory_and_says_why() {
    let cases =
        [(3000, Quant::None, "float base fits"), (1600, Quant::Int8, "a float base needs"), (900, Quant::Nf4, "INT8")];
    for (megabytes, quant, reason) in cases {
        let plan = plan(json!({}), megabytes * 1_000_000).unwrap();
        assert_eq!((plan.job.quantization.quant, plan.peak_bytes <= megabytes * 1_000_000), (Some(quant), true));
        assert!(plan.choice.unwrap().contains(reason));
    }
}

#[test]
fn a_falling_budget_streams_first_and_then_recomputes_a_layer_at_a_time() {
    let (mut budget, mut rungs) = (usize::MAX, Vec::new());
    while let Some(plan) = plan(json!({"method": "qlora"}), budget).ok().filter(|plan| plan.verdict != Verdict::WontFit)
    {
        rungs.push((plan.tactics.streamed, plan.tactics.recomputed_layers));
        budget = plan.peak_bytes - 1;
    }
    let streams = [(Streamed::Nothing, 0), (Streamed::Tables, 0)].into_iter();
    assert_eq!(rungs, Vec::from_iter(streams.chain((0..16).map(|layers| (Streamed::Everything, layers)))));
    assert_eq!(plan(json!({"method": "qlora"}), 1).unwrap().peak_bytes, budget + 1);
}

struct EqualRows(usize);

impl Workload for EqualRows {
    fn most_tokens(&self, rows: usize) -> usize {
        rows * self.0
    }
}

#[test]
fn real_rows_stay_under_the_plan_for_full_ones_and_the_micro_batch_shrinks_last() {
    let (model, job) = (Outline::built_in("Llama-3.2-1B").unwrap(), json!({"method": "qlora"}));
    let real = |budget| {
        let planner = Planner::new(&model, Ceiling::budget(budget)).with_workload(&EqualRows(100));
        planner.plan(&serde_json::from_value(job.clone()).unwrap()).unwrap()
    };
    for budget in (300..2500).step_by(50).map(|megabytes| megabytes * 1_000_000) {
        assert!(real(budget).peak_bytes <= plan(job.clone(), budget).unwrap().peak_bytes, "{budget}");
    }
    let (mut budget, mut rows) = (usize::MAX, Vec::new());
    while let Some(plan) = Some(real(budget)).filter(|plan| plan.verdict != Verdict::WontFit) {
        rows.push((plan.job.micro_batch.unwrap(), plan.tactics.recomputed_layers));
        budget = plan.peak_bytes - 1;
    }
    let last_of_each: Vec<_> = rows.chunk_by(|a, b| a.0 == b.0).map(|rungs| rungs[rungs.len() - 1]).collect();
    assert_eq!(last_of_each, [(4, 15), (3, 15), (2, 15), (1, 15)]);
}

#[test]
fn every_option_moves_the_peak() {
    let base = json!({"method": "qlora"});
    let more = [
        json!({"rank": 17}),
        json!({"optimizer": "adamw8"}),
        json!({"micro_batch": 2}),
        json!({"seq_len": 513}),
        json!({"dtype": "f32"}),
        json!({"threads": 4000}),
        json!({"method": "dora", "quantization": {"quant": "nf4"}}),
        json!({"quantization": {"quant": "int8"}}),
        json!({"quantization": {"no_double_quant": true}}),
        json!({"quantization": {"block_size": {"block": 32}}}),
    ];
    let less = [
        json!({"layers": 15}),
        json!({"targets": ["up_proj"]}),
        json!({"checkpointing": true}),
        json!({"streaming": "on"}),
    ];
    assert!(more.into_iter().all(|change| peak(with(base.clone(), change)) > peak(base.clone())));
    assert!(less.into_iter().all(|change| peak(with(base.clone(), change)) < peak(base.clone())));
}

#[test]
fn the_type_named_in_the_config_does_not_skew_a_chosen_one() {
    let job: Job = serde_json::from_value(json!({"dtype": "f16"})).unwrap();
    let peak = |dtype: &str| {
        let mut config = Outline::built_in_config("Llama-3.2-1B").unwrap().1;
        config.retain(|key, _| !key.ends_with("dtype"));
        config.insert("torch_dtype".into(), dtype.into());
        let model = Outline::from_config(&config, "config.json".as_ref()).unwrap();
        Planner::new(&model, Ceiling::budget(usize::MAX)).plan(&job).unwrap().peak_bytes
    };
    assert_eq!(peak("float32"), peak("bfloat16"));
}

#[test]
fn packing_counts_only_where_later_tensors_leave_it_no_room() {
    let packing = |model| {
        let plan = plan_of(model, &json!({"method": "qlora"}), usize::MAX).unwrap();
        plan.phases.iter().find(|phase| phase.phase == Phase::Load).unwrap().components.get("scratch")
    };
    // An untied head comes last, and is far larger than a matrix's scales in f32. Otherwise only norms follow them.
    assert_eq!(packing("Llama-3.1-8B"), 0);
    let scales = 4 * 2048 * 8192 / 64;
    assert!((scales - 3 * 4 * 2048..=scales).contains(&packing("Llama-3.2-1B")));
}

#[test]
fn a_plan_survives_json() {
    let plan = plan(json!({"runtime": "pytorch"}), 3_000_000_000).unwrap();
    assert_eq!(serde_json::from_str::<Plan>(&serde_json::to_string(&plan).unwrap()).unwrap(), plan);
}

#[test]
fn the_largest_sizes_give_a_plan_or_an_error() {
    let most = json!({"rank": 1 << 16, "batch_size": 1 << 20, "seq_len": 1 << 24});
    for model in ["100T", "DeepSeek-V3", "params:2.8e14", "16384x100000x100000", "1x200000000000000"] {
        for runtime in ["tightfit", "pytorch", "mlx"] {
            for task in ["train", "inference"] {
                match plan_of(model, &with(most.clone(), json!({"runtime": runtime, "task": task})), 1 << 40) {
                    Ok(plan) => assert!(plan.verdict == Verdict::WontFit && plan.peak_bytes > plan.params / 4096),
                    Err(error) => assert!(
                        ["large", "room", "more than", "the most is", "--rank"]
                            .iter()
                            .any(|word| error.to_string().contains(word)),
                        "{error}"
                    ),
                }
            }
        }
    }
}

#[test]
fn contradictions_and_absurd_sizes_are_refused_by_name() {
    let cases = [
        (json!({"targets": ["q_proj", "v_porj"]}), &["v_porj", "v_proj", "all-linear"][..]),
        (json!({"targets": ["proj"]}), &["\"proj\""]),
        (json!({"targets": []}), &["--targets"]),
        (json!({"method": "lora", "quantization": {"quant": "nf4"}}), &["--quant", "qlora"]),
        (json!({"method": "qlora", "quantization": {"quant": "none"}}), &["--quant", "lora"]),
        (json!({"quantization": {"block_size": {"block": 32}}}), &["--block-size", "--quant"]),
        (json!({"method": "qlora", "quantization": {"block_size": {"block": 0}}}), &["block size of 0"]),
        (json!({"micro_batch": 5, "batch_size": 4}), &["--micro-batch", "1 to 4"]),
        (json!({"layers": 17}), &["--layers", "1 to 16"]),
        (json!({"rank": usize::MAX}), &["--rank"]),
        (json!({"gpus": 2}), &["--gpus", "pytorch"]),
        (json!({"quantization": {"bits": 3}}), &["--bits", "mlx"]),
        (json!({"method": "full", "streaming": "on"}), &["--streaming", "frozen"]),
        (json!({"runtime": "pytorch", "streaming": "on"}), &["--streaming", "tightfit"]),
        (json!({"runtime": "pytorch", "quantization": {"quant": "int4"}}), &["--quant", "bitsandbytes"]),
        (json!({"runtime": "mlx", "quantization": {"quant": "nf4"}}), &["--quant", "MLX"]),
        (json!({"runtime": "mlx", "optimizer": "adamw8"}), &["--optimizer", "MLX"]),
        (json!({"alpha": -1}), &["--alpha"]),
        (json!({"batch_size": 1 << 20, "micro_batch": 1 << 20, "seq_len": 1 << 24}), &["too large"]),
    ];
    for (job, words) in cases {
        assert_error(plan(job, usize::MAX), words);
    }
}
