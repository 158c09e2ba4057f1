//! Keeps a message that spells a special token from becoming that token.
//!
//! A template turns messages and its own special tokens into one string, in which the two cannot be told apart. So
//! before rendering, a character is put inside each spelling. It comes out again once the tokenizer has picked out the
//! special tokens, and the rest is tokenized as if it had never been there.

use std::cell::Cell;

use aho_corasick::{AhoCorasick, BuildError};
use serde_json::{Map, Value};
use tokenizers::NormalizedString;

use super::thoughts::is_thought_tag;
use super::{ChatMessage, Conversation};

/// The character that is put inside a spelling. Unescaping drops it and keeps the character after it, so where a text
/// has it already, it is doubled. It is printable and has no other form, so templates and normalizers leave it alone.
pub const ESCAPE: char = '\u{2E0E}';

/// Finds and escapes the spellings of special tokens. The default one knows no spelling.
#[derive(Debug, Default)]
pub struct Escaper(Option<AhoCorasick>);

impl Escaper {
    pub fn new(tokens: Vec<String>) -> Result<Self, BuildError> {
        Ok(Self(Some(AhoCorasick::new(tokens)?)))
    }

    /// The first spelling of a special token in `text`.
    pub fn first_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        let found = self.0.as_ref()?.find(text)?;
        Some(&text[found.range()])
    }

    /// A copy of the conversation with every spelling escaped, or `None` if it has no spelling.
    pub fn escape(&self, conversation: &Conversation) -> Option<Conversation> {
        let spells = |text: &str| self.first_in(text).is_some();
        let in_message = |message: &ChatMessage| spells(&message.content) || any_field(&message.other_fields, &spells);
        let in_tools = conversation.tools.as_ref().is_some_and(|tools| any_text(tools, &spells));
        if !in_tools && !conversation.messages.iter().any(in_message) {
            return None;
        }
        let escape = |message: &ChatMessage| ChatMessage {
            content: self.escape_text(&message.content, message.is_assistant()),
            other_fields: self.escape_fields(&message.other_fields),
            ..*message
        };
        Some(Conversation {
            messages: conversation.messages.iter().map(escape).collect(),
            tools: conversation.tools.as_ref().map(|tools| self.escape_value(tools)),
        })
    }

    /// Puts an escape after the first character of each spelling. In an answer, the tags around thoughts are the
    /// model's own, and stay as they are even if they are special tokens.
    fn escape_text(&self, text: &str, is_answer: bool) -> String {
        let mut starts = Vec::new();
        for found in self.0.iter().flat_map(|spellings| spellings.find_overlapping_iter(text)) {
            let is_own_tag = is_answer && is_thought_tag(&text[found.range()]);
            if !is_own_tag {
                starts.push(found.start());
            }
        }
        starts.sort_unstable();

        let mut escaped = String::with_capacity(text.len());
        let mut follows_start = false;
        for (at, letter) in text.char_indices() {
            if follows_start || letter == ESCAPE {
                escaped.push(ESCAPE);
            }
            escaped.push(letter);
            follows_start = starts.binary_search(&at).is_ok();
        }
        escaped
    }

    fn escape_fields(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(name, value)| (self.escape_text(name, false), self.escape_value(value))).collect()
    }

    fn escape_value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape_text(text, false).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_value(item)).collect(),
            Value::Object(fields) => self.escape_fields(fields).into(),
            other => other.clone(),
        }
    }
}

/// Whether `test` holds for the name of a field, or for any text within one.
fn any_field(fields: &Map<String, Value>, test: &dyn Fn(&str) -> bool) -> bool {
    fields.iter().any(|(name, value)| test(name) || any_text(value, test))
}

/// Whether `test` holds for any text within a JSON value.
fn any_text(value: &Value, test: &dyn Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(fields) => any_field(fields, test),
        _ => false,
    }
}

/// Takes the escapes out. Offsets still refer to the text that had them.
pub fn unescape(text: &mut NormalizedString) {
    let follows_escape = Cell::new(false);
    text.filter(|letter| {
        let is_escape = letter == ESCAPE && !follows_escape.get();
        follows_escape.set(is_escape);
        !is_escape
    });
}
