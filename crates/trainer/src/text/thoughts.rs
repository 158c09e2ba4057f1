//! The reasoning that some models write before an answer.

use tightfit_planner::{Message, Setting, message};

use super::ChatMessage;

pub(crate) const THOUGHT_START: &str = "<think>";
pub(crate) const THOUGHT_END: &str = "</think>";

/// An answer's thoughts, with their tags and the space after them, and the rest of it.
pub(super) fn split_thoughts(answer: &str) -> (&str, &str) {
    let rest = answer.rsplit_once(THOUGHT_END).map_or(answer, |(_, rest)| rest.trim_start());
    answer.split_at(answer.len() - rest.len())
}

pub(super) fn opens_thoughts(prompt: &str) -> bool {
    prompt.trim_end().ends_with(THOUGHT_START)
}

/// What the model has to write after `prompt`, given what the template writes for `message`.
///
/// Templates are made for prompts, where an answer is history, so some drop its thoughts. And a generation prompt may
/// open the thoughts, or close them, though the template's own answers do not.
pub(super) fn answer_after(prompt: &str, written: &str, message: &ChatMessage) -> Result<String, Message> {
    let (thoughts, rest) = split_thoughts(written);
    if prompt.trim_end().ends_with(THOUGHT_END) {
        if !thoughts.replace(THOUGHT_START, "").replace(THOUGHT_END, "").trim().is_empty() {
            let problem = "its last answer has thoughts, but the chat template's prompt leaves no room for any";
            return Err(message!(
                "{problem}. Remove them, or turn thinking on with {}",
                Setting::named("template_option")
            ));
        }
        return Ok(rest.into());
    }

    let mut answer = written.to_owned();
    if thoughts.is_empty() {
        let own = split_thoughts(&message.content).0;
        let apart = message.more.get("reasoning_content").and_then(|text| text.as_str()).unwrap_or_default().trim();
        if !own.is_empty() {
            answer = format!("{own}{}", written.trim_start());
        } else if !apart.is_empty() && opens_thoughts(prompt) {
            answer = format!("{apart}\n{THOUGHT_END}\n\n{}", written.trim_start());
        }
    }
    if opens_thoughts(prompt)
        && let Some(inside) = answer.trim_start().strip_prefix(THOUGHT_START)
    {
        let space = &prompt[prompt.trim_end().len()..];
        return Ok(inside.strip_prefix(space).unwrap_or(inside).into());
    }
    Ok(answer)
}
