//! Training from start to finish: its losses, its memory, its messages and its output folder.

use std::fs;

use tightfit_testkit::{Tensors, assert_close, edit_json, fixture};

use crate::{Sandbox, array, assert_contains, number};

const TRAIN: &str = "train model --data chats.jsonl --out out";

#[test]
fn eval_gives_the_losses_of_the_python_stack() {
    let sandbox = Sandbox::new();
    let expected = Tensors::open(fixture("llama-expected.safetensors"));
    tightfit_testkit::copy_fixture("llama-adapter", &sandbox.path("peft"));
    let cases = [("full", ""), ("lora", "--adapter peft"), ("qlora", "--adapter peft --quant nf4 --no-double-quant")];
    for (run, options) in cases {
        let loss = number(&sandbox.json(&format!("eval model --data chats.jsonl {options}"))["loss"]);
        assert_close(run, &[loss as f32], &expected.floats(&format!("{run}.loss")), 1e-5);
    }
}

#[test]
fn a_run_stays_within_its_plan_and_its_adapter_evaluates_alike() {
    let int4 = "--quant int4 --symmetry zero-point --block-size 32 --checkpointing";
    for base in ["", "--method qlora", "--quant int8", int4] {
        let sandbox = Sandbox::new();
        let run = sandbox.json(&format!("{TRAIN} --eval-data chats.jsonl --steps 8 --lr 1e-2 {base}"));
        assert_eq!(array(&run["losses"]).len(), 8);
        assert!(number(&run["eval_loss_after"]) < number(&run["eval_loss_before"]) / 2.0);
        assert_eq!(sandbox.json("eval model --data chats.jsonl --adapter out")["loss"], run["eval_loss_after"]);
        if cfg!(target_os = "linux") {
            let planned = number(&run["planned_peak_bytes"]);
            let planned_without_data = number(&sandbox.json(&format!("plan model {base}"))["peak_bytes"]);
            assert!(number(&run["peak_rss_bytes"]) <= planned, "{run}");
            assert!(planned <= planned_without_data);
        }
    }
}

#[test]
fn a_full_fine_tune_is_a_model_of_its_own() {
    let sandbox = Sandbox::new();
    let run = sandbox.json(&format!("{TRAIN} --eval-data chats.jsonl --method full --steps 8 --lr 1e-2"));
    assert_eq!(run["trainable_params"], run["plan"]["params"]);
    assert_eq!(sandbox.json("eval out --data chats.jsonl")["loss"], run["eval_loss_after"]);
    let names = |folder| Tensors::open(sandbox.path(folder).join("model.safetensors")).names();
    assert_eq!(names("out"), names("model"));
    sandbox.fails("plan model --method full --rank 4", 2, &["--rank", "full"]);
    sandbox.fails("plan model --method full --quant nf4", 2, &["--quant", "full"]);
    sandbox.fails("plan model --method full --dtype f16", 2, &["--dtype"]);
    let refused =
        sandbox.fails("train model --data chats.jsonl --method full --out model --overwrite", 1, &["is an input"]);
    assert!(!refused.stderr.contains("step 1"));
}

#[test]
fn the_plan_the_settings_the_progress_and_the_peak_are_printed() {
    let outcome = Sandbox::new().run(TRAIN);
    let plan = ["3 rows", "Verdict", "batch size 4", "1 step (1.00 epochs), rate 1e-3"];
    let progress = ["step 1/1  loss", "tokens/s", "left"];
    for words in plan.into_iter().chain(progress) {
        assert_contains(&outcome.stderr, words);
    }
    assert_contains(&outcome.stdout, "planned");
    assert_contains(&outcome.stdout, "measured");
}

#[test]
fn an_existing_output_is_replaced_only_on_request() {
    let sandbox = Sandbox::new();
    sandbox.json(TRAIN);
    sandbox.write("out/notes.txt", "mine");
    let adapter = || sandbox.bytes("out/adapter_model.safetensors");
    let first = adapter();
    sandbox.fails(&format!("{TRAIN} --seed 1"), 1, &["out", "--overwrite"]);
    sandbox.fails(&format!("{TRAIN} --overwrite --budget 1MB"), 3, &["1.0 MB"]);
    assert_eq!(adapter(), first);
    sandbox.json(&format!("{TRAIN} --seed 1 --overwrite"));
    assert!(adapter() != first);
    assert!(sandbox.path("out/notes.txt").exists());
    sandbox.fails("train model --data chats.jsonl --out chats.jsonl --overwrite", 1, &["chats.jsonl is a file"]);
}

#[cfg(unix)]
#[test]
fn two_runs_cannot_share_an_output() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("out")).unwrap();
    let other_run = fs::File::open(sandbox.path("out")).unwrap();
    other_run.lock().unwrap();
    sandbox.fails(TRAIN, 1, &["another run"]);
}

#[test]
fn bad_files_get_one_message_and_leave_no_output() {
    let sandbox = Sandbox::new();
    sandbox.fails("train model --data absent.jsonl --out out", 1, &["absent.jsonl"]);
    sandbox.fails("train ./absent --data chats.jsonl --out out", 1, &["./absent does not exist"]);
    sandbox.write("bad.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n{\"prompt\": \"a\"}\n");
    sandbox.fails(&format!("{TRAIN} --eval-data bad.jsonl"), 1, &["bad.jsonl, line 2", "`completion`"]);
    fs::File::options().write(true).open(sandbox.path("model/model.safetensors")).unwrap().set_len(50_000).unwrap();
    sandbox.fails(TRAIN, 1, &["model.safetensors is cut off", "tensor `model.layers.0.", "again"]);
    edit_json(sandbox.path("model/config.json"), |config| config["model_type"] = "mamba".into());
    sandbox.fails(TRAIN, 1, &["config.json", "\"mamba\"", "llama"]);
    assert!(!sandbox.path("out").exists());
}
