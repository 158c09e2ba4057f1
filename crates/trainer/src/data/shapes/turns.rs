//! Reads a list of turns: chat `messages`, ShareGPT's `conversations`, or Alpaca's `history`.

use std::collections::BTreeSet;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::names::{SPEAKER, SPEECH};
use crate::data::cell::Cell;
use crate::data::json_text::json_for_template;
use crate::data::row::{Row, quoted};
use crate::text::ChatMessage;

/// Keys of a turn that go to the chat template as they are.
const TEMPLATE_KEYS: [&str; 3] = ["name", "tool_call_id", "reasoning_content"];
/// Keys of a turn that hold calls of tools.
const CALL_KEYS: [&str; 2] = ["tool_calls", "function_call"];
/// Flags that say whether a turn is trained, each with the value that means "trained". They are OpenAI's, axolotl's
/// two, ms-swift's and torchtune's.
const TRAINING_FLAGS: [(&str, bool); 5] =
    [("weight", true), ("train", true), ("training", true), ("loss", true), ("masked", false)];
/// axolotl's ways to train a part of a turn, which are refused.
const PARTIAL_TRAINING_KEYS: [&str; 2] = ["train_detail", "training_detail"];
/// How many unknown keys a warning lists.
const MOST_UNKNOWN_KEYS: usize = 12;

/// What a file's turns have in them that is not acted on.
#[derive(Clone, Debug, Default)]
pub struct IgnoredInTurns {
    unknown_keys: BTreeSet<String>,
    /// Whether a turn that is not the assistant's is flagged for training.
    flags_other_roles: bool,
}

impl IgnoredInTurns {
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.unknown_keys.is_empty() {
            let keys = quoted(self.unknown_keys.iter().map(String::as_str));
            warnings.push(format!("unknown keys on turns are left out: {keys}"));
        }
        if self.flags_other_roles {
            warnings.push("a turn that is not the assistant's is flagged for training, but is not trained".into());
        }
        warnings
    }
}

/// The role that chat templates know a speaker by, if it is one that data sets use.
pub fn role_of(speaker: &str) -> Option<&'static str> {
    match speaker.trim().to_lowercase().as_str() {
        "system" | "developer" => Some("system"),
        "user" | "human" => Some("user"),
        "assistant" | "gpt" | "model" | "bot" | "chatgpt" | "function_call" => Some("assistant"),
        "tool" | "function" | "observation" | "ipython" => Some("tool"),
        _ => None,
    }
}

/// Whether a field for the prompt or the history is a list of turns. A faulty turn counts too, so that it is reported.
pub fn holds_turns(row: &Row, key: &str) -> bool {
    // Only text could be a prompt in its own right.
    let is_real_list = row.is_list(key);
    starts_with_turn(row, key, |item| is_real_list || item.declares_any(&SPEECH) || known_role(item).is_some())
}

/// Whether the answer's field is a list of turns, rather than a JSON answer such as
/// `[{"name": "Ann", "role": "admin"}]`. `follows_turns` is whether the prompt is a list of turns.
pub fn answer_holds_turns(row: &Row, key: &str, follows_turns: bool) -> bool {
    // After a plain prompt, a text that spells turns is the answer as it stands.
    if !follows_turns && !row.is_list(key) {
        return false;
    }
    starts_with_turn(row, key, |item| {
        let role = known_role(item);
        let is_whole_turn = role.is_some() && item.declares_any(&SPEECH);
        // After turns, a turn whose role or whose `content` is misspelled must be reported, and not trained as JSON.
        let is_almost_turn = role == Some("assistant") || (item.declares("role") && item.declares("content"));
        is_whole_turn || (follows_turns && is_almost_turn)
    })
}

/// The role of an item's speaker, if it has one that is known.
fn known_role(item: &Row) -> Option<&'static str> {
    SPEAKER.into_iter().find_map(|key| role_of(item.get(key)?.as_written()))
}

