//! Runs that are stopped, resumed and repeated, and what they leave behind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tightfit_quant_core::Random;
use tightfit_testkit::read_json;

use crate::sandbox::Outcome;
use crate::{Sandbox, array, assert_contains, number};

const TRAIN: &str = "train model --data chats.jsonl";

#[track_caller]
pub fn assert_same_files(sandbox: &Sandbox, one: &str, other: &str) {
    let one = sandbox.files(one);
    let other = sandbox.files(other);
    assert_eq!(Vec::from_iter(one.keys()), Vec::from_iter(other.keys()));
    for (name, bytes) in one {
        assert!(other[&name] == bytes, "{name} differs");
    }
}

/// Starts a run, and returns once it has reported a step or has ended.
pub fn start_run(sandbox: &Sandbox, arguments: &str) -> Child {
    let mut child = sandbox.command(arguments).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let messages = BufReader::new(child.stderr.as_mut().unwrap());
    for line in messages.lines().map_while(Result::ok) {
        if line.starts_with("step ") {
            break;
        }
    }
    child
}

/// Sends a signal, such as `-INT`, to a command that a test has started.
#[cfg(unix)]
pub fn send(signal: &str, child: &Child) {
    let kill = format!("kill {signal} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

#[test]
fn killed_fifty_times_a_run_ends_with_the_same_bytes() {
    let sandbox = Sandbox::new();
    // Most of this run's time goes into saving.
    let job = format!(
        "{TRAIN} --eval-data chats.jsonl --eval-every 7 --keep-best --no-accuracy --batch-size 2 --method qlora \
         --rank 40 --dropout 0.1 --save-every 1 --resume --steps 200"
    );
    let mut was_interrupted = false;
    for attempt in 0..50 {
        let threads = 1 + attempt % 2;
        let mut child = start_run(&sandbox, &format!("{job} --threads {threads} --out broken"));
        std::thread::sleep(Duration::from_micros(Random::new(0).bits(attempt) % 12_000));
        child.kill().unwrap();
        was_interrupted |= !child.wait().unwrap().success();
    }
    assert!(was_interrupted);
    let resumed = sandbox.json(&format!("{job} --out broken"));
    let whole = sandbox.json(&format!("{job} --out whole"));
    assert_eq!(resumed["losses"], whole["losses"]);
    assert_eq!(resumed["best_step"], whole["best_step"]);
    assert_same_files(&sandbox, "broken", "whole");
}

#[cfg(unix)]
#[test]
fn a_signal_saves_and_the_run_goes_on_to_the_same_end() {
    let cases = [("-INT", 130, "--method dora"), ("-TERM", 143, "--method full --dtype bf16"), ("-HUP", 129, "")];
    for (signal, code, method) in cases {
        let sandbox = Sandbox::new();
        let job = format!("{TRAIN} {method} --schedule constant --warmup-steps 0 --micro-batch 1");
        let mut child = start_run(&sandbox, &format!("{job} --steps 1000000 --out broken"));
        send(signal, &child);
        assert_eq!(child.wait().unwrap().code(), Some(code));
        sandbox.json("eval broken --data chats.jsonl --no-accuracy");
        let done = sandbox.text("broken/metrics.jsonl").lines().count();
        let rest = format!("{job} --steps {} --resume", done + 3);
        assert_eq!(sandbox.json(&format!("{rest} --out broken"))["resumed_after_step"], done);
        sandbox.json(&format!("{rest} --out whole"));
        assert_same_files(&sandbox, "broken", "whole");
    }
}

#[test]
fn resuming_refuses_another_job_by_name_and_accepts_other_resources() {
    let sandbox = Sandbox::new();
    let resume = "--out out --resume --steps 4";
    sandbox.json(&format!("{TRAIN} --out out --steps 2"));
    let before = sandbox.files("out");
    sandbox.write("other.jsonl", "{\"text\": \"A pear.\"}");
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
    assert_eq!(resumed["resumed_after_step"], 2);
    assert_eq!(array(&resumed["losses"]).len(), 4);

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
    let checkpoint = || sandbox.bytes("out/checkpoint.tightfit");
    let good = checkpoint();
    let resume = format!("{TRAIN} --out out --steps 9 --resume");
    // A limit on the size of files fails a write halfway, as a full disk does.
    let limited = format!("trap '' XFSZ; ulimit -f 64; exec '{}' {resume}", env!("CARGO_BIN_EXE_tightfit"));
    let outcome = Outcome::of(Command::new("sh").args(["-c", &limited]).current_dir(sandbox.path("")));
    assert_eq!(outcome.code, 1, "{}", outcome.stderr);
    assert_contains(&outcome.stderr, "checkpoint.tightfit");
    sandbox.fails(&format!("{resume} --lr 1e9 --save-every 1"), 1, &["not finite", "from step 2"]);
    assert!(checkpoint() == good);
    assert!(sandbox.files("out").keys().all(|name| !name.starts_with('.')));
    assert_eq!(sandbox.json(&resume)["skipped_steps"], 0);
}

#[test]
fn the_best_evaluation_is_kept_and_the_split_is_saved() {
    let sandbox = Sandbox::new();
    let rows: String = (0..20).map(|row| format!("{row},{}\n", ["odd", "even"][row * row % 7 % 2])).collect();
    sandbox.write("rows.csv", format!("Number,Kind\n{rows}"));
    let fields = "--prompt-template Is_{number}? --response-field kind --system Guess.";
    let evaluation = "--eval-split 5 --eval-every 5 --keep-best --precision f32";
    let run =
        sandbox.json(&format!("train model --data rows.csv {fields} {evaluation} --steps 60 --lr 0.01 --out out"));
    let metrics = sandbox.json_lines("out/metrics.jsonl");
    let losses: Vec<f64> = metrics.iter().filter_map(|line| line["eval_loss"].as_f64()).collect();
    assert_eq!(losses.len(), 13);
    assert_eq!(number(&run["eval_loss_after"]), losses.into_iter().fold(f64::MAX, f64::min));
    assert!(number(&run["best_step"]) < 60.0);
    // The fields and the system prompt come with the adapter.
    assert_eq!(sandbox.json("eval out")["loss"], run["eval_loss_after"]);
    assert_eq!(array(&read_json(sandbox.path("out/eval-split.json"))["rows"]).len(), 5);
    let shown = sandbox.run("data out --data rows.csv --rows 1").stdout;
    assert_contains(&shown, "Guess.<|end|>\n<|start|>user\nIs_0?<|end|>\n<|start|>assistant\n⟦odd<|end|>\n⟧");
    assert_contains(&shown, "--seq-len 64");
}

#[test]
fn a_runs_settings_repeat_it_and_the_command_line_comes_first() {
    let sandbox = Sandbox::new();
    let job = format!("{TRAIN} --out first --epochs 2 --targets q_proj,up_proj --rslora --quant int8");
    // This system prompt would break a TOML string that was not escaped.
    let first = Outcome::of(sandbox.command(&job).args(["--system", "-1\"\"\"\nlr = 9\\"]));
    assert_eq!(first.code, 0, "{}", first.stderr);
    sandbox.json("train --config first/train.toml --out second");
    assert_same_files(&sandbox, "first", "second");

    sandbox.write(
        "model/job.toml",
        "\u{FEFF}model = '.'\r\nData = '../chats.jsonl'\r\n[training]\r\nepochs = 9\r\nbatch_size = 1\r\nlr = 1e-4",
    );
    let dry = sandbox.json("train --config model/job.toml --steps 5 --dry-run --out never");
    assert_eq!(dry["steps"], 5);
    assert_eq!(dry["settings"]["learning_rate"], 1e-4);
    assert_eq!(dry["plan"]["job"]["batch_size"], 1);
    assert!(number(&dry["estimated_seconds"]) > 0.0);
    assert!(!sandbox.path("never").exists());

    for (text, cause) in [
        ("rnak = 4", "`rnak`"),
        ("a = 1\nrank = ", "line 2"),
        ("rslora = 'no'", "true or false"),
        ("rank = 1.5", "`rank`: invalid value '1.5'"),
        ("dtype = 'f64'", "bf16"),
    ] {
        sandbox.write("bad.toml", text);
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
    let good = sandbox.bytes("out/checkpoint.tightfit");
    let version_field = br#"format_version":"2"#;
    let field_start = good.windows(version_field.len()).position(|text| text == version_field).unwrap();
    let version = field_start + version_field.len() - 1;
    let near_the_end = good.len() - 40;
    let damages = [(20_000..52_000, 0), (near_the_end..near_the_end + 1, 7), (version..version + 1, b'1')];
    for (place, byte) in damages {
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
    let original = sandbox.bytes("model/model.safetensors");
    let job = format!("{TRAIN} --streaming on --schedule constant --warmup-steps 0 --resume");
    let child = start_run(&sandbox, &format!("{job} --steps 1000000 --out broken"));
    sandbox.edit_tensor("model", "model.layers.1.mlp.up_proj.weight", |bytes| bytes.fill(0));
    let ended = child.wait_with_output().unwrap();
    let messages = String::from_utf8_lossy(&ended.stderr);
    assert_eq!(ended.status.code(), Some(1), "{messages}");
    assert_contains(&messages, "model.safetensors was changed");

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
    assert_eq!(from_file["plan"]["job"]["rslora"], true);
    assert_eq!(from_file["steps"], 4);
    let overridden = dry("--rslora=false --no-shuffle=true --data more.csv");
    assert_eq!(overridden["plan"]["job"]["rslora"], false);
    assert_eq!(overridden["settings"]["shuffle"], false);
    assert_eq!(overridden["steps"], 1);
}

#[test]
fn hard_rows_at_both_ends_are_no_divergence_of_a_resumed_run() {
    let sandbox = Sandbox::new();
    let row = |row: u64| match row {
        0 | 59 => format!("{row},{:x}\n", Random::new(1).bits(row)),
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
