//! Keeps a message that spells a special token from becoming that token.
//!
//! A template turns messages and its own special tokens into one string, in which the two cannot be told apart. So
//! before rendering, a character is put inside each spelling. It comes out again once the tokenizer has picked out the
//! special tokens, and the rest is tokenized as if it had never been there.

use std::borrow::Cow;
use std::cell::Cell;

use aho_corasick::{AhoCorasick, BuildError};
use serde_json::{Map, Value};
use tokenizers::NormalizedString;

use super::{ChatMessage, Conversation, THOUGHT_END, THOUGHT_START};

/// Is dropped, and keeps the character after it, so a text's own are doubled. It is printable and has no other form, so
/// templates and normalizers leave it alone.
pub(super) const ESCAPE: char = '\u{2E0E}';

/// Finds the spellings of special tokens.
#[derive(Debug, Default)]
pub(super) struct Escaper(Option<AhoCorasick>);

impl Escaper {
    pub fn new(tokens: Vec<String>) -> Result<Self, BuildError> {
        Ok(Self(Some(AhoCorasick::new(tokens)?)))
    }

    pub fn first_in<'a>(&self, text: &'a str) -> Option<&'a str> {
        Some(&text[self.0.as_ref()?.find(text)?.range()])
    }

    /// The conversation with every spelling escaped. It is borrowed if it has none.
    pub fn escape<'a>(&self, conversation: &'a Conversation) -> Cow<'a, Conversation> {
        let spells = |text: &str| self.first_in(text).is_some();
        let in_message = |message: &ChatMessage| spells(&message.content) || any_field(&message.more, &spells);
        let in_tools = conversation.tools.as_ref().is_some_and(|tools| any_text(tools, &spells));
        if !in_tools && !conversation.messages.iter().any(in_message) {
            return Cow::Borrowed(conversation);
        }
        let escape = |message: &ChatMessage| ChatMessage {
            content: self.escape_text(&message.content, message.role == "assistant"),
            more: self.escape_fields(&message.more),
            ..*message
        };
        Cow::Owned(Conversation {
            messages: conversation.messages.iter().map(escape).collect(),
            tools: conversation.tools.as_ref().map(|tools| self.escape_value(tools)),
        })
    }

    /// The tags around an answer's thoughts are the model's own, even where they are special tokens.
    fn escape_text(&self, text: &str, is_answer: bool) -> String {
        let found = self.0.iter().flat_map(|tokens| tokens.find_overlapping_iter(text));
        let mut starts: Vec<usize> = found
            .filter(|found| !is_answer || ![THOUGHT_START, THOUGHT_END].contains(&&text[found.range()]))
            .map(|found| found.start())
            .collect();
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

fn any_field(fields: &Map<String, Value>, test: &dyn Fn(&str) -> bool) -> bool {
    fields.iter().any(|(name, value)| test(name) || any_text(value, test))
}

fn any_text(value: &Value, test: &dyn Fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(fields) => any_field(fields, test),
        _ => false,
    }
}

/// Takes the escapes out. Offsets still refer to the text that had them.
pub(super) fn unescape(text: &mut NormalizedString) {
    let follows_escape = Cell::new(false);
    text.filter(|letter| {
        let is_escape = letter == ESCAPE && !follows_escape.get();
        follows_escape.set(is_escape);
        !is_escape
    });
}
