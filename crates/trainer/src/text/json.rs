//! JSON to and from a template's values. `tojson` writes as Python's `json.dumps` does, which models were trained on.

use std::fmt::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde_json::{Number, Value as Json};

use super::escaping::ESCAPE;

/// More than a data file may have. A template could otherwise nest lists until the stack overflows.
const MOST_LEVELS: usize = 256;
const MOST_INDENT: usize = 64;
/// What minijinja's unit of fuel pays for.
const BYTES_PER_FUEL: usize = 64;

pub(super) fn to_value(json: &Json) -> Value {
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
pub(super) fn python_float(value: &Value) -> Option<String> {
    if value.kind() != ValueKind::Number || value.is_integer() {
        return None;
    }
    let scientific = format!("{:e}", f64::try_from(value.clone()).ok()?);
    let (digits, exponent) = scientific.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    (!(-4..16).contains(&exponent)).then(|| format!("{digits}e{exponent:+03}"))
}

/// The arguments of `json.dumps`.
pub(crate) struct Style {
    indent: Option<usize>,
    sort_keys: bool,
    ensure_ascii: bool,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
}

pub(super) fn tojson(state: &State<'_, '_>, value: &Value, options: Kwargs) -> Result<Value, Error> {
    let mut style = Style::indented(options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MOST_INDENT)));
    style.sort_keys = options.get::<Option<bool>>("sort_keys")? == Some(true);
    style.ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    if let Some(given) = options.get::<Option<Vec<String>>>("separators")?.and_then(|given| given.try_into().ok()) {
        style.separators = given;
    }
    options.assert_all_used()?;
    // A list can hold one value many times over, so the text may be far larger than what the template has paid for.
    let pay = |bytes: usize| state.consume_fuel(1 + (bytes / BYTES_PER_FUEL) as u64);
    let mut writer = Writer { style: &style, pay: &pay, text: String::new(), paid: 0 };
    writer.value(value, 0)?;
    Ok(Value::from_safe_string(writer.text))
}

impl Style {
    /// Python's defaults. Without an indent, all is on one line.
    pub fn indented(indent: Option<usize>) -> Self {
        let separators = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
        Self { indent, sort_keys: false, ensure_ascii: false, separators }
    }

    pub fn write(&self, json: &Json) -> Option<String> {
        let mut writer = Writer { style: self, pay: &|_| Ok(()), text: String::new(), paid: 0 };
        writer.value(&to_value(json), 0).ok().map(|()| writer.text)
    }
}

struct Writer<'a> {
    style: &'a Style,
    /// Is told of new bytes, and fails if they are too many.
    pay: &'a dyn Fn(usize) -> Result<(), Error>,
    text: String,
    paid: usize,
}

impl Writer<'_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MOST_LEVELS {
            return Err(Error::new(ErrorKind::InvalidOperation, "a value is nested too deeply for `tojson`"));
        }
        match value.kind() {
            ValueKind::Undefined | ValueKind::None => self.text += "null",
            ValueKind::Bool => self.text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number => self.text += &python_float(value).unwrap_or_else(|| value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.list(['[', ']'], value.try_iter()?, depth, |writer, item| writer.value(&item, depth + 1))?
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.style.sort_keys {
                    keys.sort();
                }
                self.list(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.string(&key.to_string());
                    writer.text += &writer.style.separators[1];
                    writer.value(&value.get_item(&key)?, depth + 1)
                })?
            }
            _ => self.string(&value.to_string()),
        }
        (self.pay)(self.text.len() - self.paid)?;
        self.paid = self.text.len();
        Ok(())
    }

    fn list(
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
                self.text += &self.style.separators[0];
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

    fn string(&mut self, text: &str) {
        for letter in Json::from(text).to_string().chars() {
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
