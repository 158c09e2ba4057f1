//! Typed reading of `config.json`, with errors that name the field.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;

/// The file that describes a model.
pub const CONFIG_FILE: &str = "config.json";

/// Reads a config as Python does: its JSON has a bare `Infinity` and `NaN`, which become strings.
pub(crate) fn read_config(path: &Path) -> Result<Map<String, Value>, Error> {
    let lenient = || {
        let text = std::fs::read_to_string(path).ok()?;
        serde_json::from_str(&quote_non_finite(text.trim_start_matches('\u{FEFF}'))).ok()
    };
    tightfit_store::read_json(path).or_else(|error| lenient().ok_or(error.into()))
}

fn quote_non_finite(mut rest: &str) -> String {
    let (mut quoted, mut in_string, mut escaped) = (String::new(), false, false);
    while let Some(next) = rest.chars().next() {
        if let Some(word) = ["-Infinity", "Infinity", "NaN"].iter().find(|word| !in_string && rest.starts_with(**word))
        {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    quoted
}

/// A JSON object of a config. A field that is null counts as absent.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    pub path: &'a Path,
    /// The enclosing field, if the object is nested.
    pub parent: Option<&'a str>,
    pub map: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn error(&self, field: &str, problem: impl ToString) -> Error {
        let field = self.parent.map_or(field.into(), |parent| format!("{parent}.{field}"));
        Error::Config { path: self.path.into(), field, problem: problem.to_string() }
    }

    pub fn get(&self, field: &str) -> Option<&'a Value> {
        self.map.get(field).filter(|value| !value.is_null())
    }

    fn typed<T>(&self, field: &str, kind: &str, parse: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>, Error> {
        let parse = |value| parse(value).ok_or_else(|| self.error(field, format!("is {value}, but must be {kind}")));
        self.get(field).map(parse).transpose()
    }

    /// `max` keeps every size computed from the config far from overflow.
    pub fn count(&self, field: &str, max: usize) -> Result<Option<usize>, Error> {
        let parse = |value: &Value| value.as_u64()?.try_into().ok().filter(|count| (1..=max).contains(count));
        self.typed(field, &format!("a whole number from 1 to {max}"), parse)
    }

    /// A count that must be there.
    pub fn size(&self, field: &str, max: usize) -> Result<usize, Error> {
        self.required(field, |config, field| config.count(field, max))
    }

    /// A small number that may be 0, and is if absent.
    pub fn index(&self, field: &str) -> Result<usize, Error> {
        let parse = |value: &Value| u16::try_from(value.as_u64()?).ok().map(usize::from);
        Ok(self.typed(field, "a whole number from 0 to 65535", parse)?.unwrap_or(0))
    }

    pub fn positive(&self, field: &str) -> Result<Option<f64>, Error> {
        self.typed(field, "a positive number", |value| value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal()))
    }

    pub fn flag(&self, field: &str) -> Result<Option<bool>, Error> {
        self.typed(field, "true or false", Value::as_bool)
    }

    pub fn text(&self, field: &str) -> Result<Option<&'a str>, Error> {
        self.typed(field, "a string", Value::as_str)
    }

    pub fn object(&self, field: &'a str) -> Result<Option<Fields<'a>>, Error> {
        Ok(self.typed(field, "an object", Value::as_object)?.map(|map| Fields { parent: Some(field), map, ..*self }))
    }

    pub fn required<T>(&self, field: &str, read: impl Fn(&Self, &str) -> Result<Option<T>, Error>) -> Result<T, Error> {
        read(self, field)?.ok_or_else(|| self.error(field, "is missing"))
    }

    /// Refuses a field that is set to anything but the one value that is implemented.
    pub fn only(&self, field: &str, supported: Value) -> Result<(), Error> {
        let same = |value: &Value| *value == supported || value.is_number() && value.as_f64() == supported.as_f64();
        match self.get(field) {
            Some(value) if !same(value) => {
                Err(self.error(field, format!("is {value}, but only {supported} is supported")))
            }
            _ => Ok(()),
        }
    }
}
