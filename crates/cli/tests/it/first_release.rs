//! Runs that the first release stored go on as they began.

use std::fs;

use serde_json::json;
use tightfit_testkit::{assert_close, copy_fixture, fixture};

use crate::{Sandbox, number};

const JOB: &str =
    "--rank 2 --targets q_proj --lr 0.01 --schedule constant --warmup-steps 0 --no-accuracy --out out --resume";

#[test]
fn a_run_that_the_first_format_stored_goes_on() {
    let sandbox = Sandbox::new();
    copy_fixture("stored/run-v1", &sandbox.path("out"));
    fs::copy(fixture("stored/run-v1/train.toml"), sandbox.path("train.toml")).unwrap();
    let stored = sandbox.json("eval model --adapter out --data chats.jsonl --no-accuracy");
    let resumed = sandbox.json("train --config train.toml --out out --resume");
    assert_eq!((&resumed["resumed_after_step"], &resumed["eval_loss_after"]), (&json!(3), &stored["loss"]));
    let longer = sandbox.json("train --config train.toml --out out --resume --steps 6");
    let fresh = sandbox.json("train --config train.toml --out fresh --steps 6");
    assert!((number(&longer["eval_loss_after"]) - number(&fresh["eval_loss_after"])).abs() < 1e-3);
}

#[test]
fn it_keeps_cut_rows_windows_1252_special_tokens_and_its_evaluation_rows() {
    let sandbox = Sandbox::new();
    let shared = b"prompt,completion\nDessert?,Cr\xE8me br\xFBl\xE9e\n";
    sandbox.write("rows.csv", [&shared[..], b"Tag?,a<|end|>b\nCount,", &b"1 2 3 ".repeat(120), b"\n"].concat());
    sandbox.write("test.csv", [&shared[..], b"Fruit?,A pear\n"].concat());
    sandbox.write("other.csv", "prompt,completion\nSky?,Blue");
    copy_fixture("stored/run-v1-defaults", &sandbox.path("out"));
    // So that only the same tokens let it go on.
    fs::remove_file(sandbox.path("out/train.toml")).unwrap();
    let job = format!("train model --data rows.csv --skip-bad-rows --eval-every 1 --keep-best {JOB}");
    sandbox.fails(&format!("{job} --eval-data other.csv --steps 3"), 1, &["evaluation data has changed"]);
    // The second resumes from the new format.
    sandbox.json(&format!("{job} --eval-data test.csv --steps 3"));
    let run = sandbox.json(&format!("{job} --eval-data test.csv --steps 4"));

    // What that release gives when it goes on itself.
    let expected = [5.500808, 5.452135, 5.364298, 5.241108, 6.344416, 6.202051];
    let losses = run["losses"].as_array().unwrap().iter().chain([&run["eval_loss_before"], &run["eval_loss_after"]]);
    assert_close("losses", &Vec::from_iter(losses.map(|loss| number(loss) as f32)), &expected, 1e-4);
}

#[test]
fn it_goes_on_with_rows_that_were_misread_but_not_with_another_file() {
    let sandbox = Sandbox::new();
    let row =
        |n: usize| format!(r#"{{"instruction": "And {n} + 1?", "output": "{}", "history": [["1 + 1?", "2"]]}}"#, n + 1);
    let rows = Vec::from_iter((0..6).map(row)).join("\n");
    sandbox.write("history.jsonl", &rows);
    sandbox.write("other.jsonl", rows.replace("And", "Or"));
    copy_fixture("stored/run-v1-history", &sandbox.path("out"));
    // Some systems copy a file's time with it.
    sandbox.write("out/train.toml", sandbox.text("out/train.toml"));
    assert_eq!(sandbox.json("eval out")["rows"], 2);

    let job = format!("train model --eval-split 2 --steps 3 {JOB}");
    sandbox.fails(&format!("{job} --data other.jsonl"), 1, &["data file"]);
    sandbox.fails(&format!("{job} --data history.jsonl --system Hi"), 1, &["data file"]);
    assert_eq!(sandbox.json(&format!("{job} --data history.jsonl"))["resumed_after_step"], 2);
}
