//! The sample conversations that a template is probed with. Every text in them is a placeholder.

use serde_json::{Value, json};

use crate::export::modelfile::format::{CALL_ID, PLACEHOLDER_START, Part, RESULT_ID, SYSTEM};
use crate::text::ChatMessage;
use Turn::{Answer, Call, RemarkAndCall, ToolResult, TwoCalls, User};

/// One message of a sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    User,
    Answer,
    Call,
    TwoCalls,
    RemarkAndCall,
    ToolResult,
}

pub const ONE_QUESTION: &[Turn] = &[User];
pub const TWO_QUESTIONS: &[Turn] = &[User, Answer, User];
pub const ONE_CALL: &[Turn] = &[User, Call, ToolResult];

/// Every template must take these.
pub const CHATS: [&[Turn]; 3] = [ONE_QUESTION, TWO_QUESTIONS, &[User, Answer, User, Answer, User, Answer, User]];
/// A template may refuse this. It is tried because Ollama drops a long conversation's first turns.
pub const OPTIONAL_CHATS: [&[Turn]; 1] = [&[Answer, User]];
/// A template that takes tools must take these.
pub const TOOL_CHATS: [&[Turn]; 4] = [
    ONE_CALL,
    &[User, Call, ToolResult, Call, ToolResult],
    &[User, Call, ToolResult, Answer, User],
    &[User, Call, ToolResult, Answer, User, Call, ToolResult],
];
/// It may refuse these.
pub const OPTIONAL_TOOL_CHATS: [&[Turn]; 7] = [
    &[User, TwoCalls, ToolResult, ToolResult],
    &[User, RemarkAndCall, ToolResult],
    &[User, Call, ToolResult, RemarkAndCall, ToolResult],
    &[User, RemarkAndCall, ToolResult, Answer, User],
    &[User, Call, ToolResult, User],
    &[Call, ToolResult],
    &[ToolResult, Answer, User],
];

/// The text of a sample's part, by its index.
pub fn placeholder(index: usize) -> String {
    format!("{PLACEHOLDER_START}{index}\u{E001}")
}

/// The tools of a request that has any. There are two, to show what comes between them.
pub fn tools() -> Value {
    let tool = |name: &str| {
        let parameters = json!({"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]});
        json!({"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}})
    };
    json!([tool("first"), tool("second")])
}

/// The arguments of every call.
pub fn arguments() -> Value {
    json!({"x": "\u{E000}x\u{E001}", "y": [1, 2]})
}

pub struct Sample {
    pub messages: Vec<ChatMessage>,
    /// The parts of the prompt, in order. Each has the [`placeholder`] of its index as its text.
    pub parts: Vec<Part>,
}

impl Sample {
    pub fn new(turns: &[Turn], has_system: bool) -> Self {
        let mut sample = Self { messages: Vec::new(), parts: Vec::new() };
        if has_system {
            sample.messages.push(ChatMessage::new("system", SYSTEM.into()));
        }
        for (index, turn) in turns.iter().enumerate() {
            let later_turns = &turns[index + 1..];
            let message = match turn {
                User if later_turns.is_empty() => sample.message("user", Part::FinalUser),
                User if !later_turns.contains(&User) => sample.message("user", Part::LastUser),
                User => sample.message("user", Part::User),
                Answer => sample.message("assistant", Part::Answer),
                Call => sample.message_with_calls(String::new(), 1),
                TwoCalls => sample.message_with_calls(String::new(), 2),
                RemarkAndCall => {
                    let remark = sample.add_part(Part::Remark);
                    sample.message_with_calls(remark, 1)
                }
                ToolResult => {
                    let mut message = sample.message("tool", Part::Result);
                    message.other_fields.insert("tool_call_id".into(), RESULT_ID.into());
                    message
                }
            };
            sample.messages.push(message);
        }
        sample
    }

    /// Returns the new part's text.
    fn add_part(&mut self, part: Part) -> String {
        self.parts.push(part);
        placeholder(self.parts.len() - 1)
    }

    fn message(&mut self, role: &'static str, part: Part) -> ChatMessage {
        ChatMessage::new(role, self.add_part(part))
    }

    fn message_with_calls(&mut self, content: String, count: usize) -> ChatMessage {
        let mut calls = Vec::new();
        for _ in 0..count {
            let function = json!({"name": self.add_part(Part::Call), "arguments": arguments()});
            calls.push(json!({"id": CALL_ID, "type": "function", "function": function}));
        }
        let mut message = ChatMessage::new("assistant", content);
        message.other_fields.insert("tool_calls".into(), calls.into());
        message
    }
}
