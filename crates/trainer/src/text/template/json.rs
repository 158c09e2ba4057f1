//! Converts between JSON and a template's values.
//!
//! The `tojson` filter writes exactly as Python's `json.dumps` does, since that is the text that models were trained on.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::{Number, Value as Json};

use crate::text::escaping::ESCAPE;

/// The deepest nesting that is written. It is more than a data file may have, and keeps a template from nesting lists
/// until the stack overflows.
const MOST_LEVELS: usize = 256;
const MOST_INDENT: usize = 64;
/// How many bytes of output one unit of minijinja's fuel pays for.
const BYTES_PER_FUEL: usize = 64;

/// A JSON value as a template's value. An object keeps the order of its keys.
pub fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number_value(number),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(name, value)| (name.as_str(), to_value(value)))),
    }
}

fn number_value(number: &Number) -> Value {
    match (number.as_i64(), number.as_i128()) {
        (Some(small), _) => small.into(),
        (_, Some(large)) => large.into(),
        _ => number.as_f64().into(),
    }
}

/// A float as Python prints it, if it has an exponent there. minijinja never writes one.
pub fn python_float(value: &Value) -> Option<String> {
    if value.kind() != ValueKind::Number || value.is_integer() {
        return None;
    }
    let scientific = format!("{:e}", f64::try_from(value.clone()).ok()?);
    let (digits, exponent) = scientific.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    if (-4..16).contains(&exponent) {
        return None;
    }
    Some(format!("{digits}e{exponent:+03}"))
}

/// The arguments of `json.dumps`.
pub struct JsonStyle {
    indent: Option<usize>,
    sort_keys: bool,
    ensure_ascii: bool,
    item_separator: String,
    key_separator: String,
}

/// The `tojson` filter.
pub fn tojson(state: &State<'_, '_>, value: &Value, options: Kwargs) -> Result<Value, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let mut style = JsonStyle::indented(indent.map(|indent| indent.min(MOST_INDENT)));
    style.sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    style.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    let separators: Option<Vec<String>> = options.get("separators")?;
    if let Some([item_separator, key_separator]) = separators.as_deref() {
        style.item_separator = item_separator.clone();
        style.key_separator = key_separator.clone();
    }
    options.assert_all_used()?;
    // A list can hold one value many times over, so the text may be far larger than what the template has paid for.
    let charge = |bytes: usize| state.consume_fuel(1 + (bytes / BYTES_PER_FUEL) as u64);
    let mut writer = JsonWriter { style: &style, charge: &charge, text: String::new(), charged_bytes: 0 };
    writer.write_value(value, 0)?;
    Ok(Value::from_safe_string(writer.text))
}

impl JsonStyle {
    /// Python's defaults. Without an indent, all is on one line.
    pub fn indented(indent: Option<usize>) -> Self {
        let item_separator = if indent.is_some() { "," } else { ", " };
        Self {
            indent,
            sort_keys: false,
            ensure_ascii: false,
            item_separator: item_separator.into(),
            key_separator: ": ".into(),
        }
    }

    /// The text that `tojson` gives for `json` in this style, unless it is nested too deeply.
    pub fn write(&self, json: &Json) -> Option<String> {
        let mut writer = JsonWriter { style: self, charge: &|_| Ok(()), text: String::new(), charged_bytes: 0 };
        writer.write_value(&to_value(json), 0).ok()?;
        Some(writer.text)
    }
}

struct JsonWriter<'a> {
    style: &'a JsonStyle,
    /// Takes fuel for a number of new bytes, and fails if there is none left.
    charge: &'a dyn Fn(usize) -> Result<(), Error>,
    text: String,
    /// How much of `text` has been charged for.
    charged_bytes: usize,
}

impl JsonWriter<'_> {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MOST_LEVELS {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply for `tojson`"));
        }
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &python_float(value).unwrap_or_else(|| value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.write_items(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.write_value(&item, depth + 1)
                })?
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.style.sort_keys {
                    keys.sort();
                }
                self.write_items(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.write_string(&key.to_string());
                    writer.text += &writer.style.key_separator;
                    writer.write_value(&value.get_item(&key)?, depth + 1)
                })?
            }
            _ => self.write_string(&value.to_string()),
        }
        (self.charge)(self.text.len() - self.charged_bytes)?;
        self.charged_bytes = self.text.len();
        Ok(())
    }

    /// Writes a list's or an object's items between its brackets.
    fn write_items(
        &mut self,
        [open, close]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        write: impl Fn(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.text.push(open);
        let mut is_empty = true;
        for item in items {
            if !is_empty {
                self.text += &self.style.item_separator;
            }
            is_empty = false;
            self.new_line(depth + 1);
            write(self, item)?;
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(close);
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = self.style.indent {
            self.text.push('\n');
            self.text += &" ".repeat(indent * depth);
        }
    }

    fn write_string(&mut self, text: &str) {
        for letter in Json::from(text).to_string().chars() {
            // The escape character has to stay as it is, so that it can be taken out again.
            if !self.style.ensure_ascii || letter.is_ascii() || letter == ESCAPE {
                self.text.push(letter);
                continue;
            }
            for unit in letter.encode_utf16(&mut [0; 2]) {
                let _ = write!(self.text, "\\u{unit:04x}");
            }
        }
    }
}
