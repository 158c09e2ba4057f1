//! `tightfit generate`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;
use tightfit_trainer::internal::counted;
use tightfit_trainer::options::GenerateOptions;
use tightfit_trainer::{Error, Event, FinishReason, GenerateOutcome, Generated, StopSignal};

use super::Console;
use crate::flags;
use crate::progress::Progress;
use crate::terminal::{inert, print};

pub fn run(options: &GenerateOptions, console: &Console<'_>) -> Result<()> {
    let outcome = match generate(options, console) {
        Ok(outcome) => outcome,
        // Nothing more could be printed. Printing once more tells a reader who has gone from a real failure.
        Err(Error::Stopped(_)) => return print(""),
        Err(error) => return Err(error.into()),
    };
    if console.json {
        return print(json!(outcome));
    }
    match &outcome.generated {
        Generated::File { out, rows, .. } => print(format!("{} has {}", out.display(), counted(*rows, "prediction"))),
        Generated::Answer(answer) => {
            print("")?;
            let rate = outcome.tokens_per_second.map(|rate| format!(" at {rate:.0} tokens/s")).unwrap_or_default();
            let was_cut_off = answer.finish_reason == FinishReason::Length;
            let ending = if was_cut_off { "; cut off by --max-tokens or the model's context" } else { "" };
            note!("{}{rate}{ending}", counted(answer.token_ids.len(), "token"));
            Ok(())
        }
    }
}

fn generate(options: &GenerateOptions, console: &Console<'_>) -> Result<GenerateOutcome, Error> {
    let stop = StopSignal::new();
    console.runner().with_stop(stop.clone()).on_event(showing_answers(console.json, stop)).generate(options)
}

/// Draws events, and prints an answer as it comes unless the result is `json`. Once that fails, it gives `stop`.
pub(super) fn showing_answers(json: bool, stop: StopSignal) -> impl FnMut(Event) {
    let mut progress = Progress::new(flags::spelled);
    move |event| match event {
        Event::Text { text } if !json => {
            if print_piece(&text).is_err() {
                stop.stop();
            }
        }
        Event::Answered(answer) if !json => {
            let _ = print_piece("\n");
            match answer.finish_reason {
                FinishReason::Length => note!("(cut off by --max-tokens or the context)"),
                FinishReason::Interrupted => note!("(stopped)"),
                _ => {}
            }
        }
        other => progress.show(&other),
    }
}

fn print_piece(text: &str) -> io::Result<()> {
    write!(io::stdout(), "{}", inert(text))?;
    io::stdout().flush()
}
