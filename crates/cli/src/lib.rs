#![doc = include_str!("../README.md")]

#[macro_use]
mod terminal;

mod args;
mod base_check;
mod commands;
mod flags;
mod hub;
mod inputs;
mod output;
mod process;
mod report;
mod row_file;
mod signals;
mod source;
mod subject;

use std::ffi::OsString;

use clap::{ArgMatches, CommandFactory, FromArgMatches};
use tightfit_trainer::Peers;

use args::{Arguments, Command};
use commands::train::Team;

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;
const WILL_NOT_FIT: u8 = 3;

/// A failure that has its own exit code.
#[derive(Debug)]
struct Refusal {
    code: u8,
    message: String,
}

impl Refusal {
    fn bad_usage(message: impl Into<String>) -> Self {
        Self { code: BAD_USAGE, message: message.into() }
    }

    fn will_not_fit(message: impl Into<String>) -> Self {
        Self { code: WILL_NOT_FIT, message: message.into() }
    }
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}

/// Runs the command, whose name is the first argument, and returns its exit code: 0 done, 1 failed, 2 bad usage,
/// 3 will not fit, and 128 plus its number if a signal stopped training.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    run_words(arguments.into_iter().map(Into::into).collect(), 0, Team::default())
}

/// The same inside an interpreter, whose memory counts too. `train` shares its run with any peers, of which the number
/// given are on this machine.
#[doc(hidden)]
pub fn run_hosted(arguments: Vec<OsString>, peers: Option<(&dyn Peers, usize)>) -> u8 {
    let team = peers.map(|(peers, local_count)| Team { peers: Some(peers), local_count });
    run_words(arguments, process::resident_bytes().unwrap_or(0), team.unwrap_or_default())
}

fn run_words(words: Vec<OsString>, host_bytes: usize, team: Team<'_>) -> u8 {
    let (arguments, matches) = match parse(words) {
        Ok(both) => both,
        Err(error) => match error.downcast::<clap::Error>() {
            Ok(usage) if usage.use_stderr() => {
                note!("{}", args::spellings::with_our_name(usage).render().to_string().trim_end());
                return BAD_USAGE;
            }
            Ok(help) => {
                let _ = help.print();
                return 0;
            }
            Err(error) => {
                note!("error: {error:#}");
                return BAD_USAGE;
            }
        },
    };
    let given = matches.subcommand().map_or(&matches, |(_, given)| given);
    process::return_large_blocks();
    let only_writes = matches!(
        arguments.command,
        Command::Quantize(_) | Command::Eval(_) | Command::Generate(_) | Command::Export(_)
    );
    let prepared = if only_writes { signals::leave_no_partial_files() } else { Ok(()) };
    let result = prepared.and_then(|()| match &arguments.command {
        Command::Plan(options) => commands::plan::run(options, host_bytes, arguments.json),
        Command::Train(options) => commands::train::run(options, given, team, arguments.json),
        Command::Data(options) => commands::data::run(options, arguments.json),
        Command::Quantize(options) => commands::quantize::run(options, arguments.json),
        Command::Eval(options) => commands::eval::run(options, arguments.json),
        Command::Generate(options) => commands::generate::run(options, arguments.json),
        Command::Export(options) => commands::export::run(options, arguments.json),
        Command::Completions { shell } => print_completions(*shell),
    });
    terminal::set_quiet(false);
    result.map_or_else(
        |error| {
            note!("error: {}", flags::error_text(&error));
            exit_code(&error)
        },
        |()| 0,
    )
}

fn parse(words: Vec<OsString>) -> anyhow::Result<(Arguments, ArgMatches)> {
    let matches = Arguments::command().try_get_matches_from(args::config::expand(words)?)?;
    Ok((Arguments::from_arg_matches(&matches)?, matches))
}

/// Reads a command line, and any file of settings that it names, without running it.
#[doc(hidden)]
pub fn check_arguments(arguments: impl IntoIterator<Item = OsString>) -> anyhow::Result<()> {
    parse(arguments.into_iter().collect()).map(drop)
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "tightfit", &mut script);
    terminal::print(String::from_utf8(script)?.trim_end())
}

fn exit_code(error: &anyhow::Error) -> u8 {
    let bad_job = error.is::<tightfit_planner::Error>();
    let bad_setting = matches!(error.downcast_ref(), Some(tightfit_trainer::Error::Setting { .. }));
    match error.downcast_ref::<Refusal>() {
        Some(refusal) => refusal.code,
        None if bad_job || bad_setting => BAD_USAGE,
        None => FAILED,
    }
}
