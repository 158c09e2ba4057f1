//! The usual names of fields, in lower case.

pub(super) const TURNS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The likeliest first.
pub(super) const PROMPTS: [&str; 6] = ["instruction", "prompt", "question", "input", "text", "sentence"];
pub(super) const ANSWERS: [&str; 6] = ["output", "completion", "response", "answer", "label", "target"];
/// What follows a prompt in the user's turn, in this order.
pub(super) const AFTER_PROMPT: [&str; 2] = ["input", "context"];
pub(super) const HISTORY: &str = "history";
pub(super) const SYSTEM: [&str; 2] = ["system", "system_prompt"];
pub(super) const TOOLS: &str = "tools";
/// Answers that are one of a few classes.
pub(super) const LABELS: [&str; 4] = ["label", "label_text", "category", "class"];
/// Names that are not taken for the answer, but might be it.
const LIKE_ANSWERS: [&str; 7] = ["answers", "labels", "label_text", "outputs", "responses", "solution", "chosen"];
/// What may stand beside a `text` that is trained whole.
pub(super) const ABOUT_TEXT: [&str; 8] = ["id", "idx", "url", "source", "meta", "metadata", "timestamp", "date"];

pub(super) fn might_be_answer(key: &str) -> bool {
    ANSWERS.contains(&key) || LIKE_ANSWERS.contains(&key)
}

/// Whether a row must have a value under this name, if it has the name.
pub(super) fn is_essential(key: &str) -> bool {
    TURNS.contains(&key) || ANSWERS.contains(&key) || PROMPTS.contains(&key) && !AFTER_PROMPT.contains(&key)
}

pub(super) fn is_usual(key: &str) -> bool {
    let lists = [&TURNS[..], &PROMPTS, &AFTER_PROMPT, &[HISTORY, TOOLS], &SYSTEM, &ABOUT_TEXT];
    might_be_answer(key) || lists.iter().any(|names| names.contains(&key))
}
