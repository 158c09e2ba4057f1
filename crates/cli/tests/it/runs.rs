//! Runs that are stopped, resumed and repeated, and what they leave behind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};
use tightfit_testkit::read_json;

use crate::{Sandbox, number};

const TRAIN: &str = "train model --data chats.jsonl";

#[track_caller]
fn assert_same_files(sandbox: &Sandbox, one: &str, other: &str) {
    let (one, other) = (sandbox.files(one), sandbox.files(other));
    assert_eq!(Vec::from_iter(one.keys()), Vec::from_iter(other.keys()));
    assert_eq!(one.iter().find(|(name, bytes)| other[*name] != **bytes).map(|(name, _)| name), None);
}

/// Starts a run, and returns once it has reported a step or has ended.
fn stepping(sandbox: &Sandbox, arguments: &str) -> Child {
    let mut child = sandbox.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(child.stderr.as_mut().unwrap()).lines().map_while(Result::ok).find(|line| line.starts_with("step "));
    child
}

#[cfg(unix)]
pub fn send(signal: &str, child: &Child) {
    let kill = format!("kill {signal} {}", child.id());
    assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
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
    for (signal, code, method) in
        [("-INT", 130, "--method dora"), ("-TERM", 143, "--method full --dtype bf16"), ("-HUP", 129, "")]
    {
        let (sandbox, job) =
            (Sandbox::new(), format!("{TRAIN} {method} --schedule constant --warmup-steps 0 --micro-batch 1"));
        let mut child = stepping(&sandbox, &format!("{job} --steps 1000000 --out broken"));
        send(signal, &child);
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
    let before = sandbox.files("out");
    fs::write(sandbox.path("other.jsonl"), "{\"text\": \"A pear.\"}").unwrap();
    sandbox.json("train model --data chats.jsonl --out tuned --method full --dtype bf16 --lr 0.01");
    sandbox.fails(&format!("{TRAIN} --out out"), 1, &["--resume", "--overwrite"]);
    sandbox.fails(&format!("{TRAIN} {resume} --rank 8"), 1, &["--rank was 16, and is now 8"]);
    sandbox.fails(&format!("{TRAIN} {resume} --seed 1"), 1, &["--seed"]);
    sandbox.fails(&format!("train model --data other.jsonl {resume}"), 1, &["data file"]);
    sandbox.fails(&format!("train tuned --data chats.jsonl {resume}"), 1, &["base model"]);
    sandbox.fails(&format!("{TRAIN} --out tuned --resume"), 1, &["holds a whole model"]);
    sandbox.write("notes/mine.txt", "mine");
    sandbox.fails(&format!("{TRAIN} --out notes --resume"), 1, &["not empty"]);
    assert!(sandbox.files("out") == before);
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
    let before = sandbox.files("out");
    sandbox.fails("train model --data chats.jsonl --out out --resume", 1, &["no checkpoint", "--overwrite"]);
    assert!(sandbox.files("out") == before);
    // The first release left this file in the folder, and users go on to train on it.
    sandbox.write("out/eval-split.jsonl", sandbox.text("chats.jsonl"));
    sandbox.json("train model --data out/eval-split.jsonl --eval-split 1 --out out --steps 1 --overwrite");
    assert_eq!(sandbox.text("out/eval-split.jsonl"), sandbox.text("chats.jsonl"));
    sandbox.json(&format!("{run} --overwrite"));
    assert!(sandbox.files("out").keys().all(|name| !name.starts_with("eval-split")));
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
    assert!(checkpoint() == good && sandbox.files("out").keys().all(|name| !name.starts_with('.')));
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
    assert_eq!(sandbox.json("eval out")["loss"], run["eval_loss_after"]);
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
fn ruined_weights_replace_nothing_and_are_no_success() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --out out --steps 20 --lr 0.02"));
    let kept = || {
        let mut files = sandbox.files("out");
        files.remove("metrics.jsonl");
        files
    };
    let good = kept();
    for more in ["--steps 22 --lr 1e9", "--steps 21 --lr 1e9", "--steps 26 --lr 2e4 --save-every 1"] {
        sandbox.fails(&format!("{TRAIN} --out out --resume {more}"), 1, &["--lr", "from step 20"]);
        assert!(kept() == good, "{more}");
    }
    sandbox.fails("train out --data chats.jsonl --out fresh --steps 6 --lr 2", 1, &["diverged", "has risen", "--lr"]);
    sandbox.fails(&format!("{TRAIN} --out fresh --overwrite --steps 6 --lr 2e4"), 1, &["diverged", "at random"]);
    assert!(!sandbox.path("fresh/adapter_model.safetensors").exists());
}

#[test]
fn the_best_loss_is_not_compared_with_one_on_other_rows() {
    let sandbox = Sandbox::new();
    sandbox.write("one.csv", "prompt,completion\nFruit?,A pear");
    sandbox.write("other.csv", format!("prompt,completion\nSky?,{}", "1 2 3 ".repeat(100)));
    let job = format!("{TRAIN} --out out --resume --no-accuracy --eval-every 1");
    sandbox.json(&format!("{job} --keep-best --eval-data one.csv --steps 2"));
    let before = sandbox.files("out");
    sandbox.fails(
        &format!("{job} --keep-best --eval-data other.csv --steps 4"),
        1,
        &["--keep-best", "evaluation data"],
    );
    assert!(sandbox.files("out") == before);
    let resumed = sandbox.json(&format!("{job} --eval-data other.csv --steps 4"));
    assert_eq!(resumed["eval_loss_before"], sandbox.json("eval model --data other.csv")["loss"]);
}

#[test]
fn a_checkpoint_or_a_base_with_changed_bytes_does_not_resume() {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("{TRAIN} --out out --steps 2"));
    let resume = format!("{TRAIN} --out out --steps 4 --resume");
    let good = fs::read(sandbox.path("out/checkpoint.tightfit")).unwrap();
    let version = good.windows(19).position(|text| text == br#"format_version":"2""#).unwrap() + 17;
    for (place, byte) in [(20_000..52_000, 0), (good.len() - 40..good.len() - 39, 7), (version..version + 1, b'1')] {
        let mut damaged = good.clone();
        damaged[place].fill(byte);
        sandbox.write("out/checkpoint.tightfit", damaged);
        sandbox.fails(&resume, 1, &["checkpoint.tightfit", "damaged"]);
    }
    sandbox.write("out/checkpoint.tightfit", good);
    sandbox.edit_tensor("model", "model.layers.1.mlp.up_proj.weight", |bytes| bytes[..64].fill(0));
    sandbox.fails(&resume, 1, &["base model has changed"]);
}

#[test]
fn weights_that_are_copied_over_stop_a_streamed_run_and_its_work_is_kept() {
    let sandbox = Sandbox::new();
    let original = fs::read(sandbox.path("model/model.safetensors")).unwrap();
    let job = format!("{TRAIN} --streaming on --schedule constant --warmup-steps 0 --resume");
    let child = stepping(&sandbox, &format!("{job} --steps 1000000 --out broken"));
    sandbox.edit_tensor("model", "model.layers.1.mlp.up_proj.weight", |bytes| bytes.fill(0));
    let ended = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(1) && said.contains("model.safetensors was changed"), "{said}");

    sandbox.write("model/model.safetensors", original);
    let steps = sandbox.text("broken/metrics.jsonl").lines().count() + 2;
    for out in ["broken", "whole"] {
        sandbox.json(&format!("{job} --steps {steps} --out {out}"));
    }
    assert_same_files(&sandbox, "broken", "whole");
}

