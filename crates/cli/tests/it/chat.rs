//! `tightfit chat`, through a pipe and through a terminal.

use std::fs::File;

use serde_json::json;

use crate::sandbox::Outcome;
use crate::{Sandbox, array, assert_contains};

const FIRST: &str = "Name a fruit.";
const SECOND: &str = "2 + 2";

fn with_run() -> Sandbox {
    let sandbox = Sandbox::new();
    // The answer to the second turn depends on whether the first came before it.
    let rows = [
        json!({"prompt": SECOND, "completion": "4"}),
        json!({"history": [[FIRST, "A pear."]], "prompt": SECOND, "completion": "The sky is blue."}),
    ];
    sandbox.write("rows.json", json!(rows).to_string());
    sandbox.succeeds("train model --data rows.json --lr 0.01 --steps 60 --out run");
    sandbox
}

/// What a fresh process answers to a conversation whose `texts` are the user's and the model's by turns.
fn fresh_answer(sandbox: &Sandbox, model: &str, texts: &[&str]) -> String {
    let turns = texts
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(text, role)| json!({"role": role, "content": text}));
    sandbox.write("turns.jsonl", json!({"messages": Vec::from_iter(turns)}).to_string());
    sandbox.succeeds(&format!("generate {model} --data turns.jsonl --out answers.jsonl --overwrite --max-tokens 30"));
    sandbox.json_lines("answers.jsonl")[0]["prediction"].as_str().unwrap().into()
}

fn piped(sandbox: &Sandbox, arguments: &str, input: &str) -> Outcome {
    sandbox.write("input.txt", input);
    Outcome::of(sandbox.command(arguments).stdin(File::open(sandbox.path("input.txt")).unwrap()))
}

#[test]
fn each_line_of_a_pipe_is_answered_as_a_fresh_run_on_the_conversation_would() {
    let sandbox = with_run();
    let first = fresh_answer(&sandbox, "run", &[FIRST]);
    let so_far = [FIRST, &first, SECOND];
    let second = fresh_answer(&sandbox, "run", &so_far);
    let expected = [
        first.clone(),
        second.clone(),
        fresh_answer(&sandbox, "model", &so_far),
        fresh_answer(&sandbox, "run", &[FIRST, &first, SECOND, &second, FIRST]),
        fresh_answer(&sandbox, "run", &[SECOND]),
    ];
    assert!(expected[1] != expected[2] && expected[1] != expected[4], "{expected:?}");
    let input = format!("\u{feff}{FIRST}\r\n\r\n{SECOND}\r\n/base\r\n{FIRST}\r\n/reset\r\n{SECOND}");
    let outcome = piped(&sandbox, "chat run --max-tokens 30 --json", &input).json();
    assert_eq!(outcome["answers"], json!(expected));
    assert_eq!(piped(&sandbox, "chat run", FIRST).stdout, format!("{first}\n"));
}

#[test]
fn a_full_context_forgets_the_oldest_turns_and_a_turn_that_cannot_fit_is_refused() {
    let sandbox = with_run();
    let input = format!("{FIRST}\n{FIRST}\n{FIRST}\n{}\n{FIRST}\n", "x".repeat(100));
    let outcome = piped(&sandbox, "chat run --seq-len 48 --max-tokens 12 --json", &input);
    assert_eq!((outcome.code, array(&outcome.json()["answers"]).len()), (1, 4), "{}", outcome.stderr);
    assert_contains(&outcome.stderr, "forgets 2 turns");
    assert_contains(&outcome.stderr, "does not fit in the context of 48 tokens");
}

#[cfg(unix)]
mod in_a_terminal {
    use rexpect::session::{PtySession, spawn_command};

    use super::*;

    fn start(sandbox: &Sandbox, arguments: &str) -> PtySession {
        let mut command = sandbox.command(arguments);
        command.env("TERM", "xterm");
        let mut terminal = spawn_command(command, Some(60_000)).unwrap();
        terminal.exp_string(">>> ").unwrap();
        terminal
    }

    fn press(terminal: &mut PtySession, keys: &str) {
        terminal.send(keys).unwrap();
        terminal.flush().unwrap();
    }

    #[test]
    fn lines_can_be_edited_and_the_second_turn_is_that_of_a_fresh_run() {
        let sandbox = with_run();
        let first = fresh_answer(&sandbox, "run", &[FIRST]);
        let second = fresh_answer(&sandbox, "run", &[FIRST, &first, SECOND]);
        assert_ne!(second, fresh_answer(&sandbox, "run", &[SECOND]));
        let mut terminal = start(&sandbox, "chat run --max-tokens 30");
        // Backspace takes the x away, and Ctrl-A goes to the start of the line.
        for (keys, answer) in [("a fruit.x\x7f\x01Name \r", first), ("2 + 2\r", second)] {
            press(&mut terminal, keys);
            terminal.exp_string(&format!("\n{answer}\n").replace('\n', "\r\n")).unwrap();
            terminal.exp_string(">>> ").unwrap();
        }
        press(&mut terminal, "\x04");
        assert!(matches!(terminal.process().wait().unwrap(), rexpect::process::WaitStatus::Exited(_, 0)));
    }

    #[test]
    fn ctrl_c_stops_an_answer_and_not_the_chat() {
        let sandbox = Sandbox::new();
        sandbox.write("endless.txt", "The sky is blue. ".repeat(60));
        sandbox.succeeds("train model --data endless.txt --lr 0.01 --steps 30 --out run");
        let mut terminal = start(&sandbox, "chat run --max-tokens 100000 --seq-len 200000");
        for _ in 0..2 {
            press(&mut terminal, "Go\r");
            terminal.exp_string("blue").unwrap();
            press(&mut terminal, "\x03");
            terminal.exp_string("(stopped)").unwrap();
            terminal.exp_string(">>> ").unwrap();
        }
        press(&mut terminal, "/exit\r");
        assert!(matches!(terminal.process().wait().unwrap(), rexpect::process::WaitStatus::Exited(_, 0)));
    }
}
