//! Which of a row's fields are the prompt and the answer.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Kind;
use super::row::{Row, key_of, quoted};
use super::template::PromptTemplate;
use super::turns;
use crate::Error;
use crate::text::{Conversation, Message};

const TURNS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The usual names, the likeliest first.
const PROMPTS: [&str; 6] = ["instruction", "prompt", "question", "input", "text", "sentence"];
const ANSWERS: [&str; 6] = ["output", "completion", "response", "answer", "label", "target"];
/// Names that are not taken for the answer, but might be it.
const LIKE_ANSWERS: [&str; 7] = ["answers", "labels", "label_text", "outputs", "responses", "solution", "chosen"];
/// What may stand beside a `text` that is trained whole.
const ABOUT_TEXT: [&str; 8] = ["id", "idx", "url", "source", "meta", "metadata", "timestamp", "date"];

/// The user's say in how rows become conversations. What is unset is detected from the first row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Fields {
    /// The field with the user's turn, or with a list of turns.
    pub prompt_field: Option<String>,
    /// Or the user's turn made of several fields, such as `{subject}: {body}`.
    pub prompt_template: Option<String>,
    /// The field with the answer. If there is no prompt, it is trained as plain text.
    pub response_field: Option<String>,
    /// A system prompt for rows that have none.
    pub system: Option<String>,
}

impl Fields {
    pub(super) fn template(&self) -> Result<Option<PromptTemplate>, Error> {
        let parse = |text: &String| {
            PromptTemplate::parse(text).map_err(|needed| Error::Setting {
                option: "prompt-template",
                value: format!("{text:?}"),
                needed,
            })
        };
        self.prompt_template.as_ref().map(parse).transpose()
    }
}

pub(super) enum Example {
    Chat(Conversation),
    Document(String),
}

#[derive(Clone)]
enum Question {
    Turns(String),
    Field(String),
    /// Alpaca's, which any `input` or `context` follows.
    Instruction,
    Template(PromptTemplate),
    None,
}

/// The shape of a file's first row, which the others must share.
#[derive(Clone)]
pub(super) struct Mapping {
    question: Question,
    answer: Option<String>,
    system: Option<String>,
    /// Whether the user has named the answer, and so has seen any other candidate.
    is_settled: bool,
    unused: BTreeSet<String>,
}

const ADVICE: &str = "Name them with --prompt-field and --response-field";

impl Mapping {
    /// Rows that are only to be answered need no answer.
    pub fn detect(row: &Row, fields: &Fields, needs_answer: bool) -> Result<Self, String> {
        let [prompt, answer] = [&fields.prompt_field, &fields.response_field].map(|name| name.as_deref().map(key_of));
        let template = fields.template().map_err(|error| error.to_string())?;
        let named = || prompt.as_deref().into_iter().chain(template.iter().flat_map(PromptTemplate::fields));
        if let Some(missing) =
            named().chain(answer.as_deref().filter(|_| needs_answer)).find(|name| !row.declares(name))
        {
            return Err(format!("it has no field {}. Its fields are {}", quoted([missing]), quoted(row.keys())));
        }
        let is_free =
            |name: &&str| row.declares(name) && Some(*name) != answer.as_deref() && named().all(|taken| taken != *name);
        let is_turns = |name: &str| TURNS.contains(&name) || row.get(name).is_some_and(|value| value[0].is_object());
        let question = match (&template, &prompt) {
            (Some(template), _) => Question::Template(template.clone()),
            (_, Some(name)) if is_turns(name) => Question::Turns(name.clone()),
            (_, Some(name)) => Question::Field(name.clone()),
            _ => match TURNS.into_iter().filter(|_| answer.is_none()).chain(PROMPTS).find(is_free) {
                Some("instruction") => Question::Instruction,
                Some(name) if is_turns(name) => Question::Turns(name.into()),
                Some(name) => Question::Field(name.into()),
                None => Question::None,
            },
        };
        let is_settled =
            answer.is_some() || !needs_answer || prompt.is_some() && matches!(question, Question::Turns(_));
        let found =
            ANSWERS.into_iter().find(is_free).filter(|_| !matches!(question, Question::Turns(_) | Question::None));
        let answer = answer.clone().or(found.map(String::from));
        let mut mapping = Self { question, answer, system: fields.system.clone(), is_settled, unused: BTreeSet::new() };
        match (&mapping.question, &mapping.answer) {
            (Question::None, Some(_)) if needs_answer => {}
            (Question::Turns(_) | Question::Field(_) | Question::Instruction | Question::Template(_), _)
                if !needs_answer => {}
            (Question::Field(name), None) if name == "text" && prompt.is_none() => {
                (mapping.question, mapping.answer) = (Question::None, Some("text".into()));
            }
            (Question::Turns(_), _) | (Question::Field(_) | Question::Instruction | Question::Template(_), Some(_)) => {
            }
            _ => {
                return Err(format!(
                    "its fields ({}) are not a known shape, such as `messages`, `prompt` and `completion`, `instruction` \
                     and `output`, `text` and `label`, or `text` alone. {ADVICE}",
                    quoted(row.keys())
                ));
            }
        }
        mapping.note_unused(row).map(|()| mapping)
    }

