//! A row's fields, whatever file they came from. Letter case and spaces around their names do not matter.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::cell::{Cell, json_as_text, json_for_template, json_string};

/// The most fields in a row, and so in a header.
pub(super) const MOST_FIELDS: usize = 1 << 16;

#[derive(Clone, Debug)]
struct Field {
    key: String,
    name: String,
    value: Cell,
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
    pub fn from_fields(fields: impl IntoIterator<Item = (String, Cell)>) -> Result<Self, String> {
        let fields: Vec<_> =
            fields.into_iter().map(|(name, value)| Field { key: key_of(&name), name, value }).collect();
        let mut seen = HashSet::new();
        match fields.iter().find(|field| !seen.insert(&field.key)) {
            Some(field) => Err(format!("it has the field {} twice. Remove one", quoted([&*field.key]))),
            None => Ok(Self(fields)),
        }
    }

    /// A row with these names, apart from empty ones, and no values.
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        Self::from_fields(names.into_iter().filter(|name| !name.is_empty()).map(|name| (name.into(), Cell::Null)))
    }

    /// The outer error is for broken syntax, and the inner one for JSON that is no row.
    pub fn parse(json: &str) -> serde_json::Result<Result<Self, String>> {
        if !json.starts_with('{') {
            return serde_json::from_str::<IgnoredAny>(json).map(|_| Err("it is not a JSON object".into()));
        }
        serde_json::from_str(json).map(|Entries(entries)| Self::from_fields(entries))
    }

    /// An element of a list.
    pub fn from_json(value: &RawValue) -> Result<Self, String> {
        Self::parse(value.get()).map_err(|error| error.to_string())?
    }

    /// The row as it was written, as a JSON object on one line.
    pub fn to_json(&self) -> String {
        let mut json = String::from("{");
        for (index, field) in self.0.iter().enumerate() {
            if index > 0 {
                json.push(',');
            }
            json.push_str(&json_string(&field.name));
            json.push(':');
            field.value.write_json(&mut json);
        }
        json + "}"
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|field| field.key.as_str())
    }

    pub fn cells(&self) -> impl Iterator<Item = (&str, &Cell)> {
        self.0.iter().map(|field| (field.key.as_str(), &field.value))
    }

    /// Whether it names the field, even as null.
    pub fn declares(&self, key: &str) -> bool {
        self.keys().any(|own| own == key)
    }

    pub fn get(&self, key: &str) -> Option<&Cell> {
        self.cells().find(|(own, _)| *own == key).map(|(_, cell)| cell).filter(|cell| **cell != Cell::Null)
    }

    /// A field that may be absent or blank. A list or an object becomes JSON text.
    pub fn optional_text(&self, key: &str) -> Result<Option<String>, String> {
        match self.get(key) {
            None | Some(Cell::Null) => Ok(None),
            Some(Cell::Text(text)) if text.trim().is_empty() => Ok(None),
            Some(Cell::Text(text)) => Ok(Some(text.replace("\r\n", "\n"))),
            Some(Cell::Json(json)) => Ok(Some(json_as_text(json))),
            Some(Cell::Unusable { problem, .. }) => Err(format!("`{key}` {problem}")),
        }
    }

    pub fn text(&self, key: &str) -> Result<String, String> {
        let state = if self.get(key).is_some() { "empty" } else { "missing or empty" };
        self.optional_text(key)?.ok_or_else(|| format!("`{key}` is {state}. Fill it in, or remove the row"))
    }

    /// Whether the field is a list, and not text that spells one.
    pub fn is_list(&self, key: &str) -> bool {
        matches!(self.get(key), Some(Cell::Json(json)) if json.starts_with('['))
    }

    /// Refuses a list where it could stand for several texts as well as for one.
    pub fn require_no_list(&self, key: &str) -> Result<(), String> {
        if self.is_list(key) { Err(format!("`{key}` is a list, but must be text")) } else { Ok(()) }
    }

    /// A list, which a table's cell has as JSON. An empty one counts as absent.
    pub fn list(&self, key: &str) -> Result<Option<Vec<&RawValue>>, String> {
        let text = match self.get(key) {
            Some(Cell::Unusable { problem, .. }) => return Err(format!("`{key}` {problem}")),
            cell => cell.map_or("", Cell::as_written).trim(),
        };
        if text.is_empty() {
            return Ok(None);
        }
        match serde_json::from_str::<Vec<&RawValue>>(text) {
            Ok(list) if list.is_empty() => Ok(None),
            Ok(list) => Ok(Some(list)),
            Err(_) if text.trim_start_matches(['[', '{', '(', ' ']).starts_with('\'') => Err(format!(
                "`{key}` is a list in Python's spelling, as pandas writes it, and not JSON. Save the table with \
                 `to_json(\"data.jsonl\", orient=\"records\", lines=True)`, or put the column through `json.dumps`"
            )),
            Err(error) if text.starts_with('[') => Err(format!("`{key}` is not a list in valid JSON: {error}")),
            Err(_) => Err(format!("`{key}` is not a list")),
        }
    }

    /// A field that goes to the chat template as it is.
    pub fn value(&self, key: &str) -> Result<Option<Value>, String> {
        match self.get(key) {
            None | Some(Cell::Null) => Ok(None),
            Some(Cell::Text(text)) => Ok(Some(text.as_str().into())),
            Some(Cell::Json(json)) => json_for_template(json).map(Some).map_err(|problem| format!("`{key}` {problem}")),
            Some(Cell::Unusable { problem, .. }) => Err(format!("`{key}` {problem}")),
        }
    }

    /// A list that goes to the chat template as it is.
    pub fn list_value(&self, key: &str) -> Result<Option<Value>, String> {
        let Some(list) = self.list(key)? else { return Ok(None) };
        let items = list.iter().map(|item| json_for_template(item.get()));
        items.collect::<Result<Value, _>>().map(Some).map_err(|problem| format!("`{key}` {problem}"))
    }
}

/// An object's entries. Unlike a map, it keeps a repeated key.
struct Entries(Vec<(String, Cell)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<String, &RawValue>()? {
            self.0.push((name, Cell::from_json(value)));
            if self.0.len() > MOST_FIELDS {
                return Err(serde::de::Error::custom(format!("a row has more than {MOST_FIELDS} fields")));
            }
        }
        Ok(self)
    }
}
