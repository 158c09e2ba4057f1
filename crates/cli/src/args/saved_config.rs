//! `train.toml`: the settings that repeat a run.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use clap::ArgMatches;
use tightfit_trainer::relative_path;
use toml::{Table, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::config::{is_given, is_path, read, train_command, word};

pub const FILE: &str = "train.toml";
const TITLE: &str = "# tightfit train --config train.toml --out DIR\n";
/// The start of the second line, which the first release's files lack. A hash of the settings follows.
const SEAL: &str = "# Once it is edited, tightfit leaves this file alone. It has the hash ";
/// Options that are about one invocation, and not about the run.
const NOT_SAVED: [&str; 13] = [
    "config",
    "out",
    "overwrite",
    "resume",
    "json",
    "dry-run",
    "threads",
    "budget",
    "streaming",
    "checkpointing",
    "save-every",
    "save-minutes",
    "no-checkpoints",
];

/// A number if that spells the same text.
fn typed(text: String) -> Value {
    let number = text.parse().map(Value::Integer).or(text.parse().map(Value::Float)).ok();
    number.filter(|number| word("", number).is_ok_and(|again| again == text)).unwrap_or(Value::String(text))
}

/// The options that were `given`, with paths relative to `folder`. A pipe cannot be named again, and is left out.
pub fn given_settings(given: &ArgMatches, folder: &Path) -> Table {
    let mut table = Table::new();
    for option in train_command().get_arguments().filter(|option| is_given(given, option)) {
        let name = option.get_long().unwrap_or("model");
        // The model on the command line comes before that of a file.
        if NOT_SAVED.contains(&name) || table.contains_key(name) {
            continue;
        }
        if !option.get_action().takes_values() {
            table.insert(name.into(), true.into());
            continue;
        }
        let value = |raw: &OsStr| match is_path(option) || name == "model" && Path::new(raw).exists() {
            true => relative_path(raw.as_ref(), folder).map(Value::String),
            false => Some(typed(raw.to_string_lossy().into_owned())),
        };
        let values: Option<Vec<Value>> =
            given.get_raw(option.get_id().as_str()).into_iter().flatten().map(value).collect();
        if let Some(mut values) = values {
            table.insert(name.into(), if values.len() == 1 { values.remove(0) } else { values.into() });
        }
    }
    table
}

/// The file's text, from what was given and what was `chosen`.
pub fn text(mut given: Table, chosen: impl IntoIterator<Item = (&'static str, String)>) -> Result<String> {
    given.extend(chosen.into_iter().map(|(name, text)| (name.to_owned(), typed(text))));
    let settings = toml::to_string(&given)?;
    Ok(format!("{TITLE}{SEAL}{:016x}\n{settings}", xxh3_64(settings.as_bytes())))
}

/// Whether the file in `folder` is as a run wrote it, and so holds none of the user's work.
pub fn is_ours(folder: &Path) -> bool {
    let text = std::fs::read_to_string(folder.join(FILE)).unwrap_or_default();
    let Some(rest) = text.strip_prefix(TITLE) else { return false };
    match rest.strip_prefix(SEAL).and_then(|rest| rest.split_once('\n')) {
        Some((hash, settings)) => hash == format!("{:016x}", xxh3_64(settings.as_bytes())),
        None => !rest.contains("\n#") && !rest.starts_with('#'),
    }
}

/// The settings in the file in `folder`.
pub fn settings_in(folder: &Path) -> Option<Table> {
    read(&folder.join(FILE)).ok()
}
