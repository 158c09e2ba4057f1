//! A description of a chat format that is simple enough for Ollama's templates.
//!
//! A prompt is taken as a sequence of parts, such as the user's text or the name of a function that is called, with
//! fixed text between them. Such a *separator* may depend on the parts on either side of it, and on whether there are
//! a system prompt and tools. A template whose text depends on more than that cannot be described.

use std::collections::BTreeMap;

use serde_json::Value;

/// The private-use character that every placeholder starts with.
pub const PLACEHOLDER_START: char = '\u{E000}';

// These placeholders stay in a separator, where they stand for values that are known only when a prompt is made. The
// ids have nine characters, as Mistral's template demands.
pub const SYSTEM: &str = "\u{E000}system\u{E001}";
pub const TOOLS: &str = "\u{E000}tools\u{E001}";
pub const ARGUMENTS: &str = "\u{E000}arguments\u{E001}";
pub const CALL_ID: &str = "\u{E000}call-id\u{E001}";
pub const RESULT_ID: &str = "\u{E000}resp-id\u{E001}";

pub struct ChatFormat {
    pub separators: Separators,
    pub system: Transform,
    pub user: Transform,
    pub answer: Transform,
    pub earlier_thoughts: EarlierThoughts,
    /// Whether the model writes a whole block of thoughts before every answer, if only an empty one.
    pub always_thinks: bool,
    pub tools: ToolSupport,
}

/// The text at each boundary between two parts, for each kind of request.
pub type Separators = BTreeMap<Boundary, BTreeMap<RequestKind, String>>;

/// A part of a prompt. The Go template refers to a part by the name of its variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Part {
    /// The start of the prompt, which has no text.
    Start,
    /// A turn of the user's that is not their last.
    User,
    /// The user's last turn, if calls or results follow it.
    LastUser,
    /// The user's turn that ends the conversation.
    FinalUser,
    Answer,
    /// The text of an assistant's turn that also has calls.
    Remark,
    /// The name of a function that is called.
    Call,
    /// What a tool has returned.
    Result,
    /// The end of the prompt, which has no text.
    End,
}

/// The place between two parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Boundary {
    pub next: Part,
    /// Any turn of the user's counts as [`Part::User`] here.
    pub previous: Part,
}

/// What a request has besides its turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestKind {
    pub has_tools: bool,
    pub has_system: bool,
}

impl RequestKind {
    pub const PLAIN: Self = Self { has_tools: false, has_system: false };
    pub const WITH_SYSTEM: Self = Self { has_tools: false, has_system: true };
    pub const WITH_TOOLS: Self = Self { has_tools: true, has_system: false };
    pub const WITH_BOTH: Self = Self { has_tools: true, has_system: true };
}

/// What a template does to a message's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Unchanged,
    Trimmed,
    AsJson,
}

impl Transform {
    pub fn apply(self, text: &str) -> String {
        match self {
            Self::Unchanged => text.into(),
            Self::Trimmed => text.trim().into(),
            Self::AsJson => Value::from(text).to_string(),
        }
    }
}

/// What a template does with the thoughts of an answer that is followed by more turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EarlierThoughts {
    Kept,
    Dropped,
    /// The newlines after them are dropped too.
    DroppedWithNewlines,
}

pub enum ToolSupport {
    Supported(ToolFormat),
    /// The model's own template takes no tools.
    NotInTemplate,
    /// The model's own template takes tools in a way that Ollama's cannot.
    Unsupported {
        reason: String,
    },
}

impl ToolSupport {
    pub fn format(&self) -> Option<&ToolFormat> {
        match self {
            Self::Supported(format) => Some(format),
            Self::NotInTemplate | Self::Unsupported { .. } => None,
        }
    }
}

/// How a template writes tools, calls and results.
pub struct ToolFormat {
    pub result: Transform,
    /// The indent of the JSON that describes a tool. Without one, that is on one line.
    pub tool_indent: Option<usize>,
    /// The same for a call's arguments.
    pub arguments_indent: Option<usize>,
    pub between_tools: String,
    /// What a call starts with, by which Ollama recognises it in the model's output.
    pub call_tag: String,
}
