//! Mistakes on the command line are explained, and nothing that is printed can control the user's terminal.

use crate::{Sandbox, assert_contains, assert_lacks};

const TRAIN: &str = "train model --data chats.jsonl --out out";

#[test]
fn a_size_needs_its_unit_and_a_percentage_its_range() {
    let sandbox = Sandbox::new();
    sandbox.fails("plan model --budget 4", 2, &["no unit", "4GB"]);
    assert_eq!(sandbox.json("plan model --budget 4000000000")["ceiling"]["bytes"], 4_000_000_000u64);
    sandbox.fails(&format!("{TRAIN} --eval-split 100%"), 2, &["below 100"]);
}

#[test]
fn another_tools_option_is_answered_with_ours() {
    let sandbox = Sandbox::new();
    let spellings = [("--lora-r 8", "'--rank'"), ("--lora_alpha=8", "'--alpha'"), ("--learning-rate 1", "'--lr'")];
    for (theirs, ours) in spellings {
        let message = sandbox.fails(&format!("{TRAIN} {theirs}"), 2, &["unexpected"]).stderr;
        assert_contains(&message, ours);
        assert_lacks(&message, "--lora-plus");
    }
    sandbox.write("job.toml", "lora_r = 8");
    sandbox.fails(&format!("{TRAIN} --config job.toml"), 2, &["`lora_r`", "`rank`"]);
}

#[test]
fn accuracy_that_is_left_out_has_a_reason() {
    let sandbox = Sandbox::new();
    sandbox.write("long.csv", format!("prompt,completion\nCount,{}", "1 2 3 ".repeat(20)));
    for command in ["eval model --data long.csv".into(), format!("{TRAIN} --eval-data long.csv")] {
        let printed = sandbox.run(&command).stdout;
        assert_contains(&printed, "Accuracy is not measured, as an answer has");
        assert_contains(&printed, "32");
    }
}

#[cfg(unix)]
#[test]
fn escape_codes_in_paths_errors_and_answers_are_shown_and_not_obeyed() {
    let sandbox = Sandbox::new();
    sandbox.write("a\u{1b}[2J.jsonl", r#"{"prompt": "a", "completion": "\u001b[2J\u009b"}"#);
    let commands = [
        "train model --data a\u{1b}[2J.jsonl --out \u{1b}[2J --steps 120 --lr 0.01",
        "generate \u{1b}[2J --prompt a",
        "eval model --data \u{1b}[2J.csv",
    ];
    for command in commands {
        let outcome = sandbox.run(command);
        let shown = outcome.stdout + &outcome.stderr;
        assert!(shown.contains(r"\u001b[2J"), "{shown:?}");
        assert!(!shown.contains(['\u{1b}', '\u{9b}']), "{shown:?}");
    }
    assert_eq!(sandbox.json("generate \u{1b}[2J --prompt a")["text"], "\u{1b}[2J\u{9b}");
}