    pub fn kind(&self) -> Kind {
        match (&self.question, self.answer.as_deref()) {
            (Question::None, _) => Kind::Text,
            (Question::Turns(_), _) => Kind::Chat,
            (_, Some("label" | "label_text" | "category" | "class")) => Kind::Labels,
            _ => Kind::Chat,
        }
    }

    fn uses(&self, key: &str) -> bool {
        let in_question = match &self.question {
            Question::Turns(name) | Question::Field(name) => name == key,
            Question::Instruction => matches!(key, "instruction" | "input" | "context"),
            Question::Template(template) => template.fields().any(|name| name == key),
            Question::None => return self.answer.as_deref() == Some(key),
        };
        in_question || self.answer.as_deref() == Some(key) || matches!(key, "system" | "system_prompt" | "tools")
    }

    /// Refuses to drop a field that might be the answer.
    fn note_unused(&mut self, row: &Row) -> Result<(), String> {
        let unused: Vec<_> = row.keys().filter(|key| !self.uses(key)).collect();
        let might_answer = |key: &&&str| match self.question {
            Question::None => !ABOUT_TEXT.contains(key),
            _ => (ANSWERS.contains(key) || LIKE_ANSWERS.contains(key)) && row.get(key).is_some(),
        };
        if let Some(key) = unused.iter().find(might_answer).filter(|_| !self.is_settled) {
            let (key, read) = (quoted([*key]), self.described());
            let settle = match (&self.question, &self.answer) {
                (Question::Turns(name), _) => format!("--prompt-field {name}"),
                (_, answer) => format!("--response-field {}", answer.as_deref().unwrap_or_default()),
            };
            return Err(format!(
                "it would be read as {read}, but {key} might be the answer. Name the answer with --response-field, or confirm with {settle}"
            ));
        }
        self.unused.extend(unused.into_iter().map(String::from).take(8usize.saturating_sub(self.unused.len())));
        Ok(())
    }

    /// The turns that the row has apart from any field for the answer.
    fn conversation(&self, row: &Row) -> Result<Conversation, String> {
        let mut messages = match &self.question {
            Question::Turns(name) => turns::messages(row, name)?,
            Question::Field(name) => vec![Message::new("user", row.text(name)?)],
            Question::Template(template) => vec![Message::new("user", template.fill(row)?)],
            Question::Instruction => {
                let parts =
                    [Some(row.text("instruction")?), row.optional_text("input")?, row.optional_text("context")?];
                vec![Message::new("user", Vec::from_iter(parts.into_iter().flatten()).join("\n\n"))]
            }
            Question::None => Vec::new(),
        };
        let system = row.optional_text("system")?.or(row.optional_text("system_prompt")?).or(self.system.clone());
        if let Some(system) = system.filter(|_| messages.iter().all(|message| message.role != "system")) {
            messages.insert(0, Message::new("system", system));
        }
        Ok(Conversation { messages, tools: row.list("tools")?.map(|tools| turns::without_nulls(tools.into())) })
    }

    pub fn example(&mut self, row: &Row) -> Result<Example, String> {
        self.note_unused(row)?;
        if let (Question::None, Some(name)) = (&self.question, &self.answer) {
            return row.text(name).map(Example::Document);
        }
        let mut conversation = self.conversation(row)?;
        conversation.messages.extend(
            self.answer.as_ref().map(|name| row.text(name)).transpose()?.map(|text| Message::new("assistant", text)),
        );
        match conversation.messages.iter().position(|message| message.role == "assistant") {
            None => Err("it has no assistant message, so there is nothing to learn. Add one, or remove the row".into()),
            Some(0) => {
                Err("it starts with an assistant message, which answers nothing. Put a user message first".into())
            }
            Some(_) => Ok(Example::Chat(conversation)),
        }
    }

    /// The turns before the last answer, which need not be there.
    pub fn prompt(&self, row: &Row) -> Result<Conversation, String> {
        let mut conversation = self.conversation(row)?;
        conversation.messages.pop_if(|last| last.role == "assistant");
        if conversation.messages.is_empty() { Err("it has nothing to answer".into()) } else { Ok(conversation) }
    }

    fn described(&self) -> String {
        let answer = quoted(self.answer.as_deref());
        match &self.question {
            Question::Turns(name) => format!("`{name}`, with the assistant's turns trained"),
            Question::Field(name) => format!("`{name}` as the user's turn and {answer} as the answer"),
            Question::Instruction => {
                format!("`instruction` and any input as the user's turn, and {answer} as the answer")
            }
            Question::Template(template) => {
                format!("{} as the user's turn and {answer} as the answer", quoted(template.fields()))
            }
            Question::None => format!("{answer}, every token trained"),
        }
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.described())?;
        if self.unused.is_empty() {
            Ok(())
        } else {
            write!(f, "; not used: {}", quoted(self.unused.iter().map(String::as_str)))
        }
    }
}
