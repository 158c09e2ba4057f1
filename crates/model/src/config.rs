//! Typed reading of `config.json`, with errors that name the field.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Error;

/// The name of the file that describes a model.
pub const CONFIG_FILE: &str = "config.json";

/// Reads a config. Python writes a bare `Infinity` or `NaN`, which JSON lacks, and those become strings.
pub(crate) fn read_config(path: &Path) -> Result<Map<String, Value>, Error> {
    match tightfit_store::internal::read_json(path) {
        Ok(config) => Ok(config),
        Err(error) => read_python_json(path).ok_or(error.into()),
    }
}

fn read_python_json(path: &Path) -> Option<Map<String, Value>> {
    let text = std::fs::read_to_string(path).ok()?;
    let text = text.trim_start_matches('\u{FEFF}');
    serde_json::from_str(&quote_non_finite(text)).ok()
}

/// Puts quotes around each `Infinity` and `NaN` that is outside a string.
fn quote_non_finite(text: &str) -> String {
    const WORDS: [&str; 3] = ["-Infinity", "Infinity", "NaN"];
    let mut quoted = String::new();
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        if !is_in_string && let Some(word) = WORDS.into_iter().find(|word| rest.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            rest = &rest[word.len()..];
            continue;
        }
        if next == '"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = next == '\\' && !is_escaped;
        quoted.push(next);
        rest = &rest[next.len_utf8()..];
    }
    quoted
}

/// A JSON object of a config. A field that is null counts as absent, and one of the wrong type is an error.
#[derive(Clone, Copy)]
pub(crate) struct Fields<'a> {
    /// The file that errors name.
    pub path: &'a Path,
    /// The enclosing field, if the object is nested.
    pub parent: Option<&'a str>,
    pub map: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    /// An error about a field. `problem` continues the sentence "`field` …".
    pub fn error(&self, field: &str, problem: impl ToString) -> Error {
        let field = match self.parent {
            Some(parent) => format!("{parent}.{field}"),
            None => field.into(),
        };
        Error::Config { path: self.path.into(), field, problem: problem.to_string() }
    }

    pub fn get(&self, field: &str) -> Option<&'a Value> {
        self.map.get(field).filter(|value| !value.is_null())
    }

    /// Reads a field with `parse`. If that gives `None`, the error says that the field must be `expected`.
    fn parsed<T>(
        &self,
        field: &str,
        expected: &str,
        parse: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.get(field) else { return Ok(None) };
        match parse(value) {
            Some(parsed) => Ok(Some(parsed)),
            None => Err(self.error(field, format!("is {value}, but must be {expected}"))),
        }
    }

    /// A whole number from 1 to `max`. The limit keeps every size that is computed from a config far from overflow.
    pub fn count(&self, field: &str, max: usize) -> Result<Option<usize>, Error> {
        self.parsed(field, &format!("a whole number from 1 to {max}"), |value| {
            let count = usize::try_from(value.as_u64()?).ok()?;
            if (1..=max).contains(&count) { Some(count) } else { None }
        })
    }

    /// Like [`count`](Self::count), for a field that must be there.
    pub fn required_count(&self, field: &str, max: usize) -> Result<usize, Error> {
        self.required(field, |config, field| config.count(field, max))
    }

    /// A small whole number, which is 0 if the field is absent.
    pub fn count_or_zero(&self, field: &str) -> Result<usize, Error> {
        let count =
            self.parsed(field, "a whole number from 0 to 65535", |value| u16::try_from(value.as_u64()?).ok())?;
        Ok(count.unwrap_or(0).into())
    }

    /// A positive number that an f32 can hold.
    pub fn positive(&self, field: &str) -> Result<Option<f64>, Error> {
        let is_valid = |number: &f64| *number > 0.0 && (*number as f32).is_normal();
        self.parsed(field, "a positive number", |value| value.as_f64().filter(is_valid))
    }

    pub fn flag(&self, field: &str) -> Result<Option<bool>, Error> {
        self.parsed(field, "true or false", Value::as_bool)
    }

    /// Whether a flag is there and true.
    pub fn is_true(&self, field: &str) -> Result<bool, Error> {
        Ok(self.flag(field)? == Some(true))
    }

    pub fn text(&self, field: &str) -> Result<Option<&'a str>, Error> {
        self.parsed(field, "a string", Value::as_str)
    }

    pub fn object(&self, field: &'a str) -> Result<Option<Fields<'a>>, Error> {
        let map = self.parsed(field, "an object", Value::as_object)?;
        Ok(map.map(|map| Fields { path: self.path, parent: Some(field), map }))
    }

    /// Reads a field that must be there, with one of the methods above.
    pub fn required<T>(&self, field: &str, read: impl Fn(&Self, &str) -> Result<Option<T>, Error>) -> Result<T, Error> {
        read(self, field)?.ok_or_else(|| self.error(field, "is missing"))
    }

    /// Refuses a field that is set to anything but the one value that is implemented.
    pub fn only(&self, field: &str, supported: Value) -> Result<(), Error> {
        let Some(value) = self.get(field) else { return Ok(()) };
        // As JSON values, 1 and 1.0 differ.
        let is_same_number = value.is_number() && value.as_f64() == supported.as_f64();
        if *value == supported || is_same_number {
            return Ok(());
        }
        Err(self.error(field, format!("is {value}, but only {supported} is supported")))
    }
}
