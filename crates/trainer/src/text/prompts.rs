//! How generation starts and stops.

use std::borrow::Cow;

use serde_json::Value;

use super::thoughts::opens_thoughts;
use super::{ChatMessage, Conversation, MARK, Tokenizer};
use crate::Error;

/// The field of the generation settings that lists the stop tokens.
pub(super) const STOPS_FIELD: &str = "eos_token_id";

impl Tokenizer {
    /// The tokens of a prompt: the user's turn of a conversation if the model `is_chat`, or else the start of a text.
    ///
    /// # Errors
    /// If the prompt is empty, or the chat template refuses it or would leave out `system`.
    pub fn encode_prompt(&self, text: &str, is_chat: bool, system: Option<&str>) -> Result<Vec<u32>, Error> {
        self.encode_turns(&Conversation::of(system, &[text]), is_chat).map_err(|problem| Error::Prompt(problem.into()))
    }

    /// The prompt for the next answer. Unless the model `is_chat`, that is the last turn as ready-made text.
    pub(crate) fn encode_turns(&self, conversation: &Conversation, is_chat: bool) -> Result<Vec<u32>, String> {
        let ids = if is_chat {
            let conversation = self.escaped(conversation);
            let text = self.render(&conversation.messages, conversation.tools.as_ref(), true)?;
            self.refuse_what_is_left_out(&conversation)?;
            let tokens = self.encode_rendered(&text, matches!(conversation, Cow::Owned(_)), None)?;
            tokens.into_iter().map(|(id, _)| id).collect()
        } else {
            self.started(&self.encode(conversation.messages.last().map_or("", |last| &last.content))?)
        };
        if ids.is_empty() { Err("it is empty".into()) } else { Ok(ids) }
    }

    pub(crate) fn render(
        &self,
        messages: &[ChatMessage],
        tools: Option<&Value>,
        add_prompt: bool,
    ) -> Result<String, String> {
        self.template.render(messages, tools, add_prompt)
    }

    /// `turns` are the user's and the assistant's in turn.
    pub(crate) fn render_turns(
        &self,
        system: Option<&str>,
        turns: &[&str],
        add_prompt: bool,
    ) -> Result<String, String> {
        self.render(&Conversation::of(system, turns).messages, None, add_prompt)
    }

    /// Refuses a system prompt, tools and calls that the template would pass over in silence.
    pub(super) fn refuse_what_is_left_out(&self, conversation: &Conversation) -> Result<(), String> {
        let Conversation { messages, tools } = conversation;
        let left_out = |what: &str, advice: &str| {
            Err(format!("it has {what}, which the model's chat template leaves out. {advice}"))
        };
        let has_system = messages.iter().any(|message| message.role == "system" && !message.content.is_empty());
        if has_system && self.render_turns(Some(MARK), &["a"], true).is_ok_and(|text| !text.contains(MARK)) {
            return left_out("a system prompt", "Put it in the user's turn");
        }
        let has_calls = messages.iter().any(|message| message.more.contains_key("tool_calls"));
        if tools.is_none() && !has_calls {
            return Ok(());
        }

        let advice = "Put them in the text, or use a model that takes tools";
        let whole = self.render(messages, tools.as_ref(), false)?;
        if tools.is_some() && self.render(messages, None, false).is_ok_and(|text| text == whole) {
            return left_out("`tools`", advice);
        }
        if has_calls {
            let mut bare = messages.clone();
            for message in &mut bare {
                message.more.shift_remove("tool_calls");
            }
            if self.render(&bare, tools.as_ref(), false).is_ok_and(|text| text == whole) {
                return left_out("`tool_calls`", advice);
            }
        }
        Ok(())
    }

    /// What the template writes between the prompt and an answer's own text, such as Qwen3's empty thoughts.
    pub(crate) fn answer_lead(&self) -> String {
        let Ok(layout) = self.lay_out(&Conversation::of(None, &["a", MARK])) else { return String::new() };
        layout.text[layout.prompt_len..].split_once(MARK).map(|(lead, _)| lead.into()).unwrap_or_default()
    }

    /// Whether the generation prompt ends inside the answer's thoughts, as DeepSeek-R1's does.
    #[doc(hidden)]
    pub fn prompt_opens_thoughts(&self) -> bool {
        self.render_turns(None, &["a"], true).is_ok_and(|prompt| opens_thoughts(&prompt))
    }

    pub(super) fn listed_stops(&self) -> Vec<u32> {
        let listed = self.generation_settings.get(STOPS_FIELD).unwrap_or(&Value::Null);
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        listed.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    pub(super) fn find_end_of_turn(&self) -> Option<u32> {
        let text = self.render_turns(None, &["a", MARK], false).ok()?;
        let after_answer = self.encode(text.rsplit_once(MARK)?.1.trim()).ok()?;
        after_answer.into_iter().map(|(id, _)| id).find(|&id| self.is_added(id))
    }

    pub(super) fn find_stops(&self) -> Vec<u32> {
        let mut stops = Vec::new();
        for id in self.end_of_turn.into_iter().chain(self.eos).chain(self.listed_stops()) {
            if !stops.contains(&id) && (id as usize) < self.vocabulary {
                stops.push(id);
            }
        }
        stops
    }

    pub(crate) fn stop_texts(&self) -> impl Iterator<Item = String> {
        self.stops.iter().filter_map(|&id| self.token_text(id))
    }

    /// A token as it is spelled. For an added one, the library gives its normalized form.
    pub(super) fn token_text(&self, id: u32) -> Option<String> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        added.map(|token| token.content.clone()).or_else(|| self.inner.id_to_token(id))
    }
}
