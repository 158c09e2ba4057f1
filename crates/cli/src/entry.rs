//! From a command line to an exit code.

use std::ffi::OsString;

use tightfit_trainer::{Error, ErrorKind, Peers};

use crate::args::{self, ParseError};
use crate::commands::Console;
use crate::{flags, terminal};

const DONE: u8 = 0;
const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const WILL_NOT_FIT: u8 = 3;

/// The program that the command runs inside. By default there is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host<'a> {
    /// The memory that it holds, which a plan counts too.
    pub bytes: usize,
    /// The processes that `train` shares its run with.
    pub peers: Option<&'a dyn Peers>,
    /// How many of those are on this machine.
    pub local_count: usize,
}

/// Like [`run`](crate::run), inside an interpreter.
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

/// Reads a command line, and any file of settings that it names, but runs nothing.
///
/// # Errors
/// If either cannot be read.
pub fn check_arguments(arguments: impl IntoIterator<Item = OsString>) -> anyhow::Result<()> {
    args::parse(arguments.into_iter().collect())?;
    Ok(())
}
