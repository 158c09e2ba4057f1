//! Reading a data file stays within the budget, even when the file is then refused.

use std::fs;
use std::io::Read;
use std::process::{Child, Stdio};
use std::time::Duration;

use tightfit_testkit::fixture;

use crate::data::with_answers;
use crate::{Sandbox, assert_contains};

const BUDGET: usize = 60_000_000;

/// The highest resident size that `child` has had so far, in bytes. There is none once it has exited.
fn peak_so_far(child: &Child) -> Option<usize> {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kilobytes: usize = field.trim_end_matches("kB").trim().parse().unwrap();
    Some(1024 * kilobytes)
}

/// Runs a command that must stay within the budget and exit with `code`, and returns its messages.
#[track_caller]
fn run_within_budget(sandbox: &Sandbox, arguments: &str, code: i32) -> String {
    let mut command = sandbox.command(&format!("{arguments} --threads 1 --budget {BUDGET}B"));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    // `getrusage` would count this process's memory too, so the child is polled. Its peak only rises, so the last
    // reading covers the earlier ones.
    let mut peak = 0;
    let status = loop {
        peak = peak_so_far(&child).unwrap_or(peak);
        if let Some(status) = child.try_wait().unwrap() {
            break status;
        }
        std::thread::sleep(Duration::from_millis(1));
    };
    let mut messages = String::new();
    child.stderr.unwrap().read_to_string(&mut messages).unwrap();
    assert!((1..=BUDGET).contains(&peak), "{arguments} took {peak} bytes: {messages}");
    assert_eq!(status.code(), Some(code), "{arguments}: {messages}");
    messages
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
    for (name, options, code) in cases {
        fs::copy(fixture(&format!("tables/{name}")), sandbox.path(name)).unwrap();
        let messages = run_within_budget(&sandbox, &format!("eval model --data {name} {options}"), code);
        assert_eq!(messages.contains("going on needs --budget"), code == 3, "{messages}");
    }
}

#[test]
fn generate_reads_whole_rows_within_the_budget() {
    let sandbox = Sandbox::new();
    fs::copy(fixture("tables/wide.parquet"), sandbox.path("wide.parquet")).unwrap();
    let messages = run_within_budget(&sandbox, "generate model --data wide.parquet --out out.jsonl", 3);
    assert_contains(&messages, "`page`");
}

#[test]
fn one_huge_row_stays_within_the_budget() {
    let sandbox = with_answers("a.jsonl", &[1, 500_000]);
    let messages = run_within_budget(&sandbox, "eval model --data a.jsonl --no-accuracy --seq-len 64", 0);
    assert_contains(&messages, "1 row was cut");
    let messages = run_within_budget(&sandbox, "train model --data a.jsonl --out out", 1);
    assert_contains(&messages, "--seq-len 2048 fits, and would cut 1 of 2 rows");
}
