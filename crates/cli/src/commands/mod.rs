//! The subcommands. Each calls the library, and prints what it returns.

mod chat;
mod data;
mod devices;
mod eval;
mod export;
mod generate;
mod plan;
mod quantize;
mod train;

use anyhow::Result;
use clap_complete::Shell;
use serde::Serialize;
use serde_json::json;
use tightfit_trainer::{Error, RefusedPlan, Runner};

use crate::args::{self, Command};
use crate::entry::Host;
use crate::progress::Progress;
use crate::signals::{StopOnSignal, leave_no_partial_files};
use crate::terminal::print;
use crate::{HuggingFaceHub, flags, report};

pub use chat::HELP as CHAT_HELP;

/// Where a command runs, and how it prints.
pub struct Console<'a> {
    /// Whether the result is printed as JSON.
    json: bool,
    host: Host<'a>,
    pub signals: StopOnSignal,
}

impl<'a> Console<'a> {
    pub fn new(json: bool, host: Host<'a>) -> Self {
        Self { json, host, signals: StopOnSignal::default() }
    }

    pub fn run(&self, command: &Command) -> Result<()> {
        if matches!(command, Command::Eval(_) | Command::Generate(_) | Command::Export(_) | Command::Quantize(_)) {
            leave_no_partial_files()?;
        }
        let result = match command {
            Command::Plan(options) => plan::run(options, self),
            Command::LargestModels(options) => plan::largest_models(options, self),
            Command::ListDevices => plan::list_devices(self),
            Command::ListModels => plan::list_models(self),
            Command::Data(options) => data::run(options, self),
            Command::Train(options) => train::run(options, self),
            Command::Eval(options) => eval::run(options, self),
            Command::Generate(options) => generate::run(options, self),
            Command::Chat(options) => chat::run(options, self),
            Command::Export(options) => export::run(options, self),
            Command::Quantize(options) => quantize::run(options, self),
            Command::Devices => devices::run(self),
            Command::Completions(shell) => print_completions(*shell),
        };
        if let Err(error) = &result
            && let Some(Error::WillNotFit { plan: Some(plan), .. }) = error.downcast_ref()
        {
            self.print_refused(plan)?;
        }
        result
    }

    /// A runner that downloads models, and draws its events.
    fn runner(&self) -> Runner<'_> {
        let mut progress = Progress::new(flags::spelled);
        Runner::new().with_hub(&HuggingFaceHub).on_event(move |event| progress.show(&event))
    }

    /// Prints `outcome` as JSON if that is asked for, and otherwise its `text`.
    fn print<T: Serialize>(&self, outcome: &T, text: impl FnOnce(&T) -> String) -> Result<()> {
        if self.json { print(json!(outcome)) } else { print(text(outcome)) }
    }

    fn print_refused(&self, plan: &RefusedPlan) -> Result<()> {
        match plan {
            RefusedPlan::Job(plan) => self.print(plan.as_ref(), report::plan_text),
            // The error itself says all that the other plans hold.
            _ if self.json => print(json!(plan)),
            _ => Ok(()),
        }
    }
}

fn print_completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut args::definition(), "tightfit", &mut script);
    print(String::from_utf8(script)?.trim_end())
}
