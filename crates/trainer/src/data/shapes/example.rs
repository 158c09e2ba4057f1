//! Builds the conversation or the document that a row stands for.

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use super::names::{AFTER_PROMPT, HISTORY, SYSTEM, TOOLS};
use super::turns::{answer_holds_turns, read_history, read_turns};
use super::{Example, Mapping, PromptSource};
use crate::data::row::Row;
use crate::text::{ChatMessage, Conversation};

impl Mapping {
    /// The example to train on. The error says what is wrong with the row.
    pub fn example(&mut self, row: &Row) -> Result<Example, Message> {
        self.check_fields(row)?;
        if let Some(ranked) = self.ranked {
            return self.ranked_example(row, ranked);
        }
        if let (PromptSource::None, Some(key)) = (&self.prompt, &self.answer) {
            row.require_no_list(key)?;
            return Ok(Example::Document(row.text(key)?));
        }
        let mut conversation = self.conversation_before_answer(row)?;
        self.add_answer(row, &mut conversation.messages)?;
        require_trained_answer(&conversation.messages)?;
        Ok(Example::Chat(conversation))
    }

    /// The turns for the model to answer. If the row's turns end with an answer, that is left out.
    pub fn prompt(&mut self, row: &Row) -> Result<Conversation, Message> {
        let mut conversation = self.conversation_before_answer(row)?;
        conversation.messages.pop_if(|last| last.is_assistant());
        if conversation.messages.is_empty() {
            return Err("it has nothing to answer".into());
        }
        Ok(conversation)
    }

    /// All of the row's turns and tools, apart from any field that holds the answer.
    pub(super) fn conversation_before_answer(&mut self, row: &Row) -> Result<Conversation, Message> {
        let mut messages = Vec::new();
        if self.has_earlier_turns(row) {
            messages = read_history(row, HISTORY, &mut self.ignored_in_turns)?;
        }
        match &self.prompt {
            PromptSource::Turns(key) => messages = read_turns(row, key, &mut self.ignored_in_turns)?,
            PromptSource::NamedField(key) => {
                row.require_no_list(key)?;
                messages.push(ChatMessage::new("user", row.text(key)?));
            }
            PromptSource::DetectedField(key) => {
                messages.push(ChatMessage::new("user", self.prompt_with_extras(row, key)?));
            }
            PromptSource::Template(template) => messages.push(ChatMessage::new("user", template.fill(row)?)),
            PromptSource::None => {}
        }
        self.with_system_and_tools(row, messages)
    }

    pub(super) fn with_system_and_tools(
        &self,
        row: &Row,
        mut messages: Vec<ChatMessage>,
    ) -> Result<Conversation, Message> {
        let has_system = messages.iter().any(|message| message.role == "system");
        if !has_system && let Some(system) = self.system_prompt(row)? {
            messages.insert(0, ChatMessage::new("system", system));
        }
        Ok(Conversation { messages, tools: row.template_list(TOOLS)? })
    }

    /// The field `key` and then any `input` and `context`, with an empty line between them.
    fn prompt_with_extras(&self, row: &Row, key: &str) -> Result<String, Message> {
        row.require_no_list(key)?;
        let mut parts = Vec::new();
        // In Alpaca's shape the `input` may be the whole request, and the `instruction` empty.
        let may_be_empty = key == "instruction" && self.is_extra("input") && row.optional_text("input")?.is_some();
        if may_be_empty {
            parts.extend(row.optional_text(key)?);
        } else {
            parts.push(row.text(key)?);
        }
        for extra in AFTER_PROMPT {
            if self.is_extra(extra) {
                parts.extend(row.optional_text(extra)?);
            }
        }
        // A single part may be large, and is not copied.
        Ok(if parts.len() == 1 { parts.remove(0) } else { parts.join("\n\n") })
    }

    /// The row's own system prompt, or else the user's default.
    fn system_prompt(&self, row: &Row) -> Result<Option<String>, Message> {
        let mut system = None;
        for key in SYSTEM {
            row.require_no_list(key)?;
            system = system.or(row.optional_text(key)?);
        }
        Ok(system.or_else(|| self.default_system.clone()))
    }

    /// Appends the answer's field, if there is one: as its turns if it holds turns, and otherwise as one turn.
    fn add_answer(&mut self, row: &Row, messages: &mut Vec<ChatMessage>) -> Result<(), Message> {
        let Some(key) = &self.answer else { return Ok(()) };
        let prompt_turns = match &self.prompt {
            PromptSource::Turns(prompt_key) => Some(prompt_key.as_str()),
            _ => None,
        };
        let follows_turns = prompt_turns.is_some();
        let is_turns = answer_holds_turns(row, key, follows_turns);

        // In TRL's shape of a prompt and a completion, no turn of the prompt is trained, not even the assistant's.
        if prompt_turns == Some("prompt") || (follows_turns && is_turns) {
            for message in messages.iter_mut() {
                message.is_trained = false;
            }
        }
        if !is_turns {
            messages.push(ChatMessage::new("assistant", row.text(key)?));
            return Ok(());
        }

        let answer =
            read_turns(row, key, &mut self.ignored_in_turns).map_err(|problem| format!("in `{key}`, {problem}"))?;
        if !answer[0].is_assistant() {
            return Err(message!(
                "`{key}` starts with a {} message, so it is a whole conversation and not an answer. Read it with {}",
                answer[0].role,
                Setting::with_value("prompt_field", key)
            ));
        }
        messages.extend(answer);
        Ok(())
    }
}

/// Refuses a conversation that has nothing to teach.
pub(super) fn require_trained_answer(messages: &[ChatMessage]) -> Result<(), Message> {
    if !messages.iter().any(ChatMessage::is_assistant) {
        return Err("it has no assistant message, so there is nothing to learn. Add one, or remove the row".into());
    }
    if messages[0].is_assistant() {
        return Err("it starts with an assistant message, which answers nothing. Put a user message first".into());
    }
    if !messages.iter().any(ChatMessage::is_trained_answer) {
        return Err("its flags leave no assistant message to train. Change one, or remove the row".into());
    }
    Ok(())
}
