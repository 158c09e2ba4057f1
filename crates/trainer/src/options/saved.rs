//! `train.toml`: the options that repeat a run.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use toml::Value;

use super::TrainOptions;
use super::config_file::key_for;
use super::named::{Field, NamedOptions};
use crate::Error;
use crate::paths::relative_path;
use crate::seal::Seal;

pub(crate) const FILE: &str = "train.toml";
/// The first line. The second is a seal of all that follows it, which the first release's files lack.
const TITLE: &str = "# tightfit train --config train.toml --out DIR\n";

/// The text of the file in `folder`. The caller has filled in the options that the run chose for itself.
pub(crate) fn text(options: &TrainOptions, folder: &Path) -> Result<String, Error> {
    let mut options = options.clone();
    let mut table = BTreeMap::new();
    for field in options.named_fields().iter().filter(|field| field.is_saved) {
        if let Some(value) = saved_value(field, folder) {
            table.insert(key_for(field.name), value);
        }
    }
    let settings = toml::to_string(&table).map_err(|error| Error::content(&folder.join(FILE), error))?;
    Ok(format!("{TITLE}{}{settings}", Seal::TOML.line(&settings)))
}

/// An option's value, with paths relative to `folder`. There is none if the option is unset, or if it names a pipe,
/// which cannot be named again.
fn saved_value(field: &Field<'_>, folder: &Path) -> Option<Value> {
    let mut values = Vec::new();
    for word in field.words() {
        let path = Path::new(&word);
        if field.slot.is_flag() {
            values.push(Value::Boolean(true));
        } else if field.names_data_set(path, Path::new("")) {
            values.push(Value::String(word.to_string_lossy().into()));
        } else if field.slot.holds_paths() || field.may_name_a_path() && path.exists() {
            values.push(Value::String(relative_path(path, folder)?));
        } else {
            values.push(number_or_text(&word));
        }
    }
    if values.len() > 1 { Some(Value::Array(values)) } else { values.pop() }
}

/// A word as a number, if reading that number gives back the very same word.
fn number_or_text(word: &OsStr) -> Value {
    let text = word.to_string_lossy().into_owned();
    match (text.parse::<i64>(), text.parse::<f64>()) {
        (Ok(integer), _) if integer.to_string() == text => Value::Integer(integer),
        (Err(_), Ok(float)) if float.to_string() == text => Value::Float(float),
        _ => Value::String(text),
    }
}

/// Whether a run wrote this `text`, which may have been edited since.
pub(super) fn has_title(text: &str) -> bool {
    text.starts_with(TITLE.trim_end())
}

/// Whether the file in `folder` is as a run wrote it, and so holds none of the user's work.
pub(crate) fn is_ours(folder: &Path) -> bool {
    let text = std::fs::read_to_string(folder.join(FILE)).unwrap_or_default();
    let Some(rest) = text.strip_prefix(TITLE) else { return false };
    if rest.starts_with(&Seal::TOML.prefix()) {
        return rest.split_once('\n').is_some_and(|(_, settings)| rest.starts_with(&Seal::TOML.line(settings)));
    }
    // The first release wrote no other comment than the title.
    !rest.lines().any(|line| line.starts_with('#'))
}
