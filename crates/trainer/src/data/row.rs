//! A row's fields, whatever file they came from. Letter case and spaces around their names do not matter.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// The most fields in a row, and so in a header.
pub(super) const MOST_FIELDS: usize = 1 << 16;

#[derive(Clone, Debug)]
struct Field {
    key: String,
    name: String,
    value: Value,
}

#[derive(Clone, Debug)]
pub(super) struct Row(Vec<Field>);

pub(super) fn key_of(name: &str) -> String {
    name.trim().to_lowercase()
}

pub(super) fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let shown = |name: &str| format!("`{}`", name.chars().take(40).collect::<String>().escape_debug());
    let names: Vec<_> = names.into_iter().take(12).map(shown).collect();
    if names.is_empty() { "none".into() } else { names.join(", ") }
}

impl Row {
    pub fn from_fields(fields: impl IntoIterator<Item = (String, Value)>) -> Result<Self, String> {
        let fields: Vec<_> =
            fields.into_iter().map(|(name, value)| Field { key: key_of(&name), name, value }).collect();
        let mut seen = HashSet::new();
        match fields.iter().find(|field| !seen.insert(&field.key)) {
            Some(field) => Err(format!("it has the field {} twice. Remove one", quoted([&*field.key]))),
            None => Ok(Self(fields)),
        }
    }

    pub fn from_value(value: &Value) -> Result<Self, String> {
        Self::from_fields(value.as_object().ok_or("it is not a JSON object")?.clone())
    }

    pub fn parse(line: &str) -> Result<Self, String> {
        let Parsed(row) = serde_json::from_str(line).map_err(|error| {
            let reason = error.to_string().replace("at line 1 column", "at column");
            format!("it is not valid JSON: {reason}. Each line must be one whole JSON object")
        })?;
        row
    }

    /// The row as it was written.
    pub fn to_object(&self) -> Map<String, Value> {
        self.0.iter().map(|field| (field.name.clone(), field.value.clone())).collect()
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|field| field.key.as_str())
    }

    /// Whether it names the field, even as null.
    pub fn declares(&self, key: &str) -> bool {
        self.keys().any(|own| own == key)
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|field| field.key == key).map(|field| &field.value).filter(|value| !value.is_null())
    }

    /// A field that may be absent or blank.
    pub fn optional_text(&self, key: &str) -> Result<Option<String>, String> {
        match self.get(key) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.replace("\r\n", "\n")).filter(|text| !text.trim().is_empty())),
            Some(scalar @ (Value::Number(_) | Value::Bool(_))) => Ok(Some(scalar.to_string())),
            Some(_) => Err(format!("`{key}` is a list or an object, but must be text")),
        }
    }

    pub fn text(&self, key: &str) -> Result<String, String> {
        let state = if self.get(key).is_some() { "empty" } else { "missing or empty" };
        self.optional_text(key)?.ok_or_else(|| format!("`{key}` is {state}. Fill it in, or remove the row"))
    }

    /// A list, which a table's cell has as JSON. An empty one counts as absent.
    pub fn list(&self, key: &str) -> Result<Option<Vec<Value>>, String> {
        let list = match self.get(key) {
            None => return Ok(None),
            Some(Value::String(text)) if text.trim().is_empty() => return Ok(None),
            Some(Value::String(text)) => serde_json::from_str(text).ok(),
            Some(value) => value.as_array().cloned(),
        };
        list.map(|list| Some(list).filter(|list| !list.is_empty())).ok_or_else(|| format!("`{key}` is not a list"))
    }
}

/// Any JSON value, as a row if it is one. Unlike a map, it notices a repeated key.
pub(super) struct Parsed(pub Result<Row, String>);

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parsed(Err("it is not a JSON object".into())))
    }
}

macro_rules! not_rows {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Parsed {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    not_rows!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, elements: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(elements).map(|_| self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let mut fields = Vec::new();
        while let Some(field) = map.next_entry()? {
            fields.push(field);
            if fields.len() > MOST_FIELDS {
                return Err(serde::de::Error::custom(format!("a row has more than {MOST_FIELDS} fields")));
            }
        }
        Ok(Self(Row::from_fields(fields)))
    }
}