#[test]
fn a_flag_in_a_file_can_be_turned_off_and_lists_repeat_their_option() {
    let sandbox = Sandbox::new();
    sandbox.write("more.csv", "prompt,completion\nFruit?,A pear");
    sandbox.write("job.toml", "model = 'model'\ndata = ['chats.jsonl', 'more.csv']\nrslora = true\nbatch-size = 1");
    let dry = |flags| sandbox.json(&format!("train --config job.toml --dry-run {flags}"));
    let from_file = dry("");
    assert_eq!((&from_file["plan"]["job"]["rslora"], &from_file["steps"]), (&json!(true), &json!(4)));
    let overridden = dry("--rslora=false --no-shuffle=true --data more.csv");
    assert_eq!(overridden["plan"]["job"]["rslora"], false);
    assert_eq!((&overridden["settings"]["shuffle"], &overridden["steps"]), (&json!(false), &json!(1)));
}

#[test]
fn hard_rows_at_both_ends_are_no_divergence_of_a_resumed_run() {
    let sandbox = Sandbox::new();
    let row = |row: u64| match row {
        0 | 59 => format!("{row},{:x}\n", tightfit_quant_core::Random::new(1).bits(row)),
        _ => "Sky?,Blue\n".into(),
    };
    sandbox.write("rows.csv", format!("prompt,completion\n{}", String::from_iter((0..60).map(row))));
    let job =
        "train model --data rows.csv --batch-size 1 --lr 3e-3 --schedule constant --no-shuffle --out out --resume";
    for steps in [40, 60, 60] {
        let losses = sandbox.json(&format!("{job} --steps {steps}"))["losses"].clone();
        assert!(number(&losses[0]) > number(&losses[39]) + 2.0, "{losses}");
    }
}

#[test]
fn a_run_inside_its_data_folder_resumes_and_keeps_the_users_files() {
    let sandbox = Sandbox::new();
    sandbox.write("set/chats.jsonl", sandbox.text("chats.jsonl"));
    sandbox.json("train model --data set --out set/out --steps 1");
    sandbox.write("set/out/vocab.json", "{}");
    assert_eq!(sandbox.json("train model --data set --out set/out --steps 2 --resume")["resumed_after_step"], 1);
    assert_eq!(sandbox.text("set/out/vocab.json"), "{}");
}