/// Whether the field is a list whose first item names a speaker and passes `is_turn`.
///
/// Turns in Python's spelling count too, so that reading them gives an error with the remedy.
fn starts_with_turn(row: &Row, key: &str, is_turn: impl Fn(&Row) -> bool) -> bool {
    let Some(cell) = row.get(key) else { return false };
    if !cell.looks_like_list() {
        return false;
    }
    match row.list(key) {
        Ok(None) => false,
        Ok(Some(items)) => Row::from_json(items[0]).is_ok_and(|item| item.declares_any(&SPEAKER) && is_turn(&item)),
        Err(_) => {
            let text = cell.as_written();
            let has_key = |key: &str| text.contains(&format!("'{key}':"));
            text.starts_with("[{'") && has_key("role") && SPEECH.into_iter().any(has_key)
        }
    }
}

/// The messages of a field that is a list of turns.
pub fn read_turns(row: &Row, key: &str, ignored: &mut IgnoredInTurns) -> Result<Vec<ChatMessage>, String> {
    let items = row.list(key)?.ok_or_else(|| format!("`{key}` is missing or empty"))?;
    let mut messages = Vec::new();
    for (number, item) in (1..).zip(items) {
        let message = Row::from_json(item).and_then(|turn| read_turn(&turn, ignored));
        messages.push(message.map_err(|problem| format!("in message {number}, {problem}"))?);
    }
    Ok(messages)
}

/// The messages of a field with earlier turns: a list of turns, or of pairs of a question and its answer.
pub fn read_history(row: &Row, key: &str, ignored: &mut IgnoredInTurns) -> Result<Vec<ChatMessage>, String> {
    if holds_turns(row, key) {
        return read_turns(row, key, ignored);
    }
    let mut messages = Vec::new();
    for (number, item) in (1..).zip(row.list(key)?.unwrap_or_default()) {
        let Ok([question, answer]) = serde_json::from_str::<[&RawValue; 2]>(item.get()) else {
            return Err(format!(
                "item {number} of `{key}` is not a pair of a question and its answer. If `{key}` is not earlier \
                 turns, rename it"
            ));
        };
        let pair = Row::from_fields([
            ("user".to_owned(), Cell::from_json(question)),
            ("assistant".to_owned(), Cell::from_json(answer)),
        ])?;
        for role in ["user", "assistant"] {
            let text = pair.text(role).map_err(|problem| format!("in pair {number} of `{key}`, {problem}"))?;
            messages.push(ChatMessage::new(role, text));
        }
    }
    Ok(messages)
}

pub(super) fn read_turn(turn: &Row, ignored: &mut IgnoredInTurns) -> Result<ChatMessage, String> {
    let role_key = usual_or_sharegpt_key(turn, "role", "from");
    let content_key = usual_or_sharegpt_key(turn, "content", "value");
    let speaker = turn.text(role_key)?.trim().to_lowercase();
    let Some(role) = role_of(&speaker) else {
        return Err(format!("`{role_key}` is {speaker:?}, but must be system, user, assistant or tool"));
    };

    let text;
    let calls;
    if speaker == "function_call" {
        text = None;
        calls = Some(calls_in_text(turn, content_key)?);
    } else {
        // OpenAI's older format has a single `function_call` in place of `tool_calls`.
        let single_call = turn.template_value("function_call")?.map(|function| tool_calls(vec![function]));
        text = content_text(turn, content_key, role)?;
        calls = turn.template_list("tool_calls")?.or(single_call);
    }
    let may_be_empty = calls.is_some() || (matches!(role, "system" | "tool") && turn.declares(content_key));
    if text.is_none() && !may_be_empty {
        return Err(format!("`{content_key}` is missing or empty. Fill it in, or remove the row"));
    }

    let mut other_fields = Map::new();
    for key in TEMPLATE_KEYS {
        if let Some(value) = turn.template_value(key)? {
            other_fields.insert(key.into(), value);
        }
    }
    if let Some(calls) = calls {
        other_fields.insert("tool_calls".into(), calls);
    }

    let flag = training_flag(turn)?;
    if flag == Some(true) && role != "assistant" {
        ignored.flags_other_roles = true;
    }
    for (key, cell) in turn.cells() {
        let is_known = key == role_key || key == content_key || is_optional_key(key);
        if !is_known && *cell != Cell::Null && ignored.unknown_keys.len() < MOST_UNKNOWN_KEYS {
            ignored.unknown_keys.insert(key.into());
        }
    }
    Ok(ChatMessage { role, content: text.unwrap_or_default(), other_fields, is_trained: flag.unwrap_or(true) })
}

