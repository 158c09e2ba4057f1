//! Plans for PyTorch and MLX.
//!
//! `cargo test -p tightfit-planner runtimes -- --nocapture` prints how far each plan is from its measured peak.

use serde_json::{Value, json};
use tightfit_planner::{Component, Device, Error, Outline, Plan, Planner, Verdict};
use tightfit_testkit::{assert_error, fixture, read_json};

use crate::{job_from, plan, plan_of, with};

const A100: &str = "a100-80gb";

fn plan_on(card: &str, model: &str, job: Value) -> Result<Plan, Error> {
    let job = job_from(with(job, json!({"runtime": "pytorch"})));
    Planner::new(&Outline::built_in(model).unwrap(), Device::find(card)?.ceiling()).plan(&job)
}

/// Checks that no plan is under its measured peak, or more than `share` over it.
fn assert_bounds(card: &str, share: f64, cases: &[(&str, Value, u64)]) {
    let error = |(model, job, measured): &(&str, Value, u64)| {
        let plan = plan_on(card, model, job.clone()).unwrap();
        let error = plan.peak_bytes as f64 / *measured as f64 - 1.0;
        println!("{:+.1}% of {:.2} GB, in {}: {model} {job}", 100.0 * error, *measured as f64 / 1e9, plan.peak_phase);
        error
    };
    let errors: Vec<_> = cases.iter().map(error).collect();
    assert!(!errors.is_empty() && errors.iter().all(|error| (0.0..=share).contains(error)), "{errors:.3?}");
}

