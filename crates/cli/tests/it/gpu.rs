//! `--device`: runs on a GPU, runs that move between devices, and machines that have no GPU.

use std::time::Duration;

use serde_json::Value;
use tightfit_testkit::{assert_close, skip_without_gpu};

use crate::runs::{assert_same_files, start_run};
use crate::{Sandbox, array, assert_contains, assert_lacks, number};

const TRAIN: &str = "train model --data chats.jsonl --lr 0.003 --schedule constant --warmup-steps 0";

/// A sandbox whose commands find this machine's drivers, if it has any.
fn with_gpu() -> Option<Sandbox> {
    let mut sandbox = Sandbox::new();
    for name in ["VK_DRIVER_FILES", "LD_LIBRARY_PATH", "MESA_SHADER_CACHE_DIR"] {
        sandbox.environment.extend(std::env::var(name).map(|value| (name, value)));
    }
    sandbox.environment.insert("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR").into());
    if array(&sandbox.json("devices")["devices"]).is_empty() {
        skip_without_gpu();
        return None;
    }
    Some(sandbox)
}

fn losses(result: &Value) -> Vec<f32> {
    array(&result["losses"]).iter().map(|loss| number(loss) as f32).collect()
}

#[test]
fn training_evaluation_and_generation_agree_with_the_cpu() {
    let Some(sandbox) = with_gpu() else { return };
    for method in ["qlora", "dora --dropout 0.1 --optimizer adamw8", "full --optimizer adamw32"] {
        let job = format!("{TRAIN} --method {method} --steps 3 --eval-data chats.jsonl --precision f32");
        let [cpu, gpu] =
            ["cpu", "gpu"].map(|device| sandbox.json(&format!("{job} --device {device} --out {device}-{method:.4}")));
        assert_close(method, &losses(&gpu), &losses(&cpu), 1e-3);
        assert!((number(&gpu["eval_loss_after"]) - number(&cpu["eval_loss_after"])).abs() < 1e-3, "{method}");
        assert_eq!((&cpu["device"], &cpu["peak_gpu_bytes"]), (&"cpu".into(), &Value::Null));
        assert!(number(&gpu["peak_gpu_bytes"]) <= number(&gpu["planned_gpu_bytes"]));
    }
    let on_both = |command: &str| {
        ["cpu", "0"].map(|device| sandbox.json(&format!("{command} --precision f32 --device {device}")))
    };
    let [cpu, gpu] = on_both("eval gpu-qlor --data chats.jsonl");
    assert!((number(&gpu["loss"]) - number(&cpu["loss"])).abs() < 1e-4);
    let [cpu, gpu] = on_both("generate gpu-qlor --prompt sky --max-tokens 12");
    assert_eq!(gpu["text"], cpu["text"]);
}

#[test]
fn preference_tuning_agrees_with_the_cpu() {
    let Some(sandbox) = with_gpu().map(crate::preference::with_pairs) else { return };
    for objective in ["dpo --micro-batch 3", "orpo --streaming on --micro-batch 1", "kto"] {
        let job = format!("{} --objective {objective} --steps 3 --precision f32", TRAIN.replace("chats", "pairs"));
        let [cpu, gpu] = ["cpu", "gpu"]
            .map(|device| sandbox.json(&format!("{job} --device {device} --out {device}-{objective:.3}")));
        assert_close(objective, &losses(&gpu), &losses(&cpu), 1e-3);
        assert!(number(&gpu["peak_gpu_bytes"]) <= number(&gpu["planned_gpu_bytes"]));
        assert_eq!(gpu["gpu_step"]["buffers"], 0);
    }
    let [cpu, gpu] =
        ["cpu", "gpu"].map(|device| sandbox.json(&format!("eval base gpu-dpo --data pairs.jsonl --device {device}")));
    assert!((number(&gpu["models"][1]["margin"]) - number(&cpu["models"][1]["margin"])).abs() < 1e-4);
}

#[test]
fn killed_and_resumed_with_other_resources_a_run_ends_with_the_same_bytes() {
    let Some(sandbox) = with_gpu() else { return };
    let job = format!("{TRAIN} --method qlora --rank 40 --dropout 0.1 --save-every 1 --resume --steps 24 --device gpu");
    let mut was_interrupted = false;
    for (pause, resources) in [(0, ""), (40, "--streaming on --checkpointing"), (90, "--checkpointing")] {
        let mut child = start_run(&sandbox, &format!("{job} {resources} --out broken"));
        std::thread::sleep(Duration::from_millis(pause));
        child.kill().unwrap();
        was_interrupted |= !child.wait().unwrap().success();
    }
    assert!(was_interrupted);
    sandbox.json(&format!("{job} --out broken"));
    sandbox.json(&format!("{job} --out whole"));
    assert_same_files(&sandbox, "broken", "whole");
}

