//! Choices, verdicts and refusals. `tightfit-bench` holds the bytes to real allocations.

use serde_json::{Value, json};
use tightfit_planner::{Architecture, Ceiling, Error, Job, Plan, Planner, Quant, Verdict};
use tightfit_testkit::assert_error;

/// Llama 3.2 1B's sizes.
fn model(dtype: &str) -> Architecture {
    let config = json!({
        "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true, "torch_dtype": dtype,
    });
    Architecture::from_config(config.as_object().unwrap(), "config.json".as_ref()).unwrap()
}

fn plan(job: Value, budget: usize) -> Result<Plan, Error> {
    Planner::new(&model("bfloat16"), Ceiling::budget(budget)).plan(&serde_json::from_value(job).unwrap())
}

fn peak(job: Value) -> usize {
    plan(job, usize::MAX).unwrap().peak_bytes()
}

#[test]
fn counts_equal_those_of_transformers_and_peft() {
    let all = plan(json!({}), usize::MAX).unwrap();
    assert_eq!((all.params, all.trainable_params), (1_235_814_400, 11_272_192));
    assert_eq!(
        plan(json!({"rank": 8, "targets": ["q_proj", "self_attn.v_proj"]}), 0).unwrap().trainable_params,
        851_968
    );
    assert_eq!(plan(json!({"layers": 4}), 0).unwrap().trainable_params, 11_272_192 / 4);
}

#[test]
fn the_verdict_turns_at_three_quarters_and_at_the_ceiling() {
    let (job, bytes) = (json!({"method": "lora"}), peak(json!({})));
    let roomy = (4 * bytes).div_ceil(3);
    let verdicts = [roomy, roomy - 1, bytes, bytes - 1].map(|budget| plan(job.clone(), budget).unwrap().verdict);
    assert_eq!(verdicts, [Verdict::Fits, Verdict::Tight, Verdict::Tight, Verdict::WontFit]);
}

#[test]
fn auto_takes_the_most_accurate_base_that_fits() {
    for (name, quant) in [("none", Quant::None), ("int8", Quant::Int8), ("nf4", Quant::Nf4)] {
        let budget = peak(json!({"quantization": {"quant": name}}));
        assert_eq!(plan(json!({}), budget).unwrap().recipe.job.quantization.quant, Some(quant));
    }
}

#[test]
fn the_type_named_in_the_config_does_not_skew_a_chosen_one() {
    let job: Job = serde_json::from_value(json!({"dtype": "f16"})).unwrap();
    let peak = |dtype| Planner::new(&model(dtype), Ceiling::budget(usize::MAX)).plan(&job).unwrap().peak_bytes();
    assert_eq!(peak("float32"), peak("bfloat16"));
}

#[test]
fn remedies_state_the_peak_that_their_flags_give() {
    let remedies = plan(json!({"method": "lora", "micro_batch": 4}), 1_500_000_000).unwrap().remedies;
    assert_eq!((remedies[0].flags.as_str(), remedies[0].peak_bytes), ("--micro-batch 1", peak(json!({}))));
    let together = remedies.last().unwrap();
    assert_eq!(together.flags, "--micro-batch 1 --checkpointing --method qlora --quant nf4");
    assert_eq!(together.peak_bytes, peak(json!({"checkpointing": true, "method": "qlora"})));
    assert_eq!(together.verdict, Verdict::Tight);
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
        (json!({"micro_batch": 5}), &["--micro-batch", "1 to 4"]),
        (json!({"layers": 17}), &["--layers", "1 to 16"]),
        (json!({"rank": usize::MAX}), &["--rank"]),
        (json!({"alpha": -1}), &["--alpha"]),
        (json!({"batch_size": 1 << 20, "micro_batch": 1 << 20, "seq_len": 1 << 24}), &["tokens in a micro-batch"]),
    ];
    for (job, words) in cases {
        assert_error(plan(job, usize::MAX), words);
    }
}
