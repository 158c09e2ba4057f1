//! Data files, as the command reads them.

use serde_json::json;

use crate::Sandbox;

fn with_answers(name: &str, words: &[usize]) -> Sandbox {
    let sandbox = Sandbox::new();
    let row = |&words: &usize| json!({"question": "q", "answer": "pear ".repeat(words)}).to_string() + "\n";
    std::fs::write(sandbox.path(name), words.iter().map(row).collect::<String>()).unwrap();
    sandbox
}

#[test]
fn data_keeps_rows_whole_and_reports_those_beyond_the_context() {
    let sandbox = with_answers("a.jsonl", &[1, 600, 3000]);
    let whole = sandbox.json("data model --data a.jsonl");
    assert_eq!([&whole["rows"], &whole["truncated_rows"], &whole["overlong_rows"]], [3, 0, 1]);
    assert!(whole["longest_length"].as_u64() > Some(3000) && whole["tokens"].as_u64() > Some(3600));
    assert!(sandbox.run("data model --data a.jsonl").stderr.contains("--seq-len 2048 fits, and would cut 1 row\n"));
    assert!(sandbox.run("data model --data a.jsonl --seq-len 2048").stderr.contains("1 row was cut to 2048 tokens"));
}

#[test]
fn another_encoding_is_refused_until_it_is_named() {
    let sandbox = Sandbox::new();
    std::fs::write(sandbox.path("a.csv"), b"question,answer\n\xC0\xE6,pear\n").unwrap();
    for command in ["data model", "generate model --max-tokens 1 --out out.jsonl"] {
        sandbox.fails(&format!("{command} --data a.csv"), 1, &["a.csv, line 2", "--encoding"]);
        sandbox.fails(&format!("{command} --data a.csv --encoding none"), 2, &["--encoding"]);
        sandbox.json(&format!("{command} --data a.csv --encoding gbk"));
    }
    assert!(std::fs::read_to_string(sandbox.path("out.jsonl")).unwrap().contains("\"梨\""));
}

#[test]
fn a_folder_trains_and_evaluates_and_its_test_split_is_left_alone() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("set")).unwrap();
    for split in ["train", "valid"] {
        std::fs::write(sandbox.path(format!("set/{split}.csv")), format!("text\nA row to {split} on\n")).unwrap();
    }
    std::fs::write(sandbox.path("set/test.jsonl"), "This would be refused").unwrap();
    let run = sandbox.json("train model --data set --out out --steps 1");
    assert_eq!(run["eval_loss_after"], sandbox.json("eval out --data set/valid.csv")["loss"]);
    assert_eq!(sandbox.json("data model --data set --data set/valid.csv")["rows"], 2);
}

#[test]
fn rows_are_written_out_with_their_numbers_as_they_were() {
    let sandbox = Sandbox::new();
    let row = |number| format!(r#"{{"question":"q{number}","answer":1.10,"id":15511210043330985984000000}}"#) + "\n";
    std::fs::write(sandbox.path("a.jsonl"), (0..4).map(row).collect::<String>()).unwrap();
    sandbox.json("train model --data a.jsonl --out out --steps 1 --eval-split 1 --no-accuracy");
    sandbox.json("eval out --save-rows held.jsonl --no-accuracy");
    sandbox.json("generate model --data a.jsonl --max-tokens 1 --out answers.csv");
    let written = |name| std::fs::read_to_string(sandbox.path(name)).unwrap();
    assert!((0..4).map(row).any(|row| row == written("held.jsonl")));
    assert!(written("answers.csv").contains("q0,1.10,15511210043330985984000000,"));
}

#[cfg(target_os = "linux")]
mod peaks {
    use std::io::Read;
    use std::process::Stdio;

    use tightfit_testkit::fixture;

    use super::*;

    const BUDGET: usize = 60_000_000;

    /// The exit code and the messages of a command, which must stay within the budget even if it is refused.
    #[track_caller]
    fn run_within_budget(sandbox: &Sandbox, arguments: &str) -> (i32, String) {
        let mut command = sandbox.command(&format!("{arguments} --threads 1 --budget {BUDGET}B"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        // `getrusage` would count this process's memory too. The mark only rises, so a late reading has the earlier.
        let mut peak = 0;
        let status = loop {
            let report = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
            let line = report.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            peak = line.map_or(peak, |line| 1024 * line.trim_end_matches("kB").trim().parse::<usize>().unwrap());
            if let Some(status) = child.try_wait().unwrap() {
                break status;
            }
            std::thread::sleep(std::time::Duration::from_millis(1));
        };
        let mut messages = String::new();
        child.stderr.unwrap().read_to_string(&mut messages).unwrap();
        assert!(peak > 0 && peak <= BUDGET, "{arguments} took {peak} bytes: {messages}");
        (status.code().unwrap(), messages)
    }

    #[test]
    fn files_that_unpack_large_stay_within_the_budget() {
        let sandbox = Sandbox::new();
        let cases = [
            ("wide.parquet", "--eval-rows 2", 0),
            ("wide.parquet", "--response-field page", 3),
            ("long-strings.xlsx", "", 3),
            ("repeated.ods", "", 3),
        ];
        for (name, options, expected) in cases {
            std::fs::copy(fixture(&format!("tables/{name}")), sandbox.path(name)).unwrap();
            let (code, messages) = run_within_budget(&sandbox, &format!("eval model --data {name} {options}"));
            assert_eq!(code, expected, "{messages}");
            assert_eq!(messages.contains("going on needs --budget"), expected == 3, "{messages}");
        }
    }

    #[test]
    fn generate_reads_whole_rows_within_the_budget() {
        let sandbox = Sandbox::new();
        std::fs::copy(fixture("tables/wide.parquet"), sandbox.path("wide.parquet")).unwrap();
        let (code, messages) = run_within_budget(&sandbox, "generate model --data wide.parquet --out out.jsonl");
        assert!(code == 3 && messages.contains("`page`"), "{messages}");
    }

    #[test]
    fn one_huge_row_stays_within_the_budget() {
        let sandbox = with_answers("a.jsonl", &[1, 500_000]);
        let (code, messages) = run_within_budget(&sandbox, "eval model --data a.jsonl --no-accuracy --seq-len 64");
        assert!(code == 0 && messages.contains("1 row was cut"), "{messages}");
        let (code, messages) = run_within_budget(&sandbox, "train model --data a.jsonl --out out");
        assert!(code == 1 && messages.contains("--seq-len 2048 fits, and would cut 1 of 2 rows"), "{messages}");
    }
}
