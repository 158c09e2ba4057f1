//! A list of turns: chat `messages`, ShareGPT's `conversations`, or Alpaca's `history`.

use std::collections::BTreeSet;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::cell::{Cell, json_for_template};
use super::row::{Row, quoted};
use crate::text::ChatMessage;

/// Fields of a message that templates read.
const PASSED_ON: [&str; 3] = ["name", "tool_call_id", "reasoning_content"];
const CALLS: [&str; 2] = ["tool_calls", "function_call"];
/// Flags that say whether a turn is trained, each with its value for "yes": OpenAI's, axolotl's two, ms-swift's and
/// torchtune's.
const FLAGS: [(&str, bool); 5] =
    [("weight", true), ("train", true), ("training", true), ("loss", true), ("masked", false)];
/// axolotl's ways to train a part of a turn.
const PARTIAL_FLAGS: [&str; 2] = ["train_detail", "training_detail"];
const MOST_KEYS_NOTED: usize = 12;

/// What turns have said that is not acted on.
#[derive(Clone, Debug, Default)]
pub(super) struct Unheeded {
    keys: BTreeSet<String>,
    trains_other_roles: bool,
}

impl Unheeded {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.keys.is_empty() {
            let keys = quoted(self.keys.iter().map(String::as_str));
            warnings.push(format!("unknown keys on turns are left out: {keys}"));
        }
        if self.trains_other_roles {
            warnings.push("a turn that is not the assistant's is flagged for training, but is not trained".into());
        }
        warnings
    }
}

/// Whether the field is a list of turns, in JSON or in Python's spelling.
pub(super) fn are_turns(row: &Row, field: &str) -> bool {
    let is_turn = |turn: Row| turn.declares("role") || turn.declares("from");
    let Some(cell) = row.get(field).filter(|cell| cell.looks_like_list()) else { return false };
    match row.list(field) {
        Ok(list) => list.is_some_and(|list| Row::from_json(list[0]).is_ok_and(is_turn)),
        Err(_) => cell.as_written().starts_with("[{'") && cell.as_written().contains("'role':"),
    }
}

fn part_text(part: &RawValue) -> Option<String> {
    let part = Row::from_json(part).ok()?;
    let is_text = part.get("type").is_some_and(|kind| kind.as_written() == "text");
    // torchtune puts a text part's text in `content`.
    match part.get("text").or_else(|| if is_text { part.get("content") } else { None })? {
        Cell::Text(text) => Some(text.clone()),
        _ => None,
    }
}

fn content(turn: &Row, field: &str, role: &str) -> Result<Option<String>, String> {
    if !turn.is_list(field) {
        return turn.optional_text(field);
    }
    match turn.list(field)?.into_iter().flatten().map(part_text).collect::<Option<String>>() {
        Some(text) => Ok(Some(text).filter(|text| !text.trim().is_empty())),
        // A tool may return any JSON.
        None if role == "tool" => turn.optional_text(field),
        None => Err(format!("`{field}` has a part that is not text")),
    }
}

/// What the turn's flags say about training it, if it has any.
fn training_flag(turn: &Row) -> Result<Option<bool>, String> {
    for key in PARTIAL_FLAGS {
        if turn.list(key)?.is_some() {
            return Err(format!("`{key}` trains a part of a turn, which is not supported. Remove it, or use `train`"));
        }
    }
    let mut is_trained = None;
    for (key, yes) in FLAGS {
        let Some(text) = turn.optional_text(key)? else { continue };
        let value = match text.trim().to_lowercase().as_str() {
            "true" | "1" | "1.0" => true,
            "false" | "0" | "0.0" => false,
            other => return Err(format!("`{key}` is {}, but must be 0, 1, false or true", quoted([other]))),
        };
        if is_trained.replace(value == yes).is_some_and(|earlier| earlier != (value == yes)) {
            return Err(format!("`{key}` contradicts another flag for training the turn. Remove one"));
        }
    }
    Ok(is_trained)
}

/// Calls of `{"name": ..., "arguments": ...}`, in the form that templates read.
fn tool_calls(functions: Vec<Value>) -> Value {
    functions.into_iter().map(|function| json!({"type": "function", "function": function})).collect()
}

