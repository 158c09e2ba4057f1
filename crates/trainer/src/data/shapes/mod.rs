//! The shapes of rows: which of a row's fields are the prompt, and which is the answer.
//!
//! A file's first row decides its [`Mapping`] ([`detect`]), which then turns each row into an [`Example`]
//! ([`example`]) and says in words what it did ([`describe`]).

mod describe;
mod detect;
mod example;
mod fields;
pub mod names;
mod prompt_template;
mod ranked;
pub mod turns;

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::RowKind;
use super::cell::Cell;
use super::row::Row;
use crate::text::{ChatMessage, Conversation};
pub use fields::Fields;
use names::{AFTER_PROMPT, HISTORY, LABELS, SYSTEM, TOOLS};
use prompt_template::PromptTemplate;
use ranked::Ranked;
use turns::IgnoredInTurns;

/// What a row means, whatever its shape.
pub enum Example {
    /// A conversation, of which the assistant's turns are trained.
    Chat(Conversation),
    /// A text, of which every token is trained.
    Document(String),
    /// The chosen side and the rejected one.
    Pair(Box<[Example; 2]>),
    /// A conversation, and whether its answer is a good one.
    Marked(Box<Example>, bool),
}

impl Example {
    /// A hash of all but the assistant's turns, or of a whole document. No tokenizer, template or `default_system` changes it.
    pub fn prompt_hash(&self, default_system: Option<&str>) -> u64 {
        match self {
            Self::Chat(conversation) => {
                let is_default =
                    |turn: &ChatMessage| turn.role == "system" && Some(turn.content.as_str()) == default_system;
                let turns = conversation.messages.iter().filter(|turn| !turn.is_assistant() && !is_default(turn));
                turns.fold(0, |hash, turn| xxh3_64_with_seed(turn.content.as_bytes(), hash))
            }
            Self::Document(text) => xxh3_64_with_seed(text.as_bytes(), 0),
            Self::Pair(sides) => sides[0].prompt_hash(default_system),
            Self::Marked(example, _) => example.prompt_hash(default_system),
        }
    }
}

/// What the rows are read for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// They are trained or evaluated on, and so need their answers.
    Training,
    /// The model is to answer them, so any answers that they have do not matter.
    Answering,
}

/// Where a row's prompt comes from. Each variant is one shape of row.
#[derive(Clone)]
enum PromptSource {
    /// A field with a list of turns, such as `messages`.
    Turns(String),
    /// A field of text that the user named. It is the whole of the user's turn.
    NamedField(String),
    /// A field of text with a usual name, such as `instruction`. Any `input` or `context` follows it.
    DetectedField(&'static str),
    /// Several fields, which the user's template joins.
    Template(PromptTemplate),
    /// There is no prompt, and the answer's field is trained as plain text. Ranked answers must then have their prompts in them.
    None,
}

/// How a file's rows become examples. It is detected from the first row, and the others must have the same shape.
#[derive(Clone)]
pub struct Mapping {
    prompt: PromptSource,
    /// The key of the answer's field. There is none if the turns include their answers, or if none is needed.
    answer: Option<String>,
    /// What ranks the answers, if anything does.
    ranked: Option<Ranked>,
    /// The system prompt for rows that have none.
    default_system: Option<String>,
    /// Whether there is no doubt about the answer, as the user has named it or none is needed. Otherwise an unused
    /// field that might be the answer is refused.
    is_answer_certain: bool,
    /// Which of `input`, `context` and `history` the rows so far have used.
    used_extras: BTreeSet<&'static str>,
    /// The first few keys that the rows so far have had, but that are not used.
    unused_keys: BTreeSet<String>,
    ignored_in_turns: IgnoredInTurns,
}

impl Mapping {
    pub fn kind(&self) -> RowKind {
        match (&self.prompt, self.answer.as_deref()) {
            _ if self.ranked.is_some() => RowKind::Chat,
            (PromptSource::None, _) => RowKind::Text,
            (PromptSource::Turns(_), _) => RowKind::Chat,
            (_, Some(answer)) if LABELS.contains(&answer) => RowKind::Labels,
            _ => RowKind::Chat,
        }
    }

    /// The memory that making an example of `row` takes, apart from copies of its text.
    pub fn parsing_bytes(&self, row: &Row) -> usize {
        row.cells().filter(|(key, _)| self.uses(key)).map(|(_, cell)| cell.parsed_bytes()).sum()
    }

    /// Whether an example depends on the field in any way.
    fn uses(&self, key: &str) -> bool {
        let is_conversation = self.kind() != RowKind::Text;
        let is_system_or_tools = SYSTEM.contains(&key) || key == TOOLS;
        (is_conversation && is_system_or_tools) || self.is_prompt_or_answer(key) || self.is_extra(key)
    }

    /// Whether the field is the prompt, a part of the user's template for it, or the answer.
    fn is_prompt_or_answer(&self, key: &str) -> bool {
        let is_in_prompt = match &self.prompt {
            PromptSource::Turns(name) | PromptSource::NamedField(name) => name == key,
            PromptSource::DetectedField(name) => *name == key,
            PromptSource::Template(template) => template.keys().any(|name| name == key),
            PromptSource::None => false,
        };
        is_in_prompt
            || self.answer.as_deref() == Some(key)
            || self.ranked.is_some_and(|ranked| ranked.other_key() == key)
    }

    /// Whether the field is optional, and adds to the prompt if a row has it.
    fn is_extra(&self, key: &str) -> bool {
        let adds_to_prompt = match self.prompt {
            PromptSource::DetectedField(_) => key == HISTORY || AFTER_PROMPT.contains(&key),
            PromptSource::NamedField(_) | PromptSource::Template(_) => key == HISTORY,
            PromptSource::Turns(_) | PromptSource::None => false,
        };
        adds_to_prompt && !self.is_prompt_or_answer(key)
    }

    /// Whether the row has earlier turns in `history`. One that is not a list, such as a patient's, is something else.
    fn has_earlier_turns(&self, row: &Row) -> bool {
        self.is_extra(HISTORY) && row.get(HISTORY).is_some_and(Cell::looks_like_list)
    }
}
