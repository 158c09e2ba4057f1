//! Runs whose inputs, adapters, gradients and moments are all in temporary files.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use tightfit_quant_core::Random;
use tightfit_testkit::read_json;

use crate::budget::{ModelSizes, named_budget, write_model};
use crate::runs::start_run;
use crate::sandbox::Outcome;
use crate::{Sandbox, assert_contains, number};

/// Rows of two slices, and adapters that are much larger than the model.
const TRAIN: &str = "train deep --data long.txt --batch-size 2 --seq-len 600 --rank 1024 --save-every 1 --threads 2";
const SAVED_FILES: [&str; 2] = ["adapter_model.safetensors", "checkpoint.tightfit"];

/// Temporary files in a folder that is really memory would save none, so the runs write to the build's folder.
fn with_deep_model() -> Sandbox {
    let sandbox = Sandbox::on_disk();
    tightfit_testkit::copy_fixture("llama", &sandbox.path("deep"));
    tightfit_testkit::copy_fixture("deep", &sandbox.path("deep"));
    sandbox.write("long.txt", "The quick brown fox jumps over the lazy dog. ".repeat(100));
    sandbox
}

/// `job`, under the smallest budget that works.
fn at_smallest_budget(sandbox: &Sandbox, job: &str) -> String {
    let refusal = sandbox.fails(&format!("{job} --out refused --budget 1MB"), 3, &["smallest budget"]);
    format!("{job} --budget {}", named_budget(&refusal.stderr))
}

#[track_caller]
fn assert_same_results(sandbox: &Sandbox, lean: (&str, &Value), free: (&str, &Value)) {
    let ((lean_folder, lean), (free_folder, free)) = (lean, free);
    assert_eq!((&lean["losses"], &lean["eval_loss_after"]), (&free["losses"], &free["eval_loss_after"]));
    let (lean_files, free_files) = (sandbox.files(lean_folder), sandbox.files(free_folder));
    assert_eq!(Vec::from_iter(lean_files.keys()), Vec::from_iter(free_files.keys()));
    for name in SAVED_FILES {
        assert!(lean_files[name] == free_files[name], "{name} differs");
    }
}

#[test]
fn everything_on_disk_gives_the_same_files_within_the_budget() {
    let sandbox = with_deep_model();
    for options in ["--method qlora --precision int8", "--method dora --dropout 0.1 --precision f32 --optimizer adamw8"]
    {
        let job = format!("{TRAIN} {options} --steps 2 --eval-split 1 --overwrite");
        let lean = sandbox.json(&format!("{} --out lean", at_smallest_budget(&sandbox, &job)));
        let tactics = &lean["plan"]["tactics"];
        for tactic in ["layer_by_layer", "streamed_adapters"] {
            assert_eq!(tactics[tactic], json!(true), "{tactics}");
        }
        assert!(number(&lean["peak_rss_bytes"]) <= number(&lean["planned_peak_bytes"]));
        assert_same_results(&sandbox, ("lean", &lean), ("free", &sandbox.json(&format!("{job} --out free"))));
    }
}

#[test]
fn killed_and_resumed_under_changing_budgets_a_run_ends_with_the_same_bytes() {
    let sandbox = with_deep_model();
    let job = format!("{TRAIN} --method qlora --steps 8 --resume");
    let lean = at_smallest_budget(&sandbox, &job);
    let mut was_interrupted = false;
    for attempt in 0..6 {
        let mut child = start_run(&sandbox, &format!("{} --out broken", if attempt == 2 { &job } else { &lean }));
        std::thread::sleep(Duration::from_millis(Random::new(0).bits(attempt) % 400));
        child.kill().unwrap();
        was_interrupted |= !child.wait().unwrap().success();
    }
    assert!(was_interrupted);
    let resumed = sandbox.json(&format!("{lean} --out broken"));
    assert_eq!(resumed["plan"]["tactics"]["streamed_adapters"], json!(true));
    assert_same_results(&sandbox, ("broken", &resumed), ("whole", &sandbox.json(&format!("{job} --out whole"))));
}

