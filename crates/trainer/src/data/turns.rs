//! A list of turns: chat `messages`, or ShareGPT's `conversations`.

use serde_json::{Map, Value, json};

use super::row::Row;
use crate::text::Message;

/// Fields of a message that templates read.
const PASSED_ON: [&str; 3] = ["name", "tool_call_id", "reasoning_content"];

/// Columnar files give every object every field, with null where it has none.
pub(super) fn without_nulls(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(name, value)| (name, without_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().map(without_nulls).collect(),
        other => other,
    }
}

fn content(turn: &Row, field: &str) -> Result<Option<String>, String> {
    let Some(Value::Array(parts)) = turn.get(field) else { return turn.optional_text(field) };
    let text =
        |part: &Value| part["text"].as_str().map(String::from).ok_or(format!("`{field}` has a part that is not text"));
    Ok(Some(parts.iter().map(text).collect::<Result<String, _>>()?).filter(|text| !text.trim().is_empty()))
}

fn message(value: &Value) -> Result<Message, String> {
    let turn = Row::from_value(value)?;
    let [role_field, content_field] = [["role", "from"], ["content", "value"]]
        .map(|names| names[usize::from(turn.get(names[0]).is_none() && turn.declares(names[1]))]);
    let role = match turn.text(role_field)?.trim().to_lowercase().as_str() {
        "system" | "developer" => "system",
        "user" | "human" => "user",
        "assistant" | "gpt" | "model" | "bot" | "chatgpt" => "assistant",
        "tool" | "function" | "observation" | "ipython" => "tool",
        other => return Err(format!("`{role_field}` is {other:?}, but must be system, user, assistant or tool")),
    };
    let older_call = turn.get("function_call").map(|call| vec![json!({"type": "function", "function": call})]);
    let calls =
        turn.list("tool_calls")?.or(older_call).map(|calls| ("tool_calls".to_owned(), without_nulls(calls.into())));
    let content = match content(&turn, content_field)? {
        Some(content) => content,
        None if calls.is_some() || matches!(role, "system" | "tool") && turn.declares(content_field) => String::new(),
        None => return Err(format!("`{content_field}` is missing or empty. Fill it in, or remove the row")),
    };
    let passed_on = PASSED_ON.into_iter().filter_map(|name| Some((name.to_owned(), turn.get(name)?.clone())));
    Ok(Message { role, content, more: passed_on.chain(calls).collect::<Map<_, _>>(), is_trained: true })
}

pub(super) fn messages(row: &Row, field: &str) -> Result<Vec<Message>, String> {
    let numbered = |(index, value)| message(value).map_err(|problem| format!("in message {}, {problem}", index + 1));
    let list = row.list(field)?.ok_or_else(|| format!("`{field}` is missing or empty"))?;
    list.iter().enumerate().map(numbered).collect()
}
