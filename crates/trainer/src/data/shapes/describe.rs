//! Tells the user how a file's rows were understood.

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::names::{ABOUT_TEXT, AFTER_PROMPT, HISTORY};
use super::ranked::Ranked;
use super::{Mapping, PromptSource};
use crate::data::RowKind;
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

    /// What the rows so far have had that the user may have meant to be used.
    pub fn warnings(&self) -> Vec<Message> {
        let mut warnings: Vec<_> = self.ignored_in_turns.warnings().into_iter().map(Message::from).collect();
        warnings.extend(self.forgotten_prompt());
        warnings
    }

    /// An answer that is named without its prompt is trained as plain text, which is seldom meant if the row has more.
    fn forgotten_prompt(&self) -> Option<Message> {
        let is_plain_text = self.kind() == RowKind::Text;
        let has_other_fields = self.unused_keys.iter().any(|key| !ABOUT_TEXT.contains(&key.as_str()));
        if !is_plain_text || !has_other_fields || self.answer.as_deref() == Some("text") {
            return None;
        }
        let answer = quoted(self.answer.as_deref());
        Some(message!(
            "no field is the prompt, so the model learns only to write the text of {answer}. If that is the answer to \
             another field, name that field with {}",
            Setting::named("prompt_field")
        ))
    }

    pub(super) fn describe_used_fields(&self) -> String {
        let answer = match self.ranked {
            None => quoted(self.answer.as_deref()),
            Some(Ranked::Pair([chosen, rejected])) => format!("`{chosen}` over `{rejected}`"),
            Some(marked) => format!("{}, marked by `{}`,", quoted(self.answer.as_deref()), marked.other_key()),
        };
        let prompt = match &self.prompt {
            PromptSource::None if self.ranked.is_some() => return format!("{answer} as the conversation"),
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
