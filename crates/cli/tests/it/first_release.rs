//! Files that the first release stored still open, and its runs go on as they began.

use std::fs;

use serde_json::Value;
use tightfit_testkit::{assert_close, copy_fixture, edit_json, fixture};

use crate::{Sandbox, array, number};

const JOB: &str =
    "--rank 2 --targets q_proj --lr 0.01 --schedule constant --warmup-steps 0 --no-accuracy --out out --resume";

#[track_caller]
fn assert_same_loss(actual: &Value, expected: &Value) {
    assert_close("the loss", &[number(actual) as f32], &[number(expected) as f32], 1e-4);
}

#[test]
fn an_adapter_gives_its_recorded_loss_and_can_be_prompted_and_exported() {
    let sandbox = Sandbox::new();
    copy_fixture("stored/run-v1", &sandbox.path("out"));
    // That release recorded an absolute path, which a fixture cannot hold.
    let base = sandbox.path("model").display().to_string();
    edit_json(sandbox.path("out/tightfit.json"), |record| record["base_model"] = base.into());

    // This loss needs the base in NF4 and the run's system prompt, which only `tightfit.json` tells.
    let recorded = sandbox.json_lines("out/metrics.jsonl").pop().unwrap();
    assert_same_loss(&sandbox.json("eval out --data chats.jsonl --no-accuracy")["loss"], &recorded["eval_loss"]);
    sandbox.json("export out --out merged");
    assert_same_loss(&sandbox.json("eval merged --data chats.jsonl --no-accuracy")["loss"], &recorded["eval_loss"]);

    let prompt =
        |model| sandbox.json(&format!("generate {model} --prompt a --max-tokens 1"))["prompt_token_ids"].take();
    assert_eq!(prompt("out"), prompt("merged"));
    assert_ne!(prompt("out"), prompt("model"));
}

#[test]
fn a_model_in_our_quantized_layout_trains_as_its_original_does() {
    let sandbox = Sandbox::new();
    copy_fixture("llama-biased", &sandbox.path("original"));
    // The stored folder has no tokenizer, so it takes that of the `model` fixture, which has the same vocabulary.
    copy_fixture("stored/checkpoint-v1", &sandbox.path("model"));
    let job = "--data chats.jsonl --eval-data chats.jsonl --steps 2 --no-accuracy";
    let stored = sandbox.json(&format!("train model {job} --out on-stored"));
    let original = sandbox.json(&format!("train original --quant int4 --symmetry zero-point {job} --out on-original"));
    for key in ["eval_loss_before", "eval_loss_after"] {
        assert_same_loss(&stored[key], &original[key]);
    }
}

#[test]
fn a_run_that_the_first_format_stored_goes_on() {
    let sandbox = Sandbox::new();
    copy_fixture("stored/run-v1", &sandbox.path("out"));
    fs::copy(fixture("stored/run-v1/train.toml"), sandbox.path("train.toml")).unwrap();
    let stored = sandbox.json("eval model --adapter out --data chats.jsonl --no-accuracy");
    let resumed = sandbox.json("train --config train.toml --out out --resume");
    assert_eq!(resumed["resumed_after_step"], 3);
    assert_eq!(resumed["eval_loss_after"], stored["loss"]);
    let longer = sandbox.json("train --config train.toml --out out --resume --steps 6");
    let fresh = sandbox.json("train --config train.toml --out fresh --steps 6");
    assert!((number(&longer["eval_loss_after"]) - number(&fresh["eval_loss_after"])).abs() < 1e-3);
}