#[test]
fn a_temporary_file_that_cannot_grow_loses_nothing_and_leaves_nothing() {
    let sandbox = with_deep_model();
    let job = format!("{TRAIN} --method lora --resume");
    sandbox.json(&format!("{job} --steps 1 --out out"));
    let before = sandbox.files("out");
    let resume = format!("{} --out out", at_smallest_budget(&sandbox, &format!("{job} --steps 2")));

    // A limit on the size of files fails as a full disk does.
    let limited = format!("trap '' XFSZ; ulimit -f 1024; exec '{}' {resume}", env!("CARGO_BIN_EXE_tightfit"));
    let outcome = Outcome::of(Command::new("sh").args(["-c", &limited]).current_dir(sandbox.path("")));
    assert_eq!(outcome.code, 1, "{}", outcome.stderr);
    assert_contains(&outcome.stderr, "cannot write a temporary file in out");
    assert!(sandbox.files("out") == before);
    assert_eq!(sandbox.json(&resume)["resumed_after_step"], 1);
}

#[test]
fn eight_micro_batches_read_the_weights_as_often_as_one() {
    let sandbox = Sandbox::on_disk();
    sandbox.write("short.txt", "a b c d e f g h i j k l m n o p ".repeat(8));
    // The fixtures' layers are too few or too small to tell.
    write_model(&sandbox, ModelSizes { vocabulary: 300, hidden: 128, intermediate: 512, layers: 8 });
    // Linux adds a child's reads to those of the shell that waited for it.
    let run = |rows: usize, steps: usize| {
        let job = format!(
            "train made --data short.txt --seq-len 3 --method lora --streaming on --micro-batch 1 --batch-size {rows} \
             --steps {steps} --no-checkpoints --overwrite --out out --json"
        );
        let script = format!("'{}' {job} > result.json && grep rchar /proc/$$/io", env!("CARGO_BIN_EXE_tightfit"));
        let outcome = Outcome::of(Command::new("sh").args(["-c", &script]).current_dir(sandbox.path("")));
        let bytes = outcome.stdout.trim().strip_prefix("rchar: ").unwrap_or_else(|| panic!("{}", outcome.stderr));
        bytes.parse::<f64>().unwrap()
    };
    let per_update = |rows| (run(rows, 3) - run(rows, 1)) / 2.0;
    let one = per_update(1);
    let eight = per_update(8);
    assert!(one > 1e7 && eight <= 1.1 * one, "one micro-batch read {one} bytes, and eight {eight}");
    let planned = number(&read_json(sandbox.path("result.json"))["plan"]["bytes_read_per_update"]);
    assert!((0.7 * planned..=planned).contains(&eight), "{planned} bytes were planned, and {eight} read");
}

#[test]
fn a_run_that_gave_up_its_prefix_goes_on_without_it_under_any_budget() {
    let sandbox = with_deep_model();
    let opening = "The quick brown fox jumps over the lazy dog. ".repeat(25);
    let row = |number| json!({"prompt": format!("{opening}{number}"), "completion": "yes"}).to_string() + "\n";
    sandbox.write("alike.jsonl", (0..4).map(row).collect::<String>());
    write_model(&sandbox, ModelSizes { vocabulary: 300, hidden: 256, intermediate: 1024, layers: 2 });
    let job = "train made --data alike.jsonl --method lora --batch-size 2 --schedule constant --resume --allow-no-stop";
    let lean = at_smallest_budget(&sandbox, job);
    let whole = sandbox.json(&format!("{lean} --steps 2 --out whole"));
    assert_eq!(whole["plan"]["tactics"]["repeats_prefix"], json!(true));

    sandbox.json(&format!("{lean} --steps 1 --out broken"));
    let resumed = sandbox.json(&format!("{job} --steps 2 --out broken"));
    assert_same_results(&sandbox, ("broken", &resumed), ("whole", &whole));
}
