//! The options of `train` in a TOML file, whose keys are their names.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory};
use tightfit_trainer::relative_path;
use toml::{Table, Value};

use super::{Arguments, spellings};

const MOST_BYTES: u64 = 1 << 20;

pub(super) fn train_command() -> Command {
    let mut command = Arguments::command();
    command.build();
    command.find_subcommand("train").expect("it is declared").clone()
}

pub(super) fn is_path(option: &Arg) -> bool {
    option.get_value_names().is_some_and(|names| names[0] == "FILE" || names[0] == "DIR")
}

pub(super) fn is_given(matches: &ArgMatches, option: &Arg) -> bool {
    matches.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
}

pub(super) fn read(path: &Path) -> Result<Table> {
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

pub(super) fn word(key: &str, value: &Value) -> Result<String> {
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

/// The items of a list, if each is an option of its own on the command line, or else the whole value.
fn values(key: &str, value: &Value, option: &Arg) -> Result<Vec<String>> {
    let is_repeated = matches!(option.get_action(), ArgAction::Append) && option.get_value_delimiter().is_none();
    match value {
        Value::Array(items) if is_repeated => items.iter().map(|item| word(key, item)).collect(),
        _ => Ok(vec![word(key, value)?]),
    }
}

/// A path in a file in `folder`, as the user would have typed it in the working folder.
fn typed_here(folder: &Path, text: &str) -> OsString {
    let path = folder.join(text);
    let short = if Path::new(text).is_relative() { relative_path(&path, Path::new(".")) } else { None };
    short.map_or(path.into(), OsString::from)
}

/// The words for a file's settings, but for those that `given` has or rules out, and those `turned_off`. Paths start
/// from `folder`.
fn words(
    table: &Table,
    folder: &Path,
    command: &Command,
    given: &ArgMatches,
    turned_off: &[String],
) -> Result<Vec<OsString>> {
    let mut all = Vec::new();
    let mut seen = Vec::new();
    // Sections only group.
    let entries = table
        .iter()
        .flat_map(|(key, value)| value.as_table().map_or(vec![(key, value)], |section| section.iter().collect()));
    for (key, value) in entries {
        let name = key.trim().to_lowercase().replace('_', "-");
        let is_named = |option: &&Arg| option.get_long() == Some(&name) && !["config", "help"].contains(&&*name);
        let option = command.get_arguments().find(is_named).with_context(|| {
            let hint = spellings::our_name(&name).map(|ours| format!(". Here that is `{ours}`")).unwrap_or_default();
            format!("`{key}` is not an option of tightfit train{hint}")
        })?;
        anyhow::ensure!(!seen.contains(&name), "`{key}` is there twice");
        let clashes =
            |a: &Arg, b: &Arg| command.get_arg_conflicts_with(a).iter().any(|other| other.get_id() == b.get_id());
        let rules_out =
            |other: &Arg| other.get_id() == option.get_id() || clashes(option, other) || clashes(other, option);
        seen.push(name.clone());
        if turned_off.contains(&name) || command.get_arguments().any(|other| is_given(given, other) && rules_out(other))
        {
            continue;
        }
        if !option.get_action().takes_values() {
            let is_on = value.as_bool().with_context(|| format!("`{key}` must be true or false"))?;
            all.extend(is_on.then(|| format!("--{name}").into()));
            continue;
        }
        for text in values(key, value, option)? {
            let names_a_path =
                is_path(option) || name == "model" && (text.starts_with('.') || folder.join(&text).exists());
            let mut whole = OsString::from(format!("--{name}="));
            whole.push(if names_a_path { typed_here(folder, &text) } else { text.into() });
            check_value(command, &whole).with_context(|| format!("`{key}`"))?;
            all.push(whole);
        }
    }
    Ok(all)
}

/// Takes `--flag=false` out of `arguments`, and makes `--flag=true` the bare flag. Returns the flags that are off.
fn take_turned_off(arguments: &mut Vec<OsString>, command: &Command) -> Vec<String> {
    let option = |name: &str| command.get_arguments().find(|option| option.get_long() == Some(name));
    let mut turned_off = Vec::new();
    let mut is_value = false;
    arguments.retain_mut(|argument| {
        let text = argument.to_str().and_then(|text| text.strip_prefix("--")).unwrap_or_default().to_owned();
        if std::mem::take(&mut is_value) {
            return true;
        }
        let Some((name, value)) = text.split_once('=') else {
            is_value = option(&text).is_some_and(Arg::is_allow_hyphen_values_set);
            return true;
        };
        let is_flag = option(name).is_some_and(|option| matches!(option.get_action(), ArgAction::SetTrue));
        match value {
            "true" if is_flag => *argument = format!("--{name}").into(),
            "false" if is_flag => {
                turned_off.push(name.to_owned());
                return false;
            }
            _ => {}
        }
        true
    });
    turned_off
}

/// The command line, with the settings of any `--config` added.
pub fn expand(mut arguments: Vec<OsString>) -> Result<Vec<OsString>> {
    // Only options without a value may come before the command's name.
    let name = arguments.iter().skip(1).position(|word| !word.to_string_lossy().starts_with('-'));
    if name.is_none_or(|at| arguments[at + 1] != "train") {
        return Ok(arguments);
    }
    let command = train_command();
    let turned_off = take_turned_off(&mut arguments, &command);
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let given = matches.as_ref().and_then(|matches| matches.subcommand_matches("train"));
    let Some((given, path)) = given.and_then(|given| Some((given, given.get_one::<PathBuf>("config")?))) else {
        return Ok(arguments);
    };
    let folder = path.parent().unwrap_or(Path::new(""));
    let added = read(path).and_then(|table| words(&table, folder, &command, given, &turned_off));
    let place = arguments.iter().position(|word| word == "train").map_or(arguments.len(), |at| at + 1);
    arguments.splice(place..place, added.with_context(|| path.display().to_string())?);
    Ok(arguments)
}