#[test]
fn a_checkpoint_moves_between_devices() {
    let Some(sandbox) = with_gpu() else { return };
    let job = format!("{TRAIN} --method qlora --rank 40 --resume");
    let whole = sandbox.json(&format!("{job} --steps 6 --precision f32 --out whole"));
    sandbox.json(&format!("{job} --steps 2 --device gpu --out moved"));
    assert_eq!(sandbox.json(&format!("{job} --steps 4 --out moved"))["resumed_after_step"], 2);
    let moved = sandbox.json(&format!("{job} --steps 6 --device gpu --out moved"));
    assert_eq!(moved["resumed_after_step"], 4);
    assert_close("losses", &losses(&moved), &losses(&whole), 1e-3);

    sandbox.json(&format!("{job} --steps 1 --precision int8 --out rounded"));
    assert_eq!(sandbox.json(&format!("{job} --steps 2 --device gpu --out rounded"))["resumed_after_step"], 1);
}

#[test]
fn what_a_gpu_cannot_do_is_refused_with_a_remedy() {
    let Some(sandbox) = with_gpu() else { return };
    let job = format!("{TRAIN} --steps 1 --out out");
    sandbox.fails(&format!("{job} --device gpu --gpu-budget 1MB"), 3, &["--gpu-budget"]);
    sandbox.fails(&format!("{job} --device gpu --precision int8"), 2, &["--precision", "int8", "f32"]);
    sandbox.fails(&format!("{job} --device 99"), 1, &["no GPU number 99"]);
    assert!(!sandbox.path("out").exists());
}

#[test]
fn software_is_taken_only_on_request_and_with_a_warning() {
    let Some(sandbox) = with_gpu() else { return };
    let is_software = sandbox.json("devices")["devices"][0]["kind"] == "software";
    let job = format!("{TRAIN} --steps 1 --out out --overwrite");
    assert_eq!(sandbox.json(&format!("{job} --device auto"))["device"] == "cpu", is_software);
    assert_eq!(sandbox.succeeds(&format!("{job} --device gpu")).stderr.contains("in software"), is_software);
    assert_contains(&sandbox.succeeds(&job).stderr, "tightfit devices");
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_driver_gpu_is_refused_and_auto_takes_the_cpu() {
    let mut sandbox = Sandbox::new();
    sandbox.environment.insert("VK_DRIVER_FILES", "none.json".into());
    assert_contains(&sandbox.succeeds("devices").stdout, "No GPU was found");
    let job = format!("{TRAIN} --steps 1 --out out");
    sandbox.fails(&format!("{job} --device gpu"), 1, &["no GPU was found", "driver"]);
    sandbox.fails(&format!("{job} --gpu-budget 4GB"), 2, &["--gpu-budget", "--device gpu"]);
    sandbox.fails(&format!("{job} --device cuda"), 2, &["--device", "cuda"]);
    assert_eq!(sandbox.json(&format!("{job} --device auto"))["device"], "cpu");
}

#[test]
fn a_card_that_is_not_here_gets_a_plan_with_both_numbers() {
    let sandbox = Sandbox::new();
    let job = "--method qlora --rank 16 --runtime tightfit --device rtx4090-24gb --budget 64GB";
    let plan = |flags: &str, bytes: f64| {
        let plan = sandbox.json(&format!("plan {flags} {job} --gpu-budget {bytes}"));
        assert!((1e9..=bytes).contains(&number(&plan["gpu_bytes"])), "{flags}: {plan}");
        assert!(number(&plan["peak_bytes"]) > 4e8, "the driver's RAM counts");
        plan["tactics"]["streamed_to_gpu"].clone()
    };
    assert_eq!(plan("Llama-3.1-8B --seq-len 2048", 3e9), "everything");
    assert_eq!(plan("Llama-3.2-3B --seq-len 512", 3.5e9), "nothing");
    assert_eq!(plan("Llama-3.1-70B --seq-len 512", 4e9), "everything");
    assert_contains(&sandbox.succeeds(&format!("plan Llama-3.1-8B {job}")).stdout, "GPU");
    assert_lacks(&sandbox.succeeds("plan Llama-3.1-8B").stdout, "driver");
}
