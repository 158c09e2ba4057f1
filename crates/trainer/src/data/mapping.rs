//! Which of a row's fields are the prompt and the answer.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Map, Value};

use super::Kind;
use crate::text::Message;

/// The user's turn and the assistant's, by the usual names.
const PAIRS: [(&str, &str); 8] = [
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
    ("text", "label"),
];
const ROLES: [&str; 3] = ["system", "user", "assistant"];

pub(super) enum Example {
    Chat(Vec<Message>),
    Document(String),
}

/// An object whose field names are trimmed and in lower case. A null field counts as absent.
pub(super) struct Row(Map<String, Value>);

impl Row {
    pub fn parse(line: &str) -> Result<Self, String> {
        const ADVICE: &str = "Each line must be one whole JSON object";
        if line.trim_start().starts_with('[') {
            return Err(format!("it starts a JSON array. {ADVICE}: `jq -c '.[]'` converts the file"));
        }
        Self::new(serde_json::from_str(line.trim_end()).map_err(|error| {
            let reason = error.to_string().replace("at line 1 column", "at column");
            format!("it is not valid JSON: {reason}. {ADVICE}")
        })?)
    }

    fn new(value: Value) -> Result<Self, String> {
        let Value::Object(fields) = value else { return Err("it is not a JSON object".into()) };
        let mut row = Map::new();
        for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
            if row.insert(name.trim().to_lowercase(), value).is_some() {
                return Err(format!("it has the field `{name}` twice, in different spellings. Remove one"));
            }
        }
        Ok(Self(row))
    }

    fn has(&self, field: &str) -> bool {
        self.0.contains_key(field)
    }

    fn names(&self) -> String {
        if self.0.is_empty() { "none".into() } else { quoted(self.0.keys()) }
    }

    /// Takes a field that may be absent or blank.
    fn optional_text(&mut self, field: &str) -> Result<Option<String>, String> {
        match self.0.shift_remove(field) {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text).filter(|text| !text.trim().is_empty())),
            Some(scalar @ (Value::Number(_) | Value::Bool(_))) => Ok(Some(scalar.to_string())),
            Some(_) => Err(format!("`{field}` is a list or an object, but must be text")),
        }
    }

    fn text(&mut self, field: &str) -> Result<String, String> {
        if !self.has(field) {
            return Err(format!("`{field}` is missing or null. Fill it in, or remove the row"));
        }
        self.optional_text(field)?.ok_or_else(|| format!("`{field}` is empty. Fill it in, or remove the row"))
    }

    /// The turns before the last answer, which need not be there.
    pub fn prompt(mut self) -> Result<Vec<Message>, String> {
        let is_answered = PAIRS.iter().any(|(prompt, answer)| self.has(prompt) && self.has(answer));
        let pair = PAIRS.into_iter().find(|(prompt, answer)| self.has(prompt) && (self.has(answer) || !is_answered));
        let stand_in = || Value::from("-");
        if let Some(Value::Array(messages)) = self.0.get_mut("messages") {
            let role = |last: &Value| Row::new(last.clone()).and_then(|mut last| last.text("role"));
            messages.pop_if(|last| role(last).is_ok_and(|role| role.trim().eq_ignore_ascii_case("assistant")));
            messages.push(serde_json::json!({"role": "assistant", "content": stand_in()}));
        } else if let Some((_, answer)) = pair {
            self.0.insert(answer.into(), stand_in());
        }
        match Mapping::detect(&self)?.example(self)? {
            Example::Chat(mut messages) => Ok(messages.drain(..messages.len() - 1).collect()),
            Example::Document(content) => Ok(vec![Message { role: "user".into(), content }]),
        }
    }

    /// These fields change what a template writes.
    fn refuse_tools(&self) -> Result<(), String> {
        let is_set = |field: &&str| self.0.get(*field).is_some_and(|value| *value != Value::Array(Vec::new()));
        let field = ["tools", "tool_calls", "function_call"].into_iter().find(is_set);
        field.map_or(Ok(()), |field| Err(format!("it has `{field}`, and tool calls are not supported")))
    }
}

