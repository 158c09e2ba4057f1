//! The value of one field, as it was written.

use serde_json::value::RawValue;

use super::json_text::{json_string, json_tokens};

/// The memory that one of JSON's tokens takes once it is parsed, apart from its text.
const PARSED_TOKEN_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cell {
    #[default]
    Null,
    Text(String),
    /// A number, a truth value, a list or an object, as valid JSON.
    Json(String),
    /// A value that can be written out again, but not trained on. It is an error only if an example needs it.
    Unusable {
        json: String,
        /// The end of a sentence whose subject is the field.
        problem: &'static str,
    },
}

impl Cell {
    pub fn from_json(value: &RawValue) -> Self {
        let json = value.get();
        if json == "null" {
            return Self::Null;
        }
        if !json.starts_with('"') {
            return Self::Json(json.into());
        }
        match serde_json::from_str(json) {
            Ok(text) => Self::Text(text),
            Err(_) => Self::Unusable { json: json.into(), problem: "has a \\u escape that is half of a character" },
        }
    }

    /// A table's cell, which is null if it is empty.
    pub fn from_text(text: String) -> Self {
        if text.is_empty() { Self::Null } else { Self::Text(text) }
    }

    /// Its text, or its JSON if it is not text. Null is empty.
    pub fn as_written(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Text(text) | Self::Json(text) | Self::Unusable { json: text, .. } => text,
        }
    }

    /// Whether it is a list, or text that starts like one. A table's cell can hold a list only as text.
    pub fn looks_like_list(&self) -> bool {
        self.as_written().trim_start().starts_with('[')
    }

    /// The memory that its structure takes when it is parsed as a list.
    pub fn parsed_bytes(&self) -> usize {
        if self.looks_like_list() { PARSED_TOKEN_BYTES * json_tokens(self.as_written()).count() } else { 0 }
    }

    /// Appends it to `out` as JSON, on one line.
    pub fn write_json(&self, out: &mut String) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Text(text) => out.push_str(&json_string(text)),
            Self::Json(json) | Self::Unusable { json, .. } => out.extend(json_tokens(json)),
        }
    }
}
