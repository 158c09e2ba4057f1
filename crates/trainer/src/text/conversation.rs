//! A conversation, in the form that chat templates are given.

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq)]
pub struct ChatMessage {
    /// One of `system`, `user`, `assistant` and `tool`.
    pub role: &'static str,
    pub content: String,
    /// Tool calls, and other fields that a template may read.
    pub other_fields: Map<String, Value>,
    /// Whether the model learns it. This matters only if it is the assistant's.
    pub is_trained: bool,
}

impl ChatMessage {
    pub fn new(role: &'static str, content: String) -> Self {
        Self { role, content, other_fields: Map::new(), is_trained: true }
    }

    pub fn is_assistant(&self) -> bool {
        self.role == "assistant"
    }

    /// A copy in which each call's arguments are an object, if they were the JSON text of one.
    pub fn with_parsed_arguments(&self) -> Self {
        let mut copy = self.clone();
        let calls = copy.other_fields.get_mut("tool_calls").and_then(Value::as_array_mut);
        for arguments in calls.into_iter().flatten().filter_map(|call| call.pointer_mut("/function/arguments")) {
            if let Some(Ok(object @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str) {
                *arguments = object;
            }
        }
        copy
    }

    /// Whether its tokens are targets.
    pub fn is_trained_answer(&self) -> bool {
        self.is_assistant() && self.is_trained
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Conversation {
    pub messages: Vec<ChatMessage>,
    /// The tools that the assistant may call.
    pub tools: Option<Value>,
}

impl Conversation {
    /// A conversation in which `texts` are the user's and the assistant's by turns, starting with the user's.
    pub fn alternating(system: Option<&str>, texts: &[&str]) -> Self {
        let mut messages = Vec::new();
        if let Some(system) = system {
            messages.push(ChatMessage::new("system", system.into()));
        }
        let roles = ["user", "assistant"].into_iter().cycle();
        for (role, &text) in roles.zip(texts) {
            messages.push(ChatMessage::new(role, text.into()));
        }
        Self { messages, tools: None }
    }
}
