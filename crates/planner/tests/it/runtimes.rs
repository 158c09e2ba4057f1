//! `cargo test -p tightfit-planner runtimes -- --nocapture` prints each error.

use serde_json::{Value, json};
use tightfit_planner::{Device, Verdict};
use tightfit_testkit::{assert_error, fixture, read_json};

use crate::{plan, plan_of, with};

fn assert_within(share: f64, cases: &[(&str, Value, u64)]) {
    let error = |(model, job, measured): &(&str, Value, u64)| {
        let plan = plan_of(model, &with(job.clone(), json!({"runtime": "pytorch"})), usize::MAX).unwrap();
        let error = plan.peak_bytes as f64 / *measured as f64 - 1.0;
        println!("{:+.1}% of {:.2} GB, in {}: {model} {job}", 100.0 * error, *measured as f64 / 1e9, plan.peak_phase);
        error
    };
    let errors: Vec<_> = cases.iter().map(error).collect();
    assert!(!errors.is_empty() && errors.iter().all(|error| error.abs() <= share), "{errors:.3?}");
}

/// A job of IBM's fms-acceleration benchmarks.
fn benchmark(method: &str, batch_size: usize, changes: Value) -> Value {
    let job = json!({"method": method, "batch_size": batch_size, "seq_len": 4096, "checkpointing": true});
    let adapters = json!({"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]});
    with(if method == "full" { job } else { with(job, adapters) }, changes)
}

const MISTRAL: &str = "Mistral-7B-v0.1";
const MIXTRAL: &str = "Mixtral-8x7B-v0.1";

/// From `scripts/benchmarks/refs/a100_80gb.csv` of foundation-model-stack/fms-acceleration, at 876e2ed6fc4e.
#[test]
fn pytorch_is_within_a_twentieth_of_peaks_on_a_real_gpu() {
    let cases = [
        (MISTRAL, benchmark("full", 4, json!({})), 72_434_837_504),
        (MISTRAL, benchmark("full", 8, json!({})), 72_435_230_720),
        (MISTRAL, benchmark("lora", 4, json!({})), 26_704_571_904),
        (MISTRAL, benchmark("qlora", 4, json!({})), 20_669_338_112),
        (MIXTRAL, benchmark("qlora", 4, json!({})), 42_794_268_160),
        (MISTRAL, benchmark("qlora", 4, json!({"no_upcast": true})), 16_373_838_336),
        (MIXTRAL, benchmark("qlora", 4, json!({"no_upcast": true})), 36_731_843_072),
    ];
    assert_within(0.05, &cases);
}

/// From the same file at 04702cc5b9f0. Those runs also return their logits in f32, which the plan does not assume.
#[test]
fn fsdp_is_near_peaks_on_two_real_gpus() {
    let sharded =
        |method, batch_size| benchmark(method, batch_size, json!({"gpus": 2, "sharding": "fsdp", "no_upcast": true}));
    let cases = [
        (MISTRAL, sharded("full", 2), 36_762_859_520),
        (MISTRAL, sharded("lora", 4), 21_433_753_600),
        (MIXTRAL, sharded("lora", 4), 64_347_637_760),
        (MISTRAL, sharded("qlora", 4), 16_587_205_120),
        (MIXTRAL, sharded("qlora", 4), 29_384_115_200),
    ];
    assert_within(0.10, &cases);
    // A known miss, which the plan's notes warn of.
    assert_within(0.25, &[("Llama-2-70b", sharded("qlora", 2), 46_524_471_808)]);
}

#[test]
fn pytorch_is_within_a_twentieth_of_its_own_tracker() {
    let rows = read_json(fixture("pytorch-tracker.json"));
    let rows = rows.as_array().unwrap().iter();
    assert_within(
        0.05,
        &Vec::from_iter(
            rows.map(|row| (row["model"].as_str().unwrap(), row["job"].clone(), row["peak_bytes"].as_u64().unwrap())),
        ),
    );
}

#[test]
fn each_stage_of_zero_shares_out_more() {
    let peak = |gpus, sharding| {
        let job = json!({"runtime": "pytorch", "method": "full", "batch_size": 1, "gpus": gpus, "sharding": sharding});
        plan_of("Llama-3.1-8B", &job, usize::MAX).unwrap().peak_bytes
    };
    let peaks = ["ddp", "zero1", "zero2", "zero3"].map(|sharding| peak(8, sharding));
    assert!(peaks.is_sorted_by(|a, b| a > b) && peaks[0] > peak(1, "ddp"), "{peaks:?}");
    assert_eq!((peak(8, "fsdp"), peak(1, "fsdp")), (peaks[3], peak(1, "ddp")));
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
    assert_eq!(plan.components.get("embeddings"), 128_256 * 2048 * (3 + 32 / 32) / 8);
    assert!(plan.notes[0].contains("unverified"));
}

#[test]
fn devices_are_found_by_their_usual_names() {
    assert_eq!(Device::find("gtx1650-4gb").unwrap().usable_bytes / 10_000_000, 349);
    assert_eq!(Device::find("RTX 3090").unwrap().name, "rtx3090-24gb");
    assert_eq!(Device::find("m3-max-48gb").unwrap().usable_bytes, 36 << 30);
    assert!(Device::all().all(|device| Device::find(&device.name).unwrap() == device));
    assert_error(Device::find("rtx3060"), &["rtx3060-8gb", "rtx3060-12gb"]);
    assert_error(Device::find("voodoo2"), &["voodoo2", "--list-devices"]);
}