/// A job of IBM's fms-acceleration benchmarks.
fn benchmark(method: &str, batch_size: usize, changes: Value) -> Value {
    let job = json!({"method": method, "batch_size": batch_size, "seq_len": 4096, "checkpointing": true});
    let adapters = json!({"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]});
    with(if method == "full" { job } else { with(job, adapters) }, changes)
}

const MISTRAL: &str = "Mistral-7B-v0.1";
const MIXTRAL: &str = "Mixtral-8x7B-v0.1";
const LLAMA: &str = "Llama-2-70b";

/// One of those jobs on two GPUs. TRL leaves out the upcast when it shards.
fn sharded(method: &str, batch_size: usize) -> Value {
    benchmark(method, batch_size, json!({"gpus": 2, "sharding": "fsdp", "no_upcast": true}))
}

/// From `scripts/benchmarks/refs/a100_80gb.csv` of foundation-model-stack/fms-acceleration, at 876e2ed6fc4e.
#[test]
fn pytorch_bounds_peaks_on_a_real_gpu() {
    let cases = [
        (MISTRAL, benchmark("full", 4, json!({})), 72_434_837_504),
        (MISTRAL, benchmark("full", 8, json!({})), 72_435_230_720),
        (MISTRAL, benchmark("lora", 4, json!({})), 26_704_571_904),
        (MISTRAL, benchmark("qlora", 4, json!({})), 20_669_338_112),
        (MIXTRAL, benchmark("qlora", 4, json!({})), 42_794_268_160),
        (MISTRAL, benchmark("qlora", 4, json!({"no_upcast": true})), 16_373_838_336),
        (MIXTRAL, benchmark("qlora", 4, json!({"no_upcast": true})), 36_731_843_072),
    ];
    assert_bounds(A100, 0.05, &cases);
}

/// From the same file at 04702cc5b9f0. Those runs also return their logits in f32, which the plan does not assume.
#[test]
fn fsdp_bounds_peaks_on_two_real_gpus() {
    let cases = [
        (MISTRAL, sharded("full", 2), 36_762_859_520),
        (MISTRAL, sharded("lora", 4), 21_433_753_600),
        (MIXTRAL, sharded("lora", 4), 64_347_637_760),
        (MISTRAL, sharded("qlora", 4), 16_587_205_120),
        (MIXTRAL, sharded("qlora", 4), 29_384_115_200),
        (LLAMA, sharded("qlora", 2), 46_524_471_808),
    ];
    assert_bounds(A100, 0.10, &cases);
}

/// From the same file at 61078abb087d, which has an earlier transformers, and each job at two batch sizes.
#[test]
fn plans_bound_a_second_round_of_those_benchmarks() {
    let no_upcast = |batch_size| benchmark("qlora", batch_size, json!({"no_upcast": true}));
    let cases = [
        (MISTRAL, benchmark("lora", 4, json!({})), 25_653_881_344),
        (MISTRAL, benchmark("lora", 8, json!({})), 36_643_613_184),
        (MISTRAL, benchmark("qlora", 4, json!({})), 20_556_796_416),
        (MISTRAL, benchmark("qlora", 8, json!({})), 36_801_860_096),
        (MIXTRAL, benchmark("qlora", 4, json!({})), 43_550_249_472),
        (MIXTRAL, benchmark("qlora", 8, json!({})), 61_492_521_984),
        (MISTRAL, no_upcast(4), 15_323_147_776),
        (MISTRAL, no_upcast(8), 26_312_879_616),
        (MIXTRAL, no_upcast(4), 36_218_023_424),
        (MIXTRAL, no_upcast(8), 47_207_755_264),
        (LLAMA, no_upcast(4), 68_126_422_016),
        (MISTRAL, sharded("full", 2), 36_225_955_840),
        (MISTRAL, sharded("full", 4), 36_226_152_448),
        (MISTRAL, sharded("lora", 2), 15_245_549_568),
        (MISTRAL, sharded("lora", 4), 22_161_170_432),
        (MIXTRAL, sharded("lora", 2), 58_196_957_184),
        (MIXTRAL, sharded("lora", 4), 65_592_615_936),
        (MISTRAL, sharded("qlora", 2), 9_525_273_600),
        (MISTRAL, sharded("qlora", 4), 16_171_410_432),
        (MIXTRAL, sharded("qlora", 2), 21_766_241_792),
        (MIXTRAL, sharded("qlora", 4), 28_882_755_584),
        (LLAMA, sharded("qlora", 2), 46_685_328_896),
    ];
    assert_bounds(A100, 0.15, &cases);
}

#[test]
fn pytorch_bounds_its_own_tracker() {
    let rows = read_json(fixture("pytorch-tracker.json"));
    for card in [None, Some("t4")] {
        let rows = rows.as_array().unwrap().iter().filter(|row| row["card"].as_str() == card);
        let cases: Vec<_> = rows
            .map(|row| (row["model"].as_str().unwrap(), row["job"].clone(), row["peak_bytes"].as_u64().unwrap()))
            .collect();
        assert_bounds(card.unwrap_or(A100), 0.05, &cases);
    }
}

#[test]
fn cards_from_before_ampere_are_planned_without_bf16_or_flash_attention() {
    let qlora = json!({"method": "qlora"});
    let modern = plan_on("rtx4060ti-16gb", "Llama-3.2-1B", qlora.clone()).unwrap();
    assert!(modern.assumptions[0].contains("bfloat16") && modern.assumptions[0].contains("flash_attention_2"));
    for card in ["gtx1080ti", "v100-16gb", "gtx1650", "gtx1660", "rtx2060-6gb", "rtx2080ti", "t4"] {
        let plan = plan_on(card, "Llama-3.2-1B", qlora.clone()).unwrap();
        let advice = format!("{:?} {:?}", plan.assumptions, plan.remedies);
        assert!(["torch.float16", "sdpa", "fp16=True"].iter().all(|word| advice.contains(word)), "{advice}");
        assert!(["bfloat16", "bf16", "flash"].iter().all(|word| !advice.contains(word)), "{advice}");
        assert!(plan.peak_bytes > modern.peak_bytes);
    }
    let full = plan_on("t4", "Llama-3.2-1B", json!({"method": "full"})).unwrap();
    assert_eq!(full.components.get(Component::Optimizer), 8 * full.params);
    assert!(plan_on("t4", "gemma-2-2b", qlora).unwrap().assumptions[0].contains("eager"));
    assert_error(plan_on("t4", "Llama-3.2-1B", json!({"dtype": "bf16"})), &["`dtype`", "Ampere"]);
}

#[test]
fn a_budget_lowers_a_devices_ceiling_but_cannot_raise_it() {
    let card = Device::find("gtx1650").unwrap().ceiling();
    assert_eq!(card.clone().with_budget(8 << 30), card);
    let lowered = card.clone().with_budget(1 << 30);
    assert_eq!(lowered.bytes, 1 << 30);
    assert_eq!(lowered.hardware_bytes, Some(card.bytes));
    assert!(lowered.predates_ampere);
}

#[test]
fn each_stage_of_zero_shares_out_more() {
    let peak = |gpus, sharding| {
        let job = json!({"runtime": "pytorch", "method": "full", "batch_size": 1, "gpus": gpus, "sharding": sharding});
        plan_of("Llama-3.1-8B", &job, usize::MAX).unwrap().peak_bytes
    };
    let peaks = ["ddp", "zero1", "zero2", "zero3"].map(|sharding| peak(8, sharding));
    assert!(peaks.is_sorted_by(|a, b| a > b) && peaks[0] > peak(1, "ddp"), "{peaks:?}");
    assert_eq!(peak(8, "fsdp"), peak(8, "zero3"));
    assert_eq!(peak(1, "fsdp"), peak(1, "ddp"));
}

#[test]
fn the_verdict_includes_the_reserve_and_the_settings_are_pythons() {
    let job = json!({"runtime": "pytorch", "method": "qlora", "optimizer": "adamw8", "micro_batch": 2, "layers": 4});
    let roomy = plan(job.clone(), usize::MAX).unwrap();
    let verdict = |budget| plan(job.clone(), budget).unwrap().verdict;
    let needed = roomy.peak_bytes + roomy.reserve_bytes;
    assert_eq!([needed - 2, needed + 2].map(verdict), [Verdict::WontFit, Verdict::Tight]);
    let settings = roomy.assumptions.join("\n");
    for words in
        ["quant_type=\"nf4\"", "prepare_model_for_kbit", "range(12, 16)", "accumulation_steps=2", "adamw_bnb_8bit"]
    {
        assert!(settings.contains(words), "{words} is not in {settings}");
    }
}

#[test]
fn mlx_has_any_bits_and_group_and_is_marked_unverified() {
    let job = json!({"runtime": "mlx", "task": "inference", "quantization": {"bits": 3, "block_size": {"block": 32}}});
    let plan = plan(job, usize::MAX).unwrap();
    assert_eq!(plan.components.get(Component::Embeddings), 128_256 * 2048 * (3 + 32 / 32) / 8);
    assert!(plan.notes[0].contains("unverified"));
}

#[test]
fn devices_are_found_by_their_usual_names() {
    assert_eq!(Device::find("gtx1650-4gb").unwrap().usable_bytes / 10_000_000, 349);
    assert_eq!(Device::find("RTX 3090").unwrap().name, "rtx3090-24gb");
    assert_eq!(Device::find("m3-max-48gb").unwrap().usable_bytes, 36 << 30);
    assert!(Device::all().all(|device| Device::find(&device.name).unwrap() == device));
    assert_error(Device::find("rtx3060"), &["rtx3060-8gb", "rtx3060-12gb"]);
    assert_error(Device::find("voodoo2"), &["voodoo2", "`list_devices`"]);
}
