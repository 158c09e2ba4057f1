//! `tightfit chat`.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Config, DefaultEditor};
use serde_json::json;
use signal_hook::consts::SIGINT;
use tightfit_trainer::internal::counted;
use tightfit_trainer::options::ChatOptions;
use tightfit_trainer::{StopSignal, Turn};

use super::Console;
use super::generate::showing_answers;
use crate::terminal::print;

pub const HELP: &str = "/reset starts afresh, /base has the base answer your last turn without the adapter, and /exit or Ctrl-D \
                        ends the chat. Ctrl-C stops an answer.";

pub fn run(options: &ChatOptions, console: &Console<'_>) -> Result<()> {
    let interrupt = Arc::new(AtomicBool::new(false));
    let stop = StopSignal::from(interrupt.clone());
    let runner = console.runner().with_stop(stop.clone()).on_event(showing_answers(console.json, stop));

    let is_typed = io::stdin().is_terminal();
    let mut keyboard = None;
    let mut failure = Ok(());
    let outcome = runner.chat(options, || {
        let mut read = || match &mut keyboard {
            Some(keyboard) => next_turn(keyboard, is_typed),
            // Until the model is loaded, Ctrl-C ends the command.
            none => next_turn(none.insert(open_keyboard(is_typed, &interrupt)?), is_typed),
        };
        read().unwrap_or_else(|error| {
            failure = Err(error);
            None
        })
    })?;
    failure.context("cannot read the next turn")?;
    if console.json {
        print(json!(outcome))?;
    }
    // A script cannot read warnings.
    ensure!(is_typed || outcome.refused_turns == 0, "{} got no answer", counted(outcome.refused_turns, "turn"));
    Ok(())
}

/// From a pipe, the editor takes one line for each turn.
fn open_keyboard(is_typed: bool, interrupt: &Arc<AtomicBool>) -> Result<DefaultEditor> {
    // What is typed shows on the terminal even if the answers go to a file.
    let behavior = if is_typed { Behavior::PreferTerm } else { Behavior::Stdio };
    if is_typed {
        note!("{HELP}");
        signal_hook::flag::register(SIGINT, interrupt.clone())?;
    }
    Ok(DefaultEditor::with_config(Config::builder().auto_add_history(is_typed).behavior(behavior).build())?)
}

fn next_turn(keyboard: &mut DefaultEditor, is_typed: bool) -> Result<Option<Turn>> {
    loop {
        let line = match keyboard.readline(if is_typed { ">>> " } else { "" }) {
            Ok(line) => line,
            Err(ReadlineError::Eof) => return Ok(None),
            // Ctrl-C drops what has been typed.
            Err(ReadlineError::Interrupted) => continue,
            Err(error) => return Err(error.into()),
        };
        match line.trim_start_matches('\u{feff}').trim() {
            "" => {}
            "/reset" => return Ok(Some(Turn::Reset)),
            "/base" => return Ok(Some(Turn::AskBase)),
            "/exit" | "/quit" | "/bye" => return Ok(None),
            word if is_typed
                && word
                    .strip_prefix('/')
                    .is_some_and(|name| name.chars().all(|letter| letter.is_alphabetic() || letter == '?')) =>
            {
                note!("{HELP}")
            }
            text => return Ok(Some(Turn::Say(text.into()))),
        }
    }
}