/// The `usual` key, unless the turn has nothing under it and has ShareGPT's instead.
fn usual_or_sharegpt_key(turn: &Row, usual: &'static str, sharegpt: &'static str) -> &'static str {
    if turn.get(usual).is_none() && turn.declares(sharegpt) { sharegpt } else { usual }
}

fn is_optional_key(key: &str) -> bool {
    TEMPLATE_KEYS.contains(&key)
        || CALL_KEYS.contains(&key)
        || PARTIAL_TRAINING_KEYS.contains(&key)
        || TRAINING_FLAGS.iter().any(|(flag, _)| *flag == key)
}

/// A turn's text, unless it is blank. The content may be a list of parts, whose texts are joined.
fn content_text(turn: &Row, key: &str, role: &str) -> Result<Option<String>, String> {
    if !turn.is_list(key) {
        return turn.optional_text(key);
    }
    let parts = turn.list(key)?.unwrap_or_default();
    match parts.into_iter().map(part_text).collect::<Option<String>>() {
        Some(text) if text.trim().is_empty() => Ok(None),
        Some(text) => Ok(Some(text)),
        // A tool may return any JSON.
        None if role == "tool" => turn.optional_text(key),
        None => Err(format!("`{key}` has a part that is not text")),
    }
}

/// The text of one part of a turn's content, unless the part is something else, such as an image.
fn part_text(part: &RawValue) -> Option<String> {
    let part = Row::from_json(part).ok()?;
    let mut cell = part.get("text");
    // torchtune puts the text in `content`.
    if cell.is_none() && part.get("type").is_some_and(|kind| kind.as_written() == "text") {
        cell = part.get("content");
    }
    match cell? {
        Cell::Text(text) => Some(text.clone()),
        _ => None,
    }
}

/// Whether the turn's flags say that it is trained, if it has any.
fn training_flag(turn: &Row) -> Result<Option<bool>, String> {
    for key in PARTIAL_TRAINING_KEYS {
        if turn.list(key)?.is_some() {
            return Err(format!("`{key}` trains a part of a turn, which is not supported. Remove it, or use `train`"));
        }
    }
    let mut flag = None;
    for (key, value_if_trained) in TRAINING_FLAGS {
        let Some(text) = turn.optional_text(key)? else { continue };
        let value = match text.trim().to_lowercase().as_str() {
            "true" | "1" | "1.0" => true,
            "false" | "0" | "0.0" => false,
            other => return Err(format!("`{key}` is {}, but must be 0, 1, false or true", quoted([other]))),
        };
        let is_trained = value == value_if_trained;
        if flag.is_some_and(|earlier| earlier != is_trained) {
            return Err(format!("`{key}` contradicts another flag for training the turn. Remove one"));
        }
        flag = Some(is_trained);
    }
    Ok(flag)
}

/// Wraps functions of the form `{"name": ..., "arguments": ...}` as the calls that chat templates read.
fn tool_calls(functions: Vec<Value>) -> Value {
    functions.into_iter().map(|function| json!({"type": "function", "function": function})).collect()
}

/// The calls of ShareGPT's `function_call` turn, whose text is one call or a list of them.
fn calls_in_text(turn: &Row, key: &str) -> Result<Value, String> {
    let functions = match json_for_template(&turn.text(key)?).map_err(|problem| format!("the call {problem}"))? {
        Value::Array(functions) => functions,
        function => vec![function],
    };
    if functions.is_empty() || !functions.iter().all(|function| function["name"].is_string()) {
        return Err("the call must be a JSON object with `name` and `arguments`, or a list of those".into());
    }
    Ok(tool_calls(functions))
}
