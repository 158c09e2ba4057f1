//! The reasoning that some models write before an answer, between `<think>` and `</think>`.

use serde_json::Value;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::ChatMessage;

pub const THOUGHT_START: &str = "<think>";
pub const THOUGHT_END: &str = "</think>";
/// The field of a message that may hold its thoughts, apart from its content.
const REASONING_FIELD: &str = "reasoning_content";

pub fn is_thought_tag(text: &str) -> bool {
    text == THOUGHT_START || text == THOUGHT_END
}

/// Splits an answer into its thoughts, with their tags and the space after them, and the rest.
pub fn split_thoughts(answer: &str) -> (&str, &str) {
    let rest = answer.rsplit_once(THOUGHT_END).map_or(answer, |(_, rest)| rest.trim_start());
    answer.split_at(answer.len() - rest.len())
}

/// Whether a message has thoughts, in its content or in a field of their own.
pub fn has_thoughts(message: &ChatMessage) -> bool {
    message.content.contains(THOUGHT_END) || message.other_fields.contains_key(REASONING_FIELD)
}

/// Whether a prompt ends inside the answer's thoughts.
pub fn opens_thoughts(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THOUGHT_START)
}

/// The text that the model has to produce after `prompt`. `written` is what the template writes for the answer
/// `message`.
///
/// The two differ because templates are made for prompts, in which an answer is history, so some drop its thoughts.
/// A generation prompt may also open the thoughts, or close them, though the template's own answers do not.
pub fn answer_after(prompt: &str, written: &str, message: &ChatMessage) -> Result<String, Message> {
    let (thoughts, rest) = split_thoughts(written);
    if prompt.trim_end().ends_with(THOUGHT_END) {
        let without_tags = thoughts.replace(THOUGHT_START, "").replace(THOUGHT_END, "");
        if !without_tags.trim().is_empty() {
            return Err(message!(
                "its last answer has thoughts, but the chat template's prompt leaves no room for any. Remove them, or \
                 turn thinking on with {}",
                Setting::named("template_option")
            ));
        }
        return Ok(rest.into());
    }

    let answer = if thoughts.is_empty() { with_thoughts_restored(prompt, written, message) } else { written.into() };
    // If the prompt has opened the thoughts, the answer does not open them again.
    if opens_thoughts(prompt)
        && let Some(inside) = answer.trim_start().strip_prefix(THOUGHT_START)
    {
        let space_in_prompt = &prompt[prompt.trim_end().len()..];
        return Ok(inside.strip_prefix(space_in_prompt).unwrap_or(inside).into());
    }
    Ok(answer)
}

/// `written`, after any thoughts of `message` that the template has dropped.
fn with_thoughts_restored(prompt: &str, written: &str, message: &ChatMessage) -> String {
    let (in_content, _) = split_thoughts(&message.content);
    if !in_content.is_empty() {
        return format!("{in_content}{}", written.trim_start());
    }
    let in_field = message.other_fields.get(REASONING_FIELD).and_then(Value::as_str).unwrap_or_default().trim();
    if !in_field.is_empty() && opens_thoughts(prompt) {
        return format!("{in_field}\n{THOUGHT_END}\n\n{}", written.trim_start());
    }
    written.into()
}