/// ShareGPT's `function_call` turn has one call, or a list of them, as its text.
fn calls_in_text(turn: &Row, field: &str) -> Result<Value, String> {
    let functions = match json_for_template(&turn.text(field)?).map_err(|problem| format!("the call {problem}"))? {
        Value::Array(functions) => functions,
        function => vec![function],
    };
    if functions.is_empty() || !functions.iter().all(|function| function["name"].is_string()) {
        return Err("the call must be a JSON object with `name` and `arguments`, or a list of those".into());
    }
    Ok(tool_calls(functions))
}

fn is_optional_key(key: &str) -> bool {
    let lists = [&PASSED_ON[..], &CALLS, &PARTIAL_FLAGS];
    lists.iter().any(|keys| keys.contains(&key)) || FLAGS.iter().any(|(flag, _)| *flag == key)
}

fn message(turn: &Row, unheeded: &mut Unheeded) -> Result<ChatMessage, String> {
    let either = |usual, other| if turn.get(usual).is_none() && turn.declares(other) { other } else { usual };
    let role_field = either("role", "from");
    let content_field = either("content", "value");
    let speaker = turn.text(role_field)?.trim().to_lowercase();
    let role = match speaker.as_str() {
        "system" | "developer" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" | "bot" | "chatgpt" | "function_call" => "assistant",
        "tool" | "function" | "observation" | "ipython" => "tool",
        other => return Err(format!("`{role_field}` is {other:?}, but must be system, user, assistant or tool")),
    };

    let (text, calls) = if speaker == "function_call" {
        (None, Some(calls_in_text(turn, content_field)?))
    } else {
        let older_call = turn.value("function_call")?.map(|function| tool_calls(vec![function]));
        (content(turn, content_field, role)?, turn.list_value("tool_calls")?.or(older_call))
    };
    let may_be_empty = calls.is_some() || matches!(role, "system" | "tool") && turn.declares(content_field);
    if text.is_none() && !may_be_empty {
        return Err(format!("`{content_field}` is missing or empty. Fill it in, or remove the row"));
    }
    let mut more = Map::new();
    for key in PASSED_ON {
        more.extend(turn.value(key)?.map(|value| (key.to_owned(), value)));
    }
    more.extend(calls.map(|calls| ("tool_calls".to_owned(), calls)));

    let flag = training_flag(turn)?;
    unheeded.trains_other_roles |= flag == Some(true) && role != "assistant";
    for (key, cell) in turn.cells() {
        let is_known = key == role_field || key == content_field || is_optional_key(key);
        if !is_known && *cell != Cell::Null && unheeded.keys.len() < MOST_KEYS_NOTED {
            unheeded.keys.insert(key.into());
        }
    }
    Ok(ChatMessage { more, is_trained: flag != Some(false), ..ChatMessage::new(role, text.unwrap_or_default()) })
}

pub(super) fn messages(row: &Row, field: &str, unheeded: &mut Unheeded) -> Result<Vec<ChatMessage>, String> {
    let list = row.list(field)?.ok_or_else(|| format!("`{field}` is missing or empty"))?;
    let numbered = |(number, turn)| {
        let message = Row::from_json(turn).and_then(|turn| message(&turn, unheeded));
        message.map_err(|problem| format!("in message {number}, {problem}"))
    };
    (1..).zip(list).map(numbered).collect()
}

/// Earlier turns, as pairs of a question and its answer or as messages.
pub(super) fn history(row: &Row, field: &str, unheeded: &mut Unheeded) -> Result<Vec<ChatMessage>, String> {
    if are_turns(row, field) {
        return messages(row, field, unheeded);
    }
    let mut earlier = Vec::new();
    for (number, pair) in (1..).zip(row.list(field)?.unwrap_or_default()) {
        let texts: [&RawValue; 2] = serde_json::from_str(pair.get()).map_err(|_| {
            format!(
                "item {number} of `{field}` is not a pair of a question and its answer. If `{field}` is not earlier \
                 turns, rename it"
            )
        })?;
        let pair =
            Row::from_fields(["user", "assistant"].map(String::from).into_iter().zip(texts.map(Cell::from_json)))?;
        for role in ["user", "assistant"] {
            let text = pair.text(role).map_err(|problem| format!("in pair {number} of `{field}`, {problem}"))?;
            earlier.push(ChatMessage::new(role, text));
        }
    }
    Ok(earlier)
}
