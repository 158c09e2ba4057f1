//! Runs that are stopped, resumed and repeated, and what they leave behind.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use tightfit_testkit::{copy_fixture, fixture, read_json};

use crate::{Sandbox, number};

const TRAIN: &str = "train model --data chats.jsonl";

fn files(sandbox: &Sandbox, folder: &str) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(sandbox.path(folder)).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[track_caller]
fn assert_same_files(sandbox: &Sandbox, one: &str, other: &str) {
    let (one, other) = (files(sandbox, one), files(sandbox, other));
    assert_eq!(Vec::from_iter(one.keys()), Vec::from_iter(other.keys()));
    assert_eq!(one.iter().find(|(name, bytes)| other[*name] != **bytes).map(|(name, _)| name), None);
}

/// Starts a run, and returns once it has reported a step or has ended.
fn stepping(sandbox: &Sandbox, arguments: &str) -> Child {
    let mut child = sandbox.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap()).lines().map_while(Result::ok).find(|line| line.starts_with("step "));
    child
}

#[test]
fn killed_fifty_times_a_run_ends_with_the_same_bytes() {
    let sandbox = Sandbox::new();
    // Most of this run's time goes into saving.
    let job = format!(
        "{TRAIN} --eval-data chats.jsonl --eval-every 7 --keep-best --no-accuracy --batch-size 2 --method qlora --rank 40 --dropout 0.1 --save-every 1 --resume"
    );
    let mut reached = 0;
    for kill in 0..50 {
        let mut child = stepping(&sandbox, &format!("{job} --steps 200 --threads {} --out broken", 1 + kill % 2));
        std::thread::sleep(std::time::Duration::from_micros(tightfit_quant_core::Random::new(0).bits(kill) % 12_000));
        child.kill().unwrap();
        reached += usize::from(!child.wait().unwrap().success());
    }
    let [resumed, whole] = ["broken", "whole"].map(|out| sandbox.json(&format!("{job} --steps 200 --out {out}")));
    assert!(reached > 0 && resumed["losses"] == whole["losses"] && resumed["best_step"] == whole["best_step"]);
    assert_same_files(&sandbox, "broken", "whole");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_the_run_goes_on_to_the_same_end() {
    for (signal, code, method) in [("-INT", 130, "--method dora"), ("-TERM", 143, "--method full --dtype bf16")] {
        let (sandbox, job) =
            (Sandbox::new(), format!("{TRAIN} {method} --schedule constant --warmup-steps 0 --micro-batch 1"));
        let mut child = stepping(&sandbox, &format!("{job} --steps 1000000 --out broken"));
        assert!(
            std::process::Command::new("sh")
                .args(["-c", &format!("kill {signal} {}", child.id())])
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(child.wait().unwrap().code(), Some(code));
        sandbox.json("eval broken --data chats.jsonl --no-accuracy");
        let done = fs::read_to_string(sandbox.path("broken/metrics.jsonl")).unwrap().lines().count();
        let rest = format!("{job} --steps {} --resume", done + 3);
        assert_eq!(sandbox.json(&format!("{rest} --out broken"))["resumed_after_step"], done);
        sandbox.json(&format!("{rest} --out whole"));
        assert_same_files(&sandbox, "broken", "whole");
    }
}

#[test]
fn another_run_is_refused_by_name_and_other_means_are_not() {
    let (sandbox, resume) = (Sandbox::new(), "--out out --resume --steps 4");
    sandbox.json(&format!("{TRAIN} --out out --steps 2"));
    let before = files(&sandbox, "out");
    fs::write(sandbox.path("other.jsonl"), "{\"text\": \"A pear.\"}").unwrap();
    sandbox.json("train model --data chats.jsonl --out tuned --method full --dtype bf16 --lr 0.01");
    sandbox.fails(&format!("{TRAIN} --out out"), 1, &["--resume", "--overwrite"]);
    sandbox.fails(&format!("{TRAIN} {resume} --rank 8"), 1, &["--rank was 16, and is now 8"]);
    sandbox.fails(&format!("{TRAIN} {resume} --seed 1"), 1, &["--seed"]);
    sandbox.fails(&format!("train model --data other.jsonl {resume}"), 1, &["data file"]);
    sandbox.fails(&format!("train tuned --data chats.jsonl {resume}"), 1, &["base model"]);
    sandbox.fails(&format!("{TRAIN} --out model --resume"), 1, &["not empty"]);
    assert!(files(&sandbox, "out") == before);
    let resumed = sandbox.json(&format!("{TRAIN} {resume} --micro-batch 1 --threads 3 --budget 90MB --streaming on"));
    assert_eq!((&resumed["resumed_after_step"], resumed["losses"].as_array().unwrap().len()), (&json!(2), 4));

    let checkpoint = fs::File::options().write(true).open(sandbox.path("out/checkpoint.tightfit")).unwrap();
    checkpoint.set_len(checkpoint.metadata().unwrap().len() - 9).unwrap();
    sandbox.fails(&format!("{TRAIN} {resume}"), 1, &["checkpoint.tightfit", "damaged"]);
}

#[test]
fn an_earlier_result_is_neither_lost_nor_mixed_with_a_new_one() {
    let sandbox = Sandbox::new();
    sandbox.json("train model --data chats.jsonl --out whole --method full --steps 1");
    sandbox.fails("train model --data chats.jsonl --out whole --overwrite", 1, &["holds a whole model"]);

    let run = "train model --data chats.jsonl --out out --steps 1 --no-checkpoints";
    sandbox.json(&format!("{run} --eval-split 1"));
    let before = files(&sandbox, "out");
    sandbox.fails("train model --data chats.jsonl --out out --resume", 1, &["no checkpoint", "--overwrite"]);
    assert!(files(&sandbox, "out") == before);
    sandbox.json(&format!("{run} --overwrite --eval-data out/eval-split.jsonl"));
    assert!(files(&sandbox, "out")["eval-split.jsonl"] == before["eval-split.jsonl"]);
    sandbox.json(&format!("{run} --overwrite"));
    assert!(files(&sandbox, "out").keys().all(|name| !name.starts_with("eval-split")));
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_or_a_run_that_diverges_leaves_the_checkpoint_whole() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --out out --steps 2"));
    let checkpoint = || fs::read(sandbox.path("out/checkpoint.tightfit")).unwrap();
    let (good, resume) = (checkpoint(), format!("{TRAIN} --out out --steps 9 --resume"));
    // A limit on the size of files fails a write halfway, as a full disk does.
    let limited = format!("trap '' XFSZ; ulimit -f 64; exec '{}' {resume}", env!("CARGO_BIN_EXE_tightfit"));
    let output =
        std::process::Command::new("sh").args(["-c", &limited]).current_dir(sandbox.path("")).output().unwrap();
    assert!(output.status.code() == Some(1) && String::from_utf8_lossy(&output.stderr).contains("checkpoint.tightfit"));
    sandbox.fails(&format!("{resume} --lr 1e9 --save-every 1"), 1, &["not finite", "from step 2"]);
    assert!(checkpoint() == good && files(&sandbox, "out").keys().all(|name| !name.starts_with('.')));
    assert_eq!(sandbox.json(&resume)["skipped_steps"], 0);
}

#[test]
fn the_best_evaluation_is_kept_and_the_split_is_saved() {
    let sandbox = Sandbox::new();
    let rows: String = (0..20).map(|row| format!("{row},{}\n", ["odd", "even"][row * row % 7 % 2])).collect();
    fs::write(sandbox.path("rows.csv"), format!("Number,Kind\n{rows}")).unwrap();
    let fields = "--prompt-template Is_{number}? --response-field kind --system Guess.";
    let run = sandbox.json(&format!("train model --data rows.csv {fields} --eval-split 0.25 --eval-every 5 --keep-best --steps 60 --lr 0.02 --out out"));
    let metrics = fs::read_to_string(sandbox.path("out/metrics.jsonl")).unwrap();
    let losses: Vec<f64> =
        metrics.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()["eval_loss"].as_f64()).collect();
    assert_eq!((losses.len(), number(&run["eval_loss_after"])), (13, losses.iter().copied().fold(f64::MAX, f64::min)));
    assert!(number(&run["best_step"]) < 60.0);
    // The fields and the system prompt come with the adapter.
    assert_eq!(sandbox.json("eval out --data out/eval-split.jsonl")["loss"], run["eval_loss_after"]);
    assert_eq!(read_json(sandbox.path("out/eval-split.json"))["rows"].as_array().unwrap().len(), 5);
    let shown = sandbox.run("data out --data rows.csv --rows 1").stdout;
    assert!(
        shown.contains("Guess.<|end|>\n<|start|>user\nIs_0?<|end|>\n<|start|>assistant\n⟦odd<|end|>\n⟧")
            && shown.contains("--seq-len 64"),
        "{shown}"
    );
}

#[test]
fn a_runs_settings_repeat_it_and_the_command_line_comes_first() {
    let sandbox = Sandbox::new();
    let mut command = sandbox
        .command(&format!("{TRAIN} --out first --epochs 2 --targets q_proj,up_proj --rslora --quant int8 --system"));
    assert!(command.arg("-1\"\"\"\nlr = 9\\").output().unwrap().status.success());
    sandbox.json("train --config first/train.toml --out second");
    assert_same_files(&sandbox, "first", "second");

    fs::write(
        sandbox.path("model/job.toml"),
        "\u{FEFF}model = '.'\r\nData = '../chats.jsonl'\r\n[training]\r\nepochs = 9\r\nbatch_size = 1\r\nlr = 1e-4",
    )
    .unwrap();
    let dry = sandbox.json("train --config model/job.toml --steps 5 --dry-run --out never");
    assert_eq!(
        (&dry["steps"], &dry["settings"]["learning_rate"], &dry["plan"]["job"]["batch_size"]),
        (&json!(5), &json!(1e-4), &json!(1))
    );
    assert!(number(&dry["estimated_seconds"]) > 0.0 && !sandbox.path("never").exists());
    for (text, cause) in [
        ("rnak = 4", "`rnak`"),
        ("a = 1\nrank = ", "line 2"),
        ("rslora = 'no'", "true or false"),
        ("rank = 1.5", "`rank`: invalid value '1.5'"),
        ("dtype = 'f64'", "bf16"),
    ] {
        fs::write(sandbox.path("bad.toml"), text).unwrap();
        sandbox.fails(&format!("{TRAIN} --out third --config bad.toml"), 2, &["bad.toml", cause]);
    }
}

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
