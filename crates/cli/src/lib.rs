#![doc = include_str!("../README.md")]

#[macro_use]
mod terminal;

mod args;
mod catalog;
mod commands;
mod flags;
mod hub;
mod progress;
mod report;
mod signals;

use std::ffi::OsString;

use tightfit_trainer::{Error, ErrorKind, Peers};

use args::ParseError;
use commands::Console;

pub use hub::HuggingFaceHub;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    catalog::{list_devices, list_models},
    progress::Progress,
    signals::StopOnSignal,
    signals::leave_no_partial_files,
    terminal::set_quiet,
};

const DONE: u8 = 0;
const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const WILL_NOT_FIT: u8 = 3;

/// Runs the command, whose name is the first argument, and returns its exit code: 0 done, 1 failed, 2 bad usage,
/// 3 will not fit, and 128 plus its number if a signal stopped training.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    run_in(arguments.into_iter().map(Into::into).collect(), Host::default())
}

/// The program that the command runs inside. By default there is none.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Host<'a> {
    /// The memory that it holds, which a plan counts too.
    pub bytes: usize,
    /// The processes that `train` shares its run with.
    pub peers: Option<&'a dyn Peers>,
    /// How many of those are on this machine.
    pub local_count: usize,
}

/// Like [`run`], inside an interpreter.
#[doc(hidden)]
pub fn run_in(arguments: Vec<OsString>, host: Host<'_>) -> u8 {
    let invocation = match args::parse(arguments) {
        Ok(invocation) => invocation,
        Err(error) => return explain_arguments(error),
    };
    let console = Console::new(invocation.json, host);
    let result = console.run(&invocation.command);
    terminal::set_quiet(false);
    let Err(error) = result else { return DONE };
    note!("error: {}", flags::error_text(&error));
    match error.downcast_ref::<Error>().map(Error::kind) {
        Some(ErrorKind::Usage) => BAD_USAGE,
        Some(ErrorKind::WillNotFit) => WILL_NOT_FIT,
        Some(ErrorKind::Stopped) => console.signals.exit_code().unwrap_or(FAILED),
        _ => FAILED,
    }
}

/// Shows the help that was asked for, or what is wrong with the arguments. Returns the exit code.
fn explain_arguments(error: ParseError) -> u8 {
    match error {
        ParseError::Arguments(help) if !help.use_stderr() => {
            let _ = help.print();
            return DONE;
        }
        ParseError::Arguments(usage) => note!("{}", usage.render().to_string().trim_end()),
        ParseError::Config(error) => note!("error: {}", flags::spelled(&error.message())),
    }
    BAD_USAGE
}

/// Says whether a command line, and any file of settings that it names, can be read. It runs nothing.
#[doc(hidden)]
pub fn check_arguments(arguments: impl IntoIterator<Item = OsString>) -> anyhow::Result<()> {
    args::parse(arguments.into_iter().collect())?;
    Ok(())
}
