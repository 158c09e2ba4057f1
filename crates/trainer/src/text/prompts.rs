//! Turns a conversation into the prompt for its next answer.

use serde_json::Value;

use super::thoughts::opens_thoughts;
use super::{ChatMessage, Conversation, PLACEHOLDER, Tokenizer};
use crate::Error;

impl Tokenizer {
    /// The tokens of a prompt. If the model `is_chat`, `text` is the user's turn of a conversation. Otherwise it is the
    /// start of a text.
    ///
    /// # Errors
    /// If the prompt is empty, or the chat template refuses it or would leave out `system`.
    pub fn encode_prompt(&self, text: &str, is_chat: bool, system: Option<&str>) -> Result<Vec<u32>, Error> {
        let conversation = Conversation::alternating(system, &[text]);
        self.encode_turns(&conversation, is_chat).map_err(|problem| Error::Prompt(problem.into()))
    }

    /// The prompt for the next answer. Unless the model `is_chat`, that is the last turn alone, as plain text.
    pub(crate) fn encode_turns(&self, conversation: &Conversation, is_chat: bool) -> Result<Vec<u32>, String> {
        let ids = if is_chat {
            let escaped = self.escape(conversation);
            let conversation = escaped.as_ref().unwrap_or(conversation);
            let text = self.render(&conversation.messages, conversation.tools.as_ref(), true)?;
            self.refuse_what_is_left_out(conversation)?;
            let tokens = self.encode_rendered(&text, escaped.is_some(), None)?;
            tokens.into_iter().map(|token| token.id).collect()
        } else {
            let text = conversation.messages.last().map_or("", |last| &last.content);
            self.with_start_tokens(&self.encode(text)?)
        };
        if ids.is_empty() { Err("it is empty".into()) } else { Ok(ids) }
    }

    /// The chat template's text for `messages`. With `add_prompt`, it ends by opening the assistant's turn.
    pub(crate) fn render(
        &self,
        messages: &[ChatMessage],
        tools: Option<&Value>,
        add_prompt: bool,
    ) -> Result<String, String> {
        self.template.render(messages, tools, add_prompt).or_else(|problem| {
            // OpenAI's format has a call's arguments as text. Some templates take that, and others only an object.
            let parsed = Vec::from_iter(messages.iter().map(ChatMessage::with_parsed_arguments));
            if parsed == messages { Err(problem) } else { self.template.render(&parsed, tools, add_prompt) }
        })
    }

    /// Like [`render`](Self::render), for `texts` that are the user's and the assistant's by turns.
    pub(crate) fn render_turns(
        &self,
        system: Option<&str>,
        texts: &[&str],
        add_prompt: bool,
    ) -> Result<String, String> {
        self.render(&Conversation::alternating(system, texts).messages, None, add_prompt)
    }

    /// Refuses a system prompt, tools or calls that the template would pass over in silence.
    pub(super) fn refuse_what_is_left_out(&self, conversation: &Conversation) -> Result<(), String> {
        let messages = &conversation.messages;
        let tools = conversation.tools.as_ref();
        let left_out =
            |what: &str, advice: &str| format!("it has {what}, which the model's chat template leaves out. {advice}");

        let has_system = messages.iter().any(|message| message.role == "system" && !message.content.is_empty());
        if has_system && self.leaves_out_system() {
            return Err(left_out("a system prompt", "Put it in the user's turn"));
        }
        let has_calls = messages.iter().any(|message| message.other_fields.contains_key("tool_calls"));
        if tools.is_none() && !has_calls {
            return Ok(());
        }

        // Something is left out if the text is the same without it.
        let advice = "Put them in the text, or use a model that takes tools";
        let whole = self.render(messages, tools, false)?;
        if tools.is_some() && self.render(messages, None, false).is_ok_and(|text| text == whole) {
            return Err(left_out("`tools`", advice));
        }
        if has_calls {
            let mut without_calls = messages.clone();
            for message in &mut without_calls {
                message.other_fields.shift_remove("tool_calls");
            }
            if self.render(&without_calls, tools, false).is_ok_and(|text| text == whole) {
                return Err(left_out("`tool_calls`", advice));
            }
        }
        Ok(())
    }

    fn leaves_out_system(&self) -> bool {
        self.render_turns(Some(PLACEHOLDER), &["a"], true).is_ok_and(|text| !text.contains(PLACEHOLDER))
    }

    /// What the template writes between the prompt and an answer's own text, such as Qwen3's empty thoughts.
    pub(crate) fn answer_prefix(&self) -> String {
        let Ok(row) = self.render_row(&Conversation::alternating(None, &["a", PLACEHOLDER])) else {
            return String::new();
        };
        let answer = &row.text[row.prompt_len..];
        answer.split_once(PLACEHOLDER).map_or("", |(prefix, _)| prefix).into()
    }

    /// Whether the generation prompt ends inside the answer's thoughts, as DeepSeek-R1's does.
    pub(crate) fn prompt_opens_thoughts(&self) -> bool {
        self.render_turns(None, &["a"], true).is_ok_and(|prompt| opens_thoughts(&prompt))
    }
}