fn quoted<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Copy)]
enum Shape {
    Messages,
    Pair(&'static str, &'static str),
    Text,
}

/// The shape of a file's first row, which the others must share.
pub(super) struct Mapping {
    shape: Shape,
    unused: BTreeSet<String>,
}

impl Mapping {
    pub fn detect(row: &Row) -> Result<Self, String> {
        let shape = match PAIRS.into_iter().find(|(prompt, answer)| row.has(prompt) && row.has(answer)) {
            _ if row.has("messages") => Shape::Messages,
            Some((prompt, answer)) => Shape::Pair(prompt, answer),
            None if row.has("text") => Shape::Text,
            None => {
                return Err(format!(
                    "its fields ({}) are not a known shape. Use `messages`; `prompt` and `completion`; `question` and \
                     `answer`; `instruction` and `output`; `text` and `label`; or `text` alone",
                    row.names()
                ));
            }
        };
        Ok(Self { shape, unused: BTreeSet::new() })
    }

    pub fn kind(&self) -> Kind {
        match self.shape {
            Shape::Text => Kind::Text,
            Shape::Pair(_, "label") => Kind::Labels,
            _ => Kind::Chat,
        }
    }

    pub fn example(&mut self, mut row: Row) -> Result<Example, String> {
        row.refuse_tools()?;
        let message = |role: &str, content| Message { role: role.into(), content };
        let turns = match self.shape {
            Shape::Text => {
                let text = row.text("text")?;
                // Any other field might be the answer.
                if row.0.keys().any(|name| name != "id") {
                    return Err(format!(
                        "beside `text` it has {}. Rename the answer to `label`, or remove the others",
                        row.names()
                    ));
                }
                return Ok(Example::Document(text));
            }
            Shape::Messages => messages(row.0.shift_remove("messages"))?,
            Shape::Pair(prompt_field, answer_field) => {
                let mut prompt = row.text(prompt_field)?;
                if prompt_field == "instruction" {
                    for field in ["input", "context"] {
                        prompt.extend(row.optional_text(field)?.map(|more| format!("\n\n{more}")));
                    }
                }
                vec![message("user", prompt), message("assistant", row.text(answer_field)?)]
            }
        };
        let system = row.optional_text("system")?.map(|content| message("system", content));
        self.unused.extend(row.0.into_iter().map(|(name, _)| name).take(8usize.saturating_sub(self.unused.len())));
        Ok(Example::Chat(system.into_iter().chain(turns).collect()))
    }
}

fn messages(list: Option<Value>) -> Result<Vec<Message>, String> {
    let Some(Value::Array(list)) = list else { return Err("`messages` is missing or not a list".into()) };
    let read = |value| {
        let mut fields = Row::new(value)?;
        fields.refuse_tools()?;
        let role = fields.text("role")?.trim().to_lowercase();
        let content = match role.as_str() {
            "system" if fields.has("content") => fields.optional_text("content")?.unwrap_or_default(),
            "system" | "user" | "assistant" => fields.text("content")?,
            _ => return Err(format!("`role` is \"{role}\", but must be one of {}", ROLES.join(", "))),
        };
        Ok(Message { role, content })
    };
    let numbered =
        |(index, value)| read(value).map_err(|problem: String| format!("in message {}, {problem}", index + 1));
    let messages: Vec<Message> = list.into_iter().enumerate().map(numbered).collect::<Result<_, _>>()?;
    match messages.iter().position(|message| message.role == "assistant") {
        None => Err("it has no assistant message, so there is nothing to learn. Add one, or remove the row".into()),
        Some(0) => Err("it starts with an assistant message, which answers nothing. Put a user message first".into()),
        Some(_) => Ok(messages),
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.shape {
            Shape::Messages => write!(f, "`messages`, with the assistant's turns trained")?,
            Shape::Pair(prompt, answer) => write!(f, "`{prompt}` as the user's turn and `{answer}` as the answer")?,
            Shape::Text => write!(f, "`text`, every token trained")?,
        }
        if self.unused.is_empty() { Ok(()) } else { write!(f, "; not used: {}", quoted(&self.unused)) }
    }
}
