//! The options of training in a TOML file, whose keys are their names.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Method, Precision};
use toml::{Table, Value};

use super::named::{Field, Hint, NamedOptions, SettingValue, find, hint, normalized};
use super::{TrainOptions, saved};
use crate::Error;
use crate::paths::relative_path;

const MOST_BYTES: u64 = 1 << 20;

/// A key of the file as it is spelled there, and its value.
struct Entry {
    key: String,
    value: SettingValue,
}

/// A TOML file with options of training. Its sections only group the keys.
pub struct ConfigFile {
    path: PathBuf,
    entries: Vec<Entry>,
    wants_json: bool,
}

impl ConfigFile {
    /// Reads the file, which is in UTF-8 or starts with a byte-order mark.
    ///
    /// # Errors
    /// [`Error::Usage`] if it cannot be read, is larger than 1 MiB or is not TOML.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut file = Self { path: path.into(), entries: Vec::new(), wants_json: false };
        let text = read_text(path).map_err(|problem| file.error(problem.into()))?;
        let table = parse(&text).map_err(|problem| file.error(problem.into()))?;
        for (key, value) in table {
            match value {
                Value::Table(section) => {
                    for (key, value) in section {
                        file.add(key, &value)?;
                    }
                }
                _ => file.add(key, &value)?,
            }
        }
        // A run writes its precision, unless it is from a release that had only f32.
        let has_precision = file.entries.iter().any(|entry| normalized(&entry.key) == "precision");
        if saved::has_title(&text) && !has_precision {
            file.add("precision".into(), &"f32".into())?;
        }
        Ok(file)
    }

    fn add(&mut self, key: String, value: &Value) -> Result<(), Error> {
        let value = setting_value(value)
            .map_err(|kind| self.error(message!("`{key}` is a {kind}, but must be text or a number")))?;
        if normalized(&key) != "json" {
            self.entries.push(Entry { key, value });
            return Ok(());
        }
        let SettingValue::Bool(wants_json) = value else {
            return Err(self.error(message!("`{key}` must be true or false")));
        };
        self.wants_json = wants_json;
        Ok(())
    }

    /// Whether the file has `json = true`, which is no option of the run but tells the command how to print.
    pub fn wants_json(&self) -> bool {
        self.wants_json
    }

    /// Sets the options that the file has. The options named in `given` were set by the caller and come first: they
    /// keep their values, and rule out those keys of the file that conflict with them.
    ///
    /// # Errors
    /// [`Error::Usage`] with the file and the key, if a key is unknown, is there twice or has a bad value.
    pub fn fill(&self, options: &mut TrainOptions, given: &[&str]) -> Result<(), Error> {
        let mut fields = options.named_fields();
        // One file cannot name another.
        fields.retain(|field| field.name != "config");
        let mut seen = Vec::new();
        for Entry { key, value } in &self.entries {
            let found = find(&fields, key, value).ok_or_else(|| self.error(unknown_key(&fields, key)))?;
            if seen.contains(&found.index) {
                return Err(self.error(message!("`{key}` is there twice")));
            }
            seen.push(found.index);
            if is_overruled(&fields[found.index], &fields, given) {
                continue;
            }
            let field = &mut fields[found.index];
            let value = self.with_paths_resolved(field, found.value);
            field.slot.set(&value).map_err(|problem| self.error(problem.of(message!("`{key}`"))))?;
        }
        drop(fields);
        // The file's int8 was for frozen weights, and the caller's method leaves none.
        let precision = &mut options.job.resources.precision;
        if given.contains(&"method") && options.job.method == Method::Full && !given.contains(&"precision") {
            precision.take_if(|precision| *precision == Precision::Int8);
        }
        Ok(())
    }

    /// The value, with any path in it starting from the working folder instead of the file's.
    fn with_paths_resolved(&self, field: &Field<'_>, value: SettingValue) -> SettingValue {
        let folder = self.path.parent().unwrap_or(Path::new(""));
        match value {
            SettingValue::List(items) => {
                SettingValue::List(items.into_iter().map(|item| self.with_paths_resolved(field, item)).collect())
            }
            SettingValue::Text(text) if names_a_path(field, &text, folder) => {
                SettingValue::Text(from_working_folder(folder, Path::new(&text)))
            }
            other => other,
        }
    }

    fn error(&self, problem: Message) -> Error {
        Error::Usage(message!("{}: {}", self.path.display().to_string(), problem))
    }
}

fn read_text(path: &Path) -> Result<String, String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(file.take(MOST_BYTES + 1));
    let mut text = String::new();
    decoder.read_to_string(&mut text).map_err(|error| format!("save it as UTF-8: {error}"))?;
    if text.len() as u64 > MOST_BYTES {
        return Err("it is larger than 1 MiB".into());
    }
    Ok(text)
}

fn parse(text: &str) -> Result<Table, String> {
    text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        let line = 1 + before.matches('\n').count();
        format!("line {line} is not valid TOML: {}", error.message())
    })
}

/// Converts a value, or returns the name of its type if no option takes that type.
fn setting_value(value: &Value) -> Result<SettingValue, &'static str> {
    Ok(match value {
        Value::Boolean(is_on) => SettingValue::Bool(*is_on),
        Value::String(text) => SettingValue::Text(text.replace("\r\n", "\n").into()),
        Value::Integer(number) => SettingValue::Text(number.to_string().into()),
        Value::Float(number) => SettingValue::Text(number.to_string().into()),
        Value::Array(items) => SettingValue::List(items.iter().map(setting_value).collect::<Result<_, _>>()?),
        Value::Table(_) | Value::Datetime(_) => return Err(value.type_str()),
    })
}

/// An option's name as files usually spell it.
pub(super) fn key_for(name: &str) -> String {
    name.replace('_', "-")
}

fn unknown_key(fields: &[Field<'_>], key: &str) -> Message {
    let advice = match hint(fields, key) {
        Some(Hint::OurName(name)) => format!(". Here that is `{}`", key_for(name)),
        Some(Hint::Similar(name)) => format!(". Did you mean `{}`?", key_for(name)),
        None => String::new(),
    };
    message!("`{key}` is not an option of tightfit train{advice}")
}

/// Whether the caller set `field` itself, or an option that conflicts with it. A flag that is off conflicts with nothing.
fn is_overruled(field: &Field<'_>, fields: &[Field<'_>], given: &[&str]) -> bool {
    let is_given = |field: &Field<'_>| given.contains(&field.name);
    let rules_out =
        |other: &Field<'_>| is_given(other) && !other.words().is_empty() && other.is_in_conflict_with(field);
    is_given(field) || fields.iter().any(rules_out)
}

/// A model may be a Hugging Face id, so it counts as a path only if it starts with a dot or lies beside the file.
fn names_a_path(field: &Field<'_>, text: &OsStr, folder: &Path) -> bool {
    if field.may_name_a_path() {
        return text.as_encoded_bytes().starts_with(b".") || folder.join(text).exists();
    }
    field.slot.holds_paths() && !field.names_data_set(text.as_ref(), folder)
}

/// A `path` that starts from `folder`, as the user would have typed it in the working folder.
fn from_working_folder(folder: &Path, path: &Path) -> OsString {
    let joined = folder.join(path);
    if path.is_relative()
        && let Some(shorter) = relative_path(&joined, Path::new("."))
    {
        return shorter.into();
    }
    joined.into()
}
