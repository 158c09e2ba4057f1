//! How the settings of a job change its plan, and which jobs are refused.

use serde_json::json;
use tightfit_planner::{Ceiling, Component, Job, Outline, Phase, Plan, Planner, Quant, Streamed, Verdict};
use tightfit_testkit::assert_error;

use crate::ladder::EqualRows;
use crate::{MODEL, job_from, peak, plan, plan_of, with};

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
    assert_error(plan(json!({"targets": ["q_proj)|(v_proj"]}), 0), &["`targets`", "regular expression"]);
    assert_error(plan(json!({"targets": [r"(.*)*(?=x)\1"]}), 0), &["`targets`"]);
}

#[test]
fn a_row_may_be_a_single_input() {
    for runtime in ["tightfit", "pytorch", "mlx"] {
        let activations = |seq_len| {
            let job = json!({"runtime": runtime, "method": "lora", "seq_len": seq_len, "micro_batch": 4});
            let phases = plan_of("256x784,10x256", &job, usize::MAX).unwrap().phases;
            phases.iter().map(|phase| phase.components.get(Component::Activations)).max().unwrap()
        };
        assert!(activations(1) > 0 && activations(2) == 2 * activations(1));
        assert_eq!(plan(json!({"runtime": runtime, "seq_len": 1}), 1).unwrap().shape.longest_row, 1);
        let remedies = plan(json!({"runtime": runtime, "seq_len": 3}), 1).unwrap().remedies;
        assert!(remedies.iter().all(|remedy| !remedy.flags.contains("--seq-len")), "{remedies:?}");
    }
    assert_error(plan(json!({"seq_len": 0}), 1), &["`seq_len`", "from 1"]);
}

#[test]
fn the_verdict_turns_at_three_quarters_and_at_the_ceiling() {
    let job = json!({"method": "lora", "streaming": "off", "checkpointing": true, "batch_size": 1});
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
        assert_eq!(plan.job.quantization.quant, Some(quant));
        assert!(plan.peak_bytes <= megabytes * 1_000_000);
        assert!(plan.choice.unwrap().contains(reason));
    }
}

#[test]
fn auto_gives_up_precision_only_for_layers_in_memory_or_to_fit_at_all() {
    let mut streams_floats = false;
    for megabytes in (200..3000).step_by(70) {
        let plan_for = |job| plan(job, megabytes * 1_000_000).unwrap();
        let auto = plan_for(json!({}));
        let is_streamed = auto.tactics.streamed == Streamed::Everything;
        if auto.job.quantization.quant == Some(Quant::None) {
            streams_floats |= is_streamed && plan_for(json!({"streaming": "off"})).verdict == Verdict::WontFit;
        } else if is_streamed {
            assert_eq!(plan_for(json!({"method": "lora"})).verdict, Verdict::WontFit, "{megabytes} MB");
        }
    }
    assert!(streams_floats);
}

#[test]
fn a_planner_can_be_sent_to_another_thread() {
    const fn assert_send_and_sync<T: Send + Sync>() {}
    const _: () = assert_send_and_sync::<Planner<'static>>();

    let model = Outline::built_in(MODEL).unwrap();
    let planner = || Planner::new(&model, Ceiling::budget(1 << 30)).with_workload(&EqualRows(100));
    let job = Job::default();
    let moved = planner();
    let on_another_thread = std::thread::scope(|scope| scope.spawn(move || moved.plan(&Job::default())).join());
    assert_eq!(on_another_thread.unwrap().unwrap(), planner().plan(&job).unwrap());
}

#[test]
fn loftq_takes_no_memory_in_a_job_that_does_not_train() {
    let inference = json!({"task": "inference", "method": "qlora"});
    assert_eq!(peak(with(inference.clone(), json!({"loftq": true}))), peak(inference));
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
    let base_peak = peak(base.clone());
    for change in more {
        assert!(peak(with(base.clone(), change.clone())) > base_peak, "{change}");
    }
    for change in less {
        assert!(peak(with(base.clone(), change.clone())) < base_peak, "{change}");
    }
}

#[test]
fn the_type_named_in_the_config_does_not_skew_a_chosen_one() {
    let job = job_from(json!({"dtype": "f16"}));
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
        plan.phases.iter().find(|phase| phase.phase == Phase::Load).unwrap().components.get(Component::Scratch)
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
                    Err(error) => {
                        let reasons = ["large", "room", "more than", "the most is", "`rank`"];
                        assert!(reasons.iter().any(|reason| error.to_string().contains(reason)), "{error}");
                    }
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
        (json!({"targets": []}), &["`targets`"]),
        (json!({"method": "lora", "quantization": {"quant": "nf4"}}), &["`quant`", "qlora"]),
        (json!({"method": "qlora", "quantization": {"quant": "none"}}), &["`quant`", "lora"]),
        (json!({"quantization": {"block_size": {"block": 32}}}), &["`block_size`", "`quant`"]),
        (json!({"method": "qlora", "quantization": {"block_size": {"block": 0}}}), &["block size of 0"]),
        (json!({"micro_batch": 5, "batch_size": 4}), &["`micro_batch`", "1 to 4"]),
        (json!({"layers": 17}), &["`layers`", "1 to 16"]),
        (json!({"rank": usize::MAX}), &["`rank`"]),
        (json!({"gpus": 2}), &["`gpus`", "pytorch"]),
        (json!({"quantization": {"bits": 3}}), &["`bits`", "mlx"]),
        (json!({"method": "full", "streaming": "on"}), &["`streaming`", "frozen"]),
        (json!({"runtime": "pytorch", "streaming": "on"}), &["`streaming`", "tightfit"]),
        (json!({"runtime": "pytorch", "quantization": {"quant": "int4"}}), &["`quant`", "bitsandbytes"]),
        (json!({"runtime": "mlx", "quantization": {"quant": "nf4"}}), &["`quant`", "MLX"]),
        (json!({"runtime": "mlx", "optimizer": "adamw8"}), &["`optimizer`", "MLX"]),
        (json!({"runtime": "mlx", "dropout": 0.1}), &["`dropout`", "`runtime=tightfit`"]),
        (json!({"method": "lora", "loftq": true}), &["`loftq`", "`method=qlora`"]),
        (json!({"method": "full", "rank_pattern": [["q_proj", 4]]}), &["`rank_pattern`", "`method=full`"]),
        (json!({"alpha_pattern": [["v_porj", 4]]}), &["`alpha_pattern`", "v_porj"]),
        (json!({"quantization": {"no_double_quant": true}}), &["`no_double_quant`", "`quant`"]),
        (json!({"no_upcast": true}), &["`no_upcast`", "`runtime=pytorch`"]),
        (json!({"alpha": -1}), &["`alpha`"]),
        (json!({"batch_size": 1 << 20, "micro_batch": 1 << 20, "seq_len": 1 << 24}), &["too large"]),
    ];
    for (job, words) in cases {
        let error = plan(job, usize::MAX).unwrap_err();
        assert!(!error.to_string().contains("--"), "a flag is spelled in: {error}");
        assert_error::<(), _>(Err(error), words);
    }
}
