//! JSON to and from a template's values. `tojson` writes as Python's `json.dumps` does, which models were trained on.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};
use serde_json::Value as Json;

pub(super) fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.as_str().into(),
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(name, value)| (name.as_str(), to_value(value)))),
    }
}

struct Style {
    indent: Option<usize>,
    sort_keys: bool,
    ensure_ascii: bool,
    separators: [String; 2],
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<Value, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(64));
    let given = options.get::<Option<Vec<String>>>("separators")?.and_then(|given| given.try_into().ok());
    let style = Style {
        indent,
        sort_keys: options.get::<Option<bool>>("sort_keys")? == Some(true),
        ensure_ascii: options.get::<Option<bool>>("ensure_ascii")? == Some(true),
        separators: given.unwrap_or_else(|| [if indent.is_some() { "," } else { ", " }, ": "].map(String::from)),
    };
    options.assert_all_used()?;
    style.write(value, 0).map(Value::from_safe_string)
}

impl Style {
    fn string(&self, text: &str) -> String {
        let escape = |letter: char| match self.ensure_ascii && !letter.is_ascii() {
            true => letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
            false => letter.to_string(),
        };
        Json::from(text).to_string().chars().map(escape).collect()
    }

    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        let ([open, close], items): (_, Result<Vec<String>, Error>) = match value.kind() {
            ValueKind::Undefined | ValueKind::None => return Ok("null".into()),
            ValueKind::Bool => return Ok(value.is_true().to_string()),
            ValueKind::Number => return Ok(value.to_string()),
            ValueKind::Seq | ValueKind::Iterable => {
                (["[", "]"], value.try_iter()?.map(|item| self.write(&item, depth + 1)).collect())
            }
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    Ok(self.string(&key.to_string())
                        + &self.separators[1]
                        + &self.write(&value.get_item(key)?, depth + 1)?)
                };
                (["{", "}"], keys.iter().map(entry).collect())
            }
            _ => return Ok(self.string(&value.to_string())),
        };
        let items = items?;
        let line = |depth: usize| {
            self.indent
                .filter(|_| !items.is_empty())
                .map(|indent| format!("\n{:1$}", "", indent * depth))
                .unwrap_or_default()
        };
        Ok(format!(
            "{open}{}{}{}{close}",
            line(depth + 1),
            items.join(&(self.separators[0].clone() + &line(depth + 1))),
            line(depth)
        ))
    }
}
