//! A row's fields, whatever file they came from.
//!
//! A field has a *name*, as it was written, and a *key* by which it is looked up: see [`key_of`]. The errors here are
//! parts of a sentence about the row, to which the caller adds the file and the place.

use std::fmt;

use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::cell::Cell;
use super::json_text::{json_for_template, json_for_training, json_string};

/// The most fields in a row, and so in a header.
pub const MOST_FIELDS: usize = 1 << 16;

#[derive(Clone, Debug)]
struct Field {
    name: String,
    value: Cell,
}

/// A row's fields by their keys, in the order of the file.
#[derive(Clone, Debug)]
pub struct Row(IndexMap<String, Field>);

/// The key of a field's name. Letter case and spaces around a name do not matter.
pub fn key_of(name: &str) -> String {
    name.trim().to_lowercase()
}

/// Lists names in a message, each in backticks. A long name or a long list is cut short.
pub fn quoted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_NAMES: usize = 12;
    const MOST_LETTERS: usize = 40;
    let mut shown = Vec::new();
    for name in names.into_iter().take(MOST_NAMES) {
        let start: String = name.chars().take(MOST_LETTERS).collect();
        shown.push(format!("`{}`", start.escape_debug()));
    }
    if shown.is_empty() { "none".into() } else { shown.join(", ") }
}

impl Row {
    /// Refuses two names that have the same key.
    pub fn from_fields(fields: impl IntoIterator<Item = (String, Cell)>) -> Result<Self, String> {
        let fields = fields.into_iter();
        let mut by_key = IndexMap::with_capacity(fields.size_hint().0);
        for (name, value) in fields {
            if let Some(earlier) = by_key.insert(key_of(&name), Field { name, value }) {
                let key = key_of(&earlier.name);
                return Err(format!("it has the field {} twice. Remove one", quoted([key.as_str()])));
            }
        }
        Ok(Self(by_key))
    }

    /// A table's row. Columns that have no name are left out, and those beyond the last of `cells` are null.
    pub fn from_columns(names: &[String], cells: impl IntoIterator<Item = Cell>) -> Result<Self, String> {
        let cells = cells.into_iter().chain(std::iter::repeat(Cell::Null));
        Self::from_fields(names.iter().cloned().zip(cells).filter(|(name, _)| !name.is_empty()))
    }

    /// A row that has these names, apart from empty ones, and no values.
    pub fn from_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let names = names.into_iter().filter(|name| !name.is_empty());
        Self::from_fields(names.map(|name| (name.into(), Cell::Null)))
    }

    /// Parses a JSON object. The outer error is for broken syntax, and the inner one for valid JSON that is no row.
    pub fn parse(json: &str) -> serde_json::Result<Result<Self, String>> {
        if !json.starts_with('{') {
            serde_json::from_str::<IgnoredAny>(json)?;
            return Ok(Err("it is not a JSON object".into()));
        }
        let ObjectEntries(entries) = serde_json::from_str(json)?;
        Ok(Self::from_fields(entries))
    }

    /// An item of a list, such as a turn of a conversation.
    pub fn from_json(value: &RawValue) -> Result<Self, String> {
        Self::parse(value.get()).map_err(|error| error.to_string())?
    }

    /// The row as it was written, as a JSON object on one line.
    pub fn to_json(&self) -> String {
        let mut json = String::from("{");
        for (index, field) in self.0.values().enumerate() {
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
        self.0.keys().map(String::as_str)
    }

    /// Each field's key and value.
    pub fn cells(&self) -> impl Iterator<Item = (&str, &Cell)> {
        self.0.iter().map(|(key, field)| (key.as_str(), &field.value))
    }

    /// Whether it has the field, even if that is null.
    pub fn declares(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub fn declares_any(&self, keys: &[&str]) -> bool {
        keys.iter().any(|key| self.declares(key))
    }

    /// A field's value, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Cell> {
        match &self.0.get(key)?.value {
            Cell::Null => None,
            cell => Some(cell),
        }
    }

    /// A field as text, unless it is absent or blank. A list or an object becomes JSON text.
    pub fn optional_text(&self, key: &str) -> Result<Option<String>, String> {
        match self.get(key) {
            None | Some(Cell::Null) => Ok(None),
            Some(Cell::Text(text)) if text.trim().is_empty() => Ok(None),
            Some(Cell::Text(text)) => Ok(Some(text.replace("\r\n", "\n"))),
            Some(Cell::Json(json)) => Ok(Some(json_for_training(json))),
            Some(Cell::Unusable { problem, .. }) => Err(format!("`{key}` {problem}")),
        }
    }

    /// A field as text, which must not be absent or blank.
    pub fn text(&self, key: &str) -> Result<String, String> {
        self.optional_text(key)?.ok_or_else(|| {
            let state = if self.get(key).is_some() { "empty" } else { "missing or empty" };
            format!("`{key}` is {state}. Fill it in, or remove the row")
        })
    }

    /// Whether the field is a real list, and not text that spells one.
    pub fn is_list(&self, key: &str) -> bool {
        matches!(self.get(key), Some(Cell::Json(json)) if json.starts_with('['))
    }

    /// Refuses a list, for a field where it could stand for several texts as well as for one.
    pub fn require_no_list(&self, key: &str) -> Result<(), String> {
        if self.is_list(key) { Err(format!("`{key}` is a list, but must be text")) } else { Ok(()) }
    }

    /// The items of a list, or of text that spells one in JSON. An empty list counts as absent.
    pub fn list(&self, key: &str) -> Result<Option<Vec<&RawValue>>, String> {
        let text = match self.get(key) {
            None => "",
            Some(Cell::Unusable { problem, .. }) => return Err(format!("`{key}` {problem}")),
            Some(cell) => cell.as_written().trim(),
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
    pub fn template_value(&self, key: &str) -> Result<Option<Value>, String> {
        match self.get(key) {
            None | Some(Cell::Null) => Ok(None),
            Some(Cell::Text(text)) => Ok(Some(text.as_str().into())),
            Some(Cell::Json(json)) => json_for_template(json).map(Some).map_err(|problem| format!("`{key}` {problem}")),
            Some(Cell::Unusable { problem, .. }) => Err(format!("`{key}` {problem}")),
        }
    }

    /// A [list](Self::list) that goes to the chat template as it is.
    pub fn template_list(&self, key: &str) -> Result<Option<Value>, String> {
        let Some(list) = self.list(key)? else { return Ok(None) };
        let items: Result<Value, String> = list.iter().map(|item| json_for_template(item.get())).collect();
        items.map(Some).map_err(|problem| format!("`{key}` {problem}"))
    }
}

/// A JSON object's entries. Unlike a map, it keeps a repeated name, so that the row can be refused for it.
struct ObjectEntries(Vec<(String, Cell)>);

impl<'de> Deserialize<'de> for ObjectEntries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for ObjectEntries {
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
