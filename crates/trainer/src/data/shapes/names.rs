//! The usual names of fields, as keys: in lower case. In each list, the likeliest name comes first.

/// A whole conversation.
pub const TURNS: [&str; 3] = ["messages", "conversations", "conversation"];
/// The user's turn.
pub const PROMPTS: [&str; 6] = ["instruction", "prompt", "question", "input", "text", "sentence"];
/// The assistant's turn.
pub const ANSWERS: [&str; 6] = ["output", "completion", "response", "answer", "label", "target"];
/// What follows a prompt in the user's turn, in this order.
pub const AFTER_PROMPT: [&str; 2] = ["input", "context"];
/// The turns before the prompt.
pub const HISTORY: &str = "history";
/// The system prompt.
pub const SYSTEM: [&str; 2] = ["system", "system_prompt"];
/// The tools that the assistant may call.
pub const TOOLS: &str = "tools";
/// An answer that is one of a few classes.
pub const LABELS: [&str; 4] = ["label", "label_text", "category", "class"];
/// The chosen and the rejected side of a pair.
pub const SIDES: [[&str; 2]; 3] =
    [["chosen", "rejected"], ["preferred_output", "non_preferred_output"], ["chosen_response", "rejected_response"]];
/// The object that has the turns before OpenAI's pairs.
pub const OPENAI_INPUT: &str = "input";
/// An answer that is marked as good or bad.
pub const MARKED_ANSWER: &str = "completion";
/// That mark.
pub const MARK: &str = "label";
/// Names that are not taken for the answer, but might be it.
const LIKE_ANSWERS: [&str; 7] = ["answers", "labels", "label_text", "outputs", "responses", "solution", "chosen"];
/// Fields that may stand beside a document's `text`, as they only describe it.
pub const ABOUT_TEXT: [&str; 8] = ["id", "idx", "url", "source", "meta", "metadata", "timestamp", "date"];

/// In a turn, who speaks.
pub const SPEAKER: [&str; 2] = ["role", "from"];
/// In a turn, what is said: its text, or its calls of tools.
pub const SPEECH: [&str; 4] = ["content", "value", "tool_calls", "function_call"];

pub fn might_be_answer(key: &str) -> bool {
    ANSWERS.contains(&key) || LIKE_ANSWERS.contains(&key)
}

/// Whether a field of this name must not be empty, in a file that has it.
pub fn is_essential(key: &str) -> bool {
    let is_main_prompt = PROMPTS.contains(&key) && !AFTER_PROMPT.contains(&key);
    TURNS.contains(&key) || ANSWERS.contains(&key) || is_main_prompt
}

/// Whether data sets often have a column of this name.
pub fn is_usual(key: &str) -> bool {
    let lists: [&[&str]; 7] =
        [SIDES.as_flattened(), &TURNS, &PROMPTS, &AFTER_PROMPT, &[HISTORY, TOOLS], &SYSTEM, &ABOUT_TEXT];
    might_be_answer(key) || lists.iter().any(|names| names.contains(&key))
}