#[test]
fn a_run_keeps_cut_rows_windows_1252_special_tokens_and_its_evaluation_rows() {
    let sandbox = Sandbox::new();
    let shared = b"prompt,completion\nDessert?,Cr\xE8me br\xFBl\xE9e\n";
    sandbox.write("rows.csv", [&shared[..], b"Tag?,a<|end|>b\nCount,", &b"1 2 3 ".repeat(120), b"\n"].concat());
    sandbox.write("test.csv", [&shared[..], b"Fruit?,A pear\n"].concat());
    sandbox.write("other.csv", "prompt,completion\nSky?,Blue");
    copy_fixture("stored/run-v1-defaults", &sandbox.path("out"));
    // Without this file, the run can go on only if the data gives exactly the tokens that it gave then.
    fs::remove_file(sandbox.path("out/train.toml")).unwrap();
    let job = format!("train model --data rows.csv --skip-bad-rows --eval-every 1 --keep-best {JOB}");
    sandbox.fails(&format!("{job} --eval-data other.csv --steps 3"), 1, &["evaluation data has changed"]);
    // The first command saves a checkpoint in today's format, and the second resumes from that.
    sandbox.json(&format!("{job} --eval-data test.csv --steps 3"));
    let run = sandbox.json(&format!("{job} --eval-data test.csv --steps 4"));

    // These are the losses that the first release gives when it resumes this run itself.
    let losses: Vec<f32> = array(&run["losses"]).iter().map(|loss| number(loss) as f32).collect();
    assert_close("losses", &losses, &[5.500808, 5.452135, 5.364298, 5.241108], 1e-4);
    assert_same_loss(&run["eval_loss_before"], &6.344416.into());
    assert_same_loss(&run["eval_loss_after"], &6.202051.into());
}

#[test]
fn a_run_goes_on_with_rows_that_were_misread_but_not_with_another_file() {
    let sandbox = Sandbox::new();
    let row =
        |n: usize| format!(r#"{{"instruction": "And {n} + 1?", "output": "{}", "history": [["1 + 1?", "2"]]}}"#, n + 1);
    let rows = Vec::from_iter((0..6).map(row)).join("\n");
    sandbox.write("history.jsonl", &rows);
    sandbox.write("other.jsonl", rows.replace("And", "Or"));
    copy_fixture("stored/run-v1-history", &sandbox.path("out"));
    // The settings must be newer than the data, and some systems keep a file's time when they copy it.
    sandbox.write("out/train.toml", sandbox.text("out/train.toml"));
    assert_eq!(sandbox.json("eval out")["rows"], 2);
    // The numbers in `eval-split.json` lead to the rows that the release copied into `eval-split.jsonl`.
    sandbox.json("eval out --data history.jsonl --held-out --save-rows held.jsonl");
    assert_eq!(sandbox.json_lines("held.jsonl"), sandbox.json_lines("out/eval-split.jsonl"));

    let job = format!("train model --eval-split 2 --steps 3 {JOB}");
    sandbox.fails(&format!("{job} --data other.jsonl"), 1, &["data file"]);
    sandbox.fails(&format!("{job} --data history.jsonl --system Hi"), 1, &["data file"]);
    assert_eq!(sandbox.json(&format!("{job} --data history.jsonl"))["resumed_after_step"], 2);
}

#[test]
fn runs_of_dora_and_of_full_fine_tuning_go_on_with_their_compressed_moments() {
    // These are the losses that the first release gives when it resumes each run itself after step 2. The last depends
    // on the stored moments.
    let runs = [
        (
            "stored/run-v1-dora",
            "--method dora --quant nf4 --rank 48 --targets down_proj --layers 1",
            [6.254008, 5.985733, 5.52909, 4.894096],
        ),
        ("stored/run-v1-full", "--method full --dtype bf16", [6.273028, 3.609272, 2.072124, 1.010216]),
    ];
    for (stored, method, expected) in runs {
        let sandbox = Sandbox::new();
        copy_fixture(stored, &sandbox.path("out"));
        let schedule = "--lr 0.01 --schedule constant --warmup-steps 0 --steps 4";
        let run = sandbox.json(&format!("train model --data chats.jsonl {method} {schedule} --out out --resume"));
        assert_eq!(run["resumed_after_step"], 2);
        let losses: Vec<f32> = array(&run["losses"]).iter().map(|loss| number(loss) as f32).collect();
        assert_close(stored, &losses, &expected, 1e-4);
    }
}
