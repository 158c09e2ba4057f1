//! The options of `train` in a TOML file, whose keys are their names.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, CommandFactory};
use tightfit_planner::Job;
use tightfit_trainer::Settings;
use toml::{Table, Value};

use super::Arguments;

/// Where a run saves the settings that repeat it.
pub const FILE: &str = "train.toml";
const MOST_BYTES: u64 = 1 << 20;
/// Options that are about one invocation, and not about the run.
const NOT_SAVED: [&str; 14] = [
    "config",
    "config_model",
    "out",
    "overwrite",
    "resume",
    "json",
    "dry_run",
    "count",
    "budget",
    "streaming",
    "checkpointing",
    "save_every",
    "save_minutes",
    "no_checkpoints",
];

fn train_command() -> Command {
    let mut command = Arguments::command();
    command.build();
    command.find_subcommand("train").expect("it is declared").clone()
}

fn is_path(option: &Arg) -> bool {
    option.get_value_names().is_some_and(|names| names[0] == "FILE" || names[0] == "DIR")
}

fn is_given(matches: &ArgMatches, option: &Arg) -> bool {
    matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
}

fn read(path: &Path) -> Result<Table> {
    let (mut text, file) = (String::new(), std::fs::File::open(path)?.take(MOST_BYTES + 1));
    encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file)
        .read_to_string(&mut text)
        .context("save it as UTF-8")?;
    anyhow::ensure!(text.len() as u64 <= MOST_BYTES, "it is larger than 1 MiB");
    text.parse().map_err(|error: toml::de::Error| {
        let line =
            error.span().and_then(|span| text.get(..span.start)).map_or(1, |before| 1 + before.matches('\n').count());
        anyhow!("line {line} is not valid TOML: {}", error.message())
    })
}

fn word(key: &str, value: &Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text.replace("\r\n", "\n"),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Array(items) => items.iter().map(|item| word(key, item)).collect::<Result<Vec<_>>>()?.join(","),
        other => bail!("`{key}` is a {}, but must be text or a number", other.type_str()),
    })
}

/// Tries one option alone, so that a bad value is reported with its file.
fn check_value(command: &Command, option: &OsString) -> Result<()> {
    match command.clone().try_get_matches_from([&"train".into(), option]) {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidValue | ErrorKind::ValueValidation) => {
            let text = error.to_string();
            let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
            bail!("{}", Vec::from_iter(lines.map(str::trim)).join(" "))
        }
        _ => Ok(()),
    }
}

/// The words for a file's settings, but for those that `given` has or rules out. Paths start from `folder`.
fn words(table: &Table, folder: &Path, command: &Command, given: &ArgMatches) -> Result<Vec<OsString>> {
    let (mut all, mut seen) = (Vec::new(), Vec::new());
    // Sections only group.
    let entries = table
        .iter()
        .flat_map(|(key, value)| value.as_table().map_or(vec![(key, value)], |section| section.iter().collect()));
    for (key, value) in entries {
        let name = key.trim().to_lowercase().replace('_', "-");
        let is_named = |option: &&Arg| option.get_long() == Some(&name) && !["config", "help"].contains(&&*name);
        let option = command
            .get_arguments()
            .find(is_named)
            .with_context(|| format!("`{key}` is not an option of tightfit train"))?;
        anyhow::ensure!(!seen.contains(&name), "`{key}` is there twice");
        let clashes =
            |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).iter().any(|other| other.get_id() == b.get_id());
        let rules_out =
            |other: &Arg| other.get_id() == option.get_id() || clashes(option, other) || clashes(other, option);
        seen.push(name.clone());
        if command.get_arguments().any(|other| is_given(given, other) && rules_out(other)) {
            continue;
        }
        if !option.get_action().takes_values() {
            let is_on = value.as_bool().with_context(|| format!("`{key}` must be true or false"))?;
            all.extend(is_on.then(|| format!("--{name}").into()));
            continue;
        }
        let (mut whole, text) = (OsString::from(format!("--{name}=")), word(key, value)?);
        let is_relative = is_path(option) || name == "model" && folder.join(&text).exists();
        whole.push(if is_relative { folder.join(text).into_os_string() } else { text.into() });
        check_value(command, &whole).with_context(|| format!("`{key}`"))?;
        all.push(whole);
    }
    Ok(all)
}

/// The command line, with the settings of any `--config` added.
pub fn expand(mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let given = matches.as_ref().and_then(|matches| matches.subcommand_matches("train"));
    let Some((given, path)) = given.and_then(|given| Some((given, given.get_one::<std::path::PathBuf>("config")?)))
    else {
        return Ok(arguments);
    };
    let added =
        read(path).and_then(|table| words(&table, path.parent().unwrap_or(Path::new("")), &train_command(), given));
    let place = arguments.iter().position(|word| word == "train").map_or(arguments.len(), |at| at + 1);
    arguments.splice(place..place, added.with_context(|| path.display().to_string())?);
    Ok(arguments)
}

fn typed(text: String) -> Value {
    let number = text.parse().map(Value::Integer).or(text.parse().map(Value::Float)).ok();
    number.filter(|number| word("", number).is_ok_and(|again| again == text)).unwrap_or(Value::String(text))
}

/// The file that repeats a run: what was `given`, and what was chosen for it.
pub fn repeating(given: &ArgMatches, job: &Job, settings: &Settings) -> Result<String> {
    let mut table = Table::new();
    for option in train_command().get_arguments().filter(|option| is_given(given, option)) {
        let (id, name) = (option.get_id().as_str(), option.get_long().unwrap_or("model"));
        if NOT_SAVED.contains(&id) && (name != "model" || table.contains_key("model")) {
            continue;
        }
        let text = |raw: &std::ffi::OsStr| match is_path(option) || name == "model" && Path::new(raw).exists() {
            true => std::path::absolute(raw).unwrap_or(raw.into()).to_string_lossy().into_owned(),
            false => raw.to_string_lossy().into_owned(),
        };
        let mut values: Vec<_> = given.get_raw(id).into_iter().flatten().map(text).map(typed).collect();
        let value = match values.len() {
            _ if !option.get_action().takes_values() => true.into(),
            1 => values.remove(0),
            _ => values.into(),
        };
        table.insert(name.into(), value);
    }
    let chosen = [
        ("method", Some(job.method.to_string())),
        ("quant", job.quantization.quant.map(|quant| quant.to_string())),
        ("optimizer", Some(job.optimizer().to_string())),
        ("batch-size", Some(job.batch_size().to_string())),
        ("micro-batch", job.micro_batch.map(|rows| rows.to_string())),
        ("seq-len", Some(job.seq_len.to_string())),
        ("lr", Some(settings.learning_rate.to_string())),
        ("schedule", Some(settings.schedule.to_string())),
        ("seed", Some(settings.seed.to_string())),
    ];
    table.extend(chosen.into_iter().filter_map(|(name, text)| Some((name.to_owned(), typed(text?)))));
    Ok(format!("# tightfit train --config {FILE} --out DIR\n{}", toml::to_string(&table)?))
}
