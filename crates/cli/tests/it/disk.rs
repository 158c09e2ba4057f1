//! What a job asks of the disk: room for its files, and time to read them.

use serde_json::json;
use tightfit_testkit::{copy_fixture, edit_json};

use crate::{Sandbox, assert_contains, assert_lacks, number};

const HUGE_JOB: &str = "huge --data chats.jsonl --budget 1000TB";

/// A sandbox with the folder `huge`, whose model of 200 trillion parameters has everything but its weights.
fn with_huge_model() -> Sandbox {
    let sandbox = Sandbox::new();
    copy_fixture("llama", &sandbox.path("huge"));
    std::fs::remove_file(sandbox.path("huge/model.safetensors")).unwrap();
    edit_json(sandbox.path("huge/config.json"), |config| {
        config["hidden_size"] = json!(1 << 16);
        config["intermediate_size"] = json!(1 << 20);
        config["num_hidden_layers"] = json!(1000);
    });
    sandbox
}

#[test]
fn a_job_whose_temporary_files_have_no_room_is_refused_before_its_weights_are_looked_for() {
    let mut sandbox = with_huge_model();
    let job = format!("{HUGE_JOB} --quant nf4 --streaming on");
    let words = ["disk space in runs/new", "for temporary files", "for checkpoints", "is free", "--out"];
    sandbox.fails(&format!("train {job} --out runs/new --dry-run"), 3, &words);
    sandbox.fails(&format!("train {job} --out runs/new"), 3, &words);
    assert!(!sandbox.path("runs/new").exists());

    let scratch = sandbox.path("model").display().to_string();
    sandbox.environment.insert("TMPDIR", scratch.clone());
    sandbox.fails(&format!("eval {job}"), 3, &[&scratch, "for temporary files", "TMPDIR"]);
}

#[test]
fn checkpoints_and_the_output_need_room_too() {
    let sandbox = with_huge_model();
    let train = "train huge --data chats.jsonl --budget 100PB --method full --out out";
    let refused = sandbox.fails(train, 3, &["for checkpoints", "for the output", "--no-checkpoints"]);
    assert_lacks(&refused.stderr, "temporary");
    let refused = sandbox.fails(&format!("{train} --no-checkpoints"), 3, &["for the output"]);
    assert_lacks(&refused.stderr, "checkpoints");
}

#[test]
fn a_quantized_model_trains_the_same_when_it_streams_and_takes_no_disk() {
    let sandbox = Sandbox::new();
    for quant in ["nf4", "int8", "int4"] {
        sandbox.json(&format!("quantize model --out {quant} --quant {quant}"));
        let train = format!("train {quant} --data chats.jsonl --steps 3 --overwrite");
        let resident = sandbox.json(&format!("{train} --out resident"));
        let streamed = sandbox.json(&format!("{train} --out streamed --streaming on"));
        assert_eq!(streamed["losses"], resident["losses"]);
        assert!(
            sandbox.bytes("streamed/adapter_model.safetensors") == sandbox.bytes("resident/adapter_model.safetensors")
        );
        assert_eq!(streamed["plan"]["disk_bytes"], 0);
        assert!(number(&streamed["plan"]["bytes_read_per_update"]) > 0.0);
    }
}

#[test]
fn a_temporary_folder_in_ram_counts_as_memory() {
    let mounts = std::fs::read_to_string("/proc/mounts").unwrap();
    if !mounts.contains(" /dev/shm tmpfs ") {
        return eprintln!("skipped, as /dev/shm is no tmpfs here");
    }
    let in_ram = tempfile::tempdir_in("/dev/shm").unwrap();
    let folder = in_ram.path().display().to_string();
    let mut sandbox = Sandbox::new();
    sandbox.environment.insert("TMPDIR", folder.clone());

    let job = "model --quant nf4 --streaming on";
    let train = format!("train {job} --data chats.jsonl --steps 1 --out {folder}/out --overwrite");
    for command in [train.clone(), format!("generate {job} --prompt Hi --max-tokens 2")] {
        let plan = &sandbox.json(&command)["plan"];
        let last_phase = plan["phases"].as_array().unwrap().last().unwrap();
        assert!(number(&plan["disk_bytes"]) > 0.0);
        assert_eq!(last_phase["components"]["temporary_files"], plan["disk_bytes"], "{command}");
    }
    sandbox.fails(&format!("{train} --budget 1MB"), 3, &[&folder, "is in RAM", "--out", "smallest budget"]);
    sandbox.fails(&format!("eval {job} --data chats.jsonl --budget 1MB"), 3, &[&folder, "is in RAM", "TMPDIR"]);
}

#[test]
fn a_dry_run_counts_the_time_to_read_what_the_page_cache_cannot_hold() {
    let sandbox = with_huge_model();
    let dry_run = format!("train {HUGE_JOB} --method lora --rank 1 --targets q_proj --layers 1 --steps 2 --dry-run");
    let files_before = sandbox.files("huge");
    let streamed = sandbox.json(&format!("{dry_run} --streaming on"));
    let bytes = 2.0 * number(&streamed["plan"]["bytes_read_per_update"]);
    assert_eq!(number(&streamed["reading_seconds"]), bytes / number(&streamed["bytes_read_per_second"]));
    assert!(number(&streamed["estimated_seconds"]) >= number(&streamed["reading_seconds"]));
    assert_eq!(sandbox.files("huge"), files_before);

    let resident = sandbox.json(&format!("{dry_run} --streaming off"));
    assert_eq!(resident["reading_seconds"], 0.0);
    assert_contains(&sandbox.succeeds(&format!("{dry_run} --streaming on")).stdout, "which read for");
}
