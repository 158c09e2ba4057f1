//! Data files, as the command reads them.

use serde_json::json;

use crate::{Sandbox, assert_contains, number};

/// A sandbox with the file `name`, which has one row for each of these lengths of an answer.
pub fn with_answers(name: &str, words: &[usize]) -> Sandbox {
    let sandbox = Sandbox::new();
    let row = |&words: &usize| json!({"question": "q", "answer": "pear ".repeat(words)}).to_string() + "\n";
    sandbox.write(name, words.iter().map(row).collect::<String>());
    sandbox
}

#[test]
fn data_keeps_rows_whole_and_reports_those_beyond_the_context() {
    let sandbox = with_answers("a.jsonl", &[1, 600, 3000]);
    let whole = sandbox.json("data model --data a.jsonl");
    assert_eq!(whole["rows"], 3);
    assert_eq!(whole["truncated_rows"], 0);
    assert_eq!(whole["overlong_rows"], 1);
    assert!(number(&whole["longest_length"]) > 3000.0);
    assert!(number(&whole["tokens"]) > 3600.0);
    assert_contains(&sandbox.run("data model --data a.jsonl").stderr, "--seq-len 2048 fits, and would cut 1 row\n");
    assert_contains(&sandbox.run("data model --data a.jsonl --seq-len 2048").stderr, "1 row was cut to 2048 tokens");
}

#[test]
fn another_encoding_is_refused_until_it_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("a.csv", b"question,answer\n\xC0\xE6,pear\n");
    for command in ["data model", "generate model --max-tokens 1 --out out.jsonl"] {
        sandbox.fails(&format!("{command} --data a.csv"), 1, &["a.csv, line 2", "--encoding"]);
        sandbox.fails(&format!("{command} --data a.csv --encoding none"), 2, &["--encoding"]);
        sandbox.json(&format!("{command} --data a.csv --encoding gbk"));
    }
    assert!(sandbox.text("out.jsonl").contains("\"梨\""));
}

#[test]
fn a_folder_trains_and_evaluates_and_its_test_split_is_left_alone() {
    let sandbox = Sandbox::new();
    for split in ["train", "valid"] {
        sandbox.write(&format!("set/{split}.csv"), format!("text\nA row to {split} on\n"));
    }
    sandbox.write("set/test.jsonl", "This would be refused");
    let run = sandbox.json("train model --data set --out out --steps 1");
    assert_eq!(run["eval_loss_after"], sandbox.json("eval out --data set/valid.csv")["loss"]);
    assert_eq!(sandbox.json("data model --data set --data set/valid.csv")["rows"], 2);
}

#[test]
fn rows_are_written_out_with_their_numbers_as_they_were() {
    let sandbox = Sandbox::new();
    let row = |number| format!(r#"{{"question":"q{number}","answer":1.10,"id":15511210043330985984000000}}"#) + "\n";
    sandbox.write("a.jsonl", (0..4).map(row).collect::<String>());
    sandbox.json("train model --data a.jsonl --out out --steps 1 --eval-split 1 --no-accuracy");
    sandbox.json("eval out --save-rows held.jsonl --no-accuracy");
    sandbox.json("generate model --data a.jsonl --max-tokens 1 --out answers.csv");
    assert!((0..4).map(row).any(|row| row == sandbox.text("held.jsonl")));
    assert!(sandbox.text("answers.csv").contains("q0,1.10,15511210043330985984000000,"));
}
