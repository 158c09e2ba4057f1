//! The value of one field, as it was written.

use serde_json::Value;
use serde_json::value::RawValue;

/// What one of JSON's tokens takes once it is parsed, apart from its text.
const PARSED_TOKEN_BYTES: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Cell {
    #[default]
    Null,
    Text(String),
    /// A number, a truth value, a list or an object, as valid JSON. Parsing would turn `1.10` into `1.1`.
    Json(String),
    /// What can be written out again as `json`, but not trained on.
    Unusable {
        json: String,
        problem: &'static str,
    },
}

impl Cell {
    pub fn from_json(value: &RawValue) -> Self {
        match value.get() {
            "null" => Self::Null,
            json if json.starts_with('"') => serde_json::from_str(json).map_or_else(
                |_| Self::Unusable { json: json.into(), problem: "has a \\u escape that is half of a character" },
                Self::Text,
            ),
            json => Self::Json(json.into()),
        }
    }

    /// A table's cell, which is null if it is empty.
    pub fn from_text(text: String) -> Self {
        if text.is_empty() { Self::Null } else { Self::Text(text) }
    }

    pub fn as_written(&self) -> &str {
        match self {
            Self::Null => "",
            Self::Text(text) | Self::Json(text) | Self::Unusable { json: text, .. } => text,
        }
    }

    /// Whether it is a list, or text that starts like one, as a table's cell would.
    pub fn looks_like_list(&self) -> bool {
        self.as_written().trim_start().starts_with('[')
    }

    /// The memory that its structure takes when it is parsed.
    pub fn parsed_bytes(&self) -> usize {
        if self.looks_like_list() { PARSED_TOKEN_BYTES * tokens(self.as_written()).count() } else { 0 }
    }

    /// Appends it as JSON, on one line.
    pub fn write_json(&self, out: &mut String) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Text(text) => out.push_str(&json_string(text)),
            Self::Json(json) | Self::Unusable { json, .. } => out.extend(tokens(json)),
        }
    }
}

pub(super) fn json_string(text: &str) -> String {
    serde_json::to_string(text).expect("any text can be written as JSON")
}

/// The strings, other scalars and punctuation of a JSON text, without the space between them.
fn tokens(mut rest: &str) -> impl Iterator<Item = &str> {
    let is_punctuation = |letter: char| matches!(letter, '{' | '}' | '[' | ']' | ',' | ':');
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let len = match rest.chars().next()? {
            '"' => string_len(rest),
            letter if is_punctuation(letter) => 1,
            _ => rest.find(|letter: char| is_punctuation(letter) || letter.is_whitespace()).unwrap_or(rest.len()),
        };
        let token;
        (token, rest) = rest.split_at(len);
        Some(token)
    })
}

/// The length of the string that `json` starts with, quotes included.
fn string_len(json: &str) -> usize {
    let mut is_escaped = false;
    for (at, byte) in json.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    json.len()
}

/// JSON as a model should write it: on one line, spaced as Python does, with letters in place of their escapes.
pub(super) fn json_as_text(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for token in tokens(json) {
        let unescaped = if token.contains('\\') { serde_json::from_str::<String>(token).ok() } else { None };
        match unescaped {
            Some(string) => text.push_str(&json_string(&string)),
            None => text.push_str(token),
        }
        if matches!(token, "," | ":") {
            text.push(' ');
        }
    }
    text
}

/// JSON that goes to the chat template.
pub(super) fn json_for_template(json: &str) -> Result<Value, String> {
    let value = serde_json::from_str(json).map_err(|error| format!("is not valid JSON: {error}"))?;
    let is_whole_number = |token: &str| token.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    match tokens(json).find(|token| is_whole_number(token) && token.parse::<i64>().is_err()) {
        Some(number) => Err(format!("has the number {number:.40}, which is too long to keep. Put it in quotes")),
        None => Ok(value),
    }
}
