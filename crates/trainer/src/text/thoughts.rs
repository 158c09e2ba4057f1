//! The reasoning that some models write before an answer, between tags such as `<think>` and `</think>`.

use serde_json::Value;
use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::ChatMessage;

pub const THOUGHT_START: &str = "<think>";
pub const THOUGHT_END: &str = "</think>";
/// The field of a message that may hold its thoughts, apart from its content.
const REASONING_FIELD: &str = "reasoning_content";

/// How a family marks its thoughts.
#[derive(Clone, Copy)]
struct Tags {
    /// The token that opens them.
    token: &'static str,
    /// That token with any name after it.
    start: &'static str,
    end: &'static str,
    /// What comes between them and the answer.
    gap: &'static str,
}

/// Those of Qwen and DeepSeek, of Gemma 4, and of Mistral.
const ALL_TAGS: [Tags; 3] = [
    Tags { token: THOUGHT_START, start: THOUGHT_START, end: THOUGHT_END, gap: "\n\n" },
    Tags { token: "<|channel>", start: "<|channel>thought", end: "<channel|>", gap: "" },
    Tags { token: "[THINK]", start: "[THINK]", end: "[/THINK]", gap: "" },
];

pub fn is_thought_tag(text: &str) -> bool {
    ALL_TAGS.iter().any(|tags| text == tags.token || text == tags.end)
}

/// Where the first thoughts in `text` start.
pub fn find_thoughts(text: &str) -> Option<usize> {
    ALL_TAGS.iter().filter_map(|tags| text.find(tags.start)).min()
}

/// Splits an answer into its thoughts, with their tags and the space after them, and the rest.
pub fn split_thoughts(answer: &str) -> (&str, &str) {
    let split = ALL_TAGS.iter().find_map(|tags| answer.rsplit_once(tags.end));
    let rest = split.map_or(answer, |(_, rest)| rest.trim_start());
    answer.split_at(answer.len() - rest.len())
}

/// Whether a message has thoughts, in its content or in a field of their own.
pub fn has_thoughts(message: &ChatMessage) -> bool {
    !split_thoughts(&message.content).0.is_empty() || message.other_fields.contains_key(REASONING_FIELD)
}

/// The tags of the thoughts that a prompt ends inside.
fn open_tags(prompt: &str) -> Option<Tags> {
    ALL_TAGS.into_iter().find(|tags| prompt.trim_end().ends_with(tags.start))
}

/// Whether a prompt ends inside the answer's thoughts.
pub fn opens_thoughts(prompt: &str) -> bool {
    open_tags(prompt).is_some()
}

/// The text that the model has to produce after `prompt`. `written` is what the template writes for the answer
/// `message`.
///
/// The two differ because templates are made for prompts, in which an answer is history, so some drop its thoughts.
/// A generation prompt may also open the thoughts, or close them, though the template's own answers do not.
pub fn answer_after(prompt: &str, written: &str, message: &ChatMessage) -> Result<String, Message> {
    let (thoughts, rest) = split_thoughts(written);
    if let Some(tags) = ALL_TAGS.iter().find(|tags| prompt.trim_end().ends_with(tags.end)) {
        let without_tags = thoughts.replace(tags.start, "").replace(tags.end, "");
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
    if let Some(tags) = open_tags(prompt)
        && let Some(inside) = answer.trim_start().strip_prefix(tags.start)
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
    if let Some(Tags { end, gap, .. }) = open_tags(prompt).filter(|_| !in_field.is_empty()) {
        return format!("{in_field}\n{end}{gap}{}", written.trim_start());
    }
    written.into()
}

#[test]
fn each_familys_thoughts_are_restored_or_refused() {
    for (start, end) in [("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")] {
        let with_thoughts = format!("{start}\nwhy{end}yes");
        let message = ChatMessage::new("assistant", with_thoughts.clone());
        assert_eq!(answer_after("model\n", "yes", &message).unwrap(), with_thoughts);
        assert_eq!(answer_after(&format!("model\n{start}\n"), "yes", &message).unwrap(), format!("why{end}yes"));
        assert!(answer_after(&format!("model\n{start}\n{end}"), &with_thoughts, &message).is_err());
    }
}
