//! Tells the user how a file's rows were understood.

use super::names::{AFTER_PROMPT, HISTORY};
use super::{Mapping, PromptSource};
use crate::data::row::quoted;

impl Mapping {
    /// What became of each field in the rows so far, such as
    /// "`question` as the user's turn and `answer` as the answer; not used: `id`".
    pub fn describe(&self) -> String {
        let used = self.describe_used_fields();
        if self.unused_keys.is_empty() {
            return used;
        }
        format!("{used}; not used: {}", quoted(self.unused_keys.iter().map(String::as_str)))
    }

    /// What the turns of the rows so far have asked for in vain.
    pub fn warnings(&self) -> Vec<String> {
        self.ignored_in_turns.warnings()
    }

    pub(super) fn describe_used_fields(&self) -> String {
        let answer = quoted(self.answer.as_deref());
        let prompt = match &self.prompt {
            PromptSource::None => return format!("{answer}, every token trained"),
            PromptSource::Turns(key) if self.answer.is_some() => {
                return format!("`{key}` as the earlier turns and {answer} as the answer");
            }
            PromptSource::Turns(key) => return format!("`{key}`, with the assistant's turns trained"),
            PromptSource::NamedField(key) => format!("`{key}`"),
            PromptSource::DetectedField(key) => {
                let extras = AFTER_PROMPT.into_iter().filter(|extra| self.used_extras.contains(extra));
                quoted(std::iter::once(*key).chain(extras))
            }
            PromptSource::Template(template) => quoted(template.keys()),
        };
        let history = if self.used_extras.contains(HISTORY) { "`history` as earlier turns, " } else { "" };
        format!("{history}{prompt} as the user's turn and {answer} as the answer")
    }
}
