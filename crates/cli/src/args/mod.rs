//! Turns the command line into the library's options. The doc comments on the arguments are the text of `--help`.

mod accuracy;
mod base;
mod chat;
mod data;
mod eval;
mod export;
mod generate;
mod job;
mod model;
mod objective;
mod plan;
mod quantize;
mod reading;
mod resources;
mod sampling;
mod spellings;
mod switches;
mod train;
mod values;

use std::ffi::OsString;

use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use tightfit_trainer::internal::ConfigFile;
use tightfit_trainer::options::{
    ChatOptions, DataOptions, EvalOptions, ExportOptions, GenerateOptions, PlanOptions, QuantizeOptions, TrainOptions,
};

use switches::{PlainFlags, plain_flags};

/// Fine-tunes language models in the memory you have, and tells you the number before you start.
#[derive(Parser)]
#[command(
    name = "tightfit",
    version,
    args_override_self = true,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 will not fit."
)]
struct Arguments {
    #[command(subcommand)]
    command: CommandArgs,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum CommandArgs {
    /// Say how much memory, disk and time a run needs, or which models fit
    Plan(Box<plan::PlanArgs>),
    /// Show which tokens of a data file are trained, and how long its rows are
    Data(Box<data::DataArgs>),
    /// Fine-tune a model and write a PEFT adapter or a whole model
    Train(Box<train::TrainArgs>),
    /// Measure a model's loss and accuracy, show its wrong answers, or compare several models
    Eval(Box<eval::EvalArgs>),
    /// Answer a prompt, or every row of a file
    Generate(Box<generate::GenerateArgs>),
    /// Talk to a model
    Chat(Box<chat::ChatArgs>),
    /// Write a fine-tuned model for transformers, llama.cpp or Ollama
    Export(export::ExportArgs),
    /// Write a quantized copy of a model, by default in NF4 as bitsandbytes stores it
    Quantize(quantize::QuantizeArgs),
    /// List this machine's GPUs and their limits
    Devices,
    /// Print the script that completes commands and options in a shell
    Completions { shell: Shell },
}

/// What a command line asks for.
pub struct Invocation {
    pub command: Command,
    /// Whether the result is printed as JSON.
    pub json: bool,
}

/// A command with its options.
pub enum Command {
    Plan(Box<PlanOptions>),
    LargestModels(Box<PlanOptions>),
    ListDevices,
    ListModels,
    Data(Box<DataOptions>),
    Train(Box<TrainOptions>),
    Eval(Box<EvalOptions>),
    Generate(Box<GenerateOptions>),
    Chat(Box<ChatOptions>),
    Export(Box<ExportOptions>),
    Quantize(Box<QuantizeOptions>),
    Devices,
    Completions(Shell),
}

impl From<CommandArgs> for Command {
    fn from(command: CommandArgs) -> Self {
        match command {
            CommandArgs::Plan(args) if args.list_devices => Self::ListDevices,
            CommandArgs::Plan(args) if args.list_models => Self::ListModels,
            CommandArgs::Plan(args) if args.names_no_model() => Self::LargestModels(Box::new((*args).into())),
            CommandArgs::Plan(args) => Self::Plan(Box::new((*args).into())),
            CommandArgs::Data(args) => Self::Data(Box::new((*args).into())),
            CommandArgs::Train(args) => Self::Train(Box::new((*args).into())),
            CommandArgs::Eval(args) => Self::Eval(Box::new((*args).into())),
            CommandArgs::Generate(args) => Self::Generate(Box::new((*args).into())),
            CommandArgs::Chat(args) => Self::Chat(Box::new((*args).into())),
            CommandArgs::Export(args) => Self::Export(Box::new(args.into())),
            CommandArgs::Quantize(args) => Self::Quantize(Box::new(args.into())),
            CommandArgs::Devices => Self::Devices,
            CommandArgs::Completions { shell } => Self::Completions(shell),
        }
    }
}

/// Why a command line gave no command to run.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    /// The arguments are wrong, or they ask for the help or the version.
    #[error(transparent)]
    Arguments(clap::Error),
    /// The `--config` file is wrong.
    #[error(transparent)]
    Config(#[from] tightfit_trainer::Error),
}

impl From<clap::Error> for ParseError {
    fn from(error: clap::Error) -> Self {
        Self::Arguments(spellings::with_our_name(error))
    }
}

/// The definition of all commands and their arguments.
pub fn definition() -> clap::Command {
    Arguments::command()
}

/// Reads a command line, whose first word is the program's name, and any `--config` file that it names.
pub fn parse(words: Vec<OsString>) -> Result<Invocation, ParseError> {
    // Only options without a value may come before the command's name.
    let name = words.iter().skip(1).find(|word| !word.as_encoded_bytes().starts_with(b"-"));
    if name.is_some_and(|name| name == "train") {
        return parse_train(words);
    }
    invocation(&definition().try_get_matches_from(words)?)
}

fn invocation(matches: &ArgMatches) -> Result<Invocation, ParseError> {
    let arguments = Arguments::from_arg_matches(matches)?;
    Ok(Invocation { command: arguments.command.into(), json: arguments.json })
}

fn parse_train(words: Vec<OsString>) -> Result<Invocation, ParseError> {
    let mut built = definition();
    built.build();
    let PlainFlags { words, turned_off } = plain_flags(words, built.find_subcommand("train").expect("it is defined"));

    let mut definition = definition();
    if names_config_file(&words) {
        // The file may have what the command line lacks. The library checks that nothing is missing from both.
        definition = definition.mut_subcommand("train", |train| train.mut_args(not_required));
    }
    let matches = definition.try_get_matches_from(words)?;
    let mut invocation = invocation(&matches)?;

    if let Command::Train(options) = &mut invocation.command
        && let Some(path) = &options.config
        && let Some(train_matches) = matches.subcommand_matches("train")
    {
        let file = ConfigFile::read(path)?;
        let mut given = given_names(train_matches);
        given.extend(turned_off.iter().map(String::as_str));
        file.fill(options, &given)?;
        if !given.contains(&"json") {
            invocation.json |= file.wants_json();
        }
    }
    Ok(invocation)
}

fn names_config_file(words: &[OsString]) -> bool {
    let Ok(matches) = definition().ignore_errors(true).try_get_matches_from(words) else { return false };
    matches.subcommand_matches("train").is_some_and(|train| train.contains_id("config"))
}

fn not_required(argument: Arg) -> Arg {
    argument.required(false).required_unless_present(Resettable::Reset).requires(Resettable::Reset)
}

/// The library's names of the options on the command line. An argument's id is that name, but for `--model`.
fn given_names(matches: &ArgMatches) -> Vec<&str> {
    let ids = matches.ids().map(|id| id.as_str());
    let given = ids.filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
    given.map(|id| if id == "model_option" { "model" } else { id }).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use tightfit_trainer::internal::NamedOptions;

    use super::*;

    fn assert_same_names<T: NamedOptions>(command: &str) {
        let only_ours = ["model_option", "instead", "list_devices", "list_models"];
        let definition = definition();
        let ids =
            definition.find_subcommand(command).unwrap().get_arguments().map(|argument| argument.get_id().as_str());
        let ids: BTreeSet<_> = ids.filter(|id| !only_ours.contains(id)).collect();
        assert_eq!(ids, BTreeSet::from_iter(T::names()), "{command}");
    }

    #[test]
    fn each_command_has_the_librarys_options() {
        assert_same_names::<PlanOptions>("plan");
        assert_same_names::<DataOptions>("data");
        assert_same_names::<TrainOptions>("train");
        assert_same_names::<EvalOptions>("eval");
        assert_same_names::<GenerateOptions>("generate");
        assert_same_names::<ChatOptions>("chat");
        assert_same_names::<ExportOptions>("export");
        assert_same_names::<QuantizeOptions>("quantize");
    }
}
