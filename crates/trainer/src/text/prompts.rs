//! How generation starts and stops.

use std::path::Path;

use serde_json::{Map, Value};

use super::{Conversation, GENERATION_FILE, Message, TEMPLATE_FILE, Tokenizer};
use crate::Error;

const STOPS_FIELD: &str = "eos_token_id";

/// The model's settings for generation. Without their file, transformers takes the stop tokens from the config.
pub(super) fn generation_settings(folder: &Path) -> Result<Map<String, Value>, Error> {
    if folder.join(GENERATION_FILE).exists() {
        return Ok(tightfit_store::read_json(&folder.join(GENERATION_FILE))?);
    }
    let config: Map<String, Value> =
        tightfit_store::read_json(&folder.join(tightfit_model::CONFIG_FILE)).unwrap_or_default();
    Ok(config.into_iter().filter(|(field, _)| field.ends_with("_token_id")).collect())
}

impl Tokenizer {
    /// The tokens of a prompt: the user's turn of a conversation if the model `is_chat`, or else the start of a text.
    pub fn encode_prompt(&self, text: &str, is_chat: bool, system: Option<&str>) -> Result<Vec<u32>, Error> {
        let turns = system.map(|text| ("system", text)).into_iter().chain([("user", text)]);
        let messages = turns.map(|(role, text)| Message::new(role, text.into())).collect();
        self.encode_turns(&Conversation { messages, tools: None }, is_chat).map_err(Error::Prompt)
    }

    pub(crate) fn encode_turns(
        &self,
        Conversation { messages, tools }: &Conversation,
        is_chat: bool,
    ) -> Result<Vec<u32>, String> {
        let (start, text) = match is_chat {
            true => (&[][..], self.template.render(messages, tools.as_ref(), true)?),
            false => (&self.frame.0[..], messages.last().map(|last| last.content.clone()).unwrap_or_default()),
        };
        let tokens: Vec<u32> = start.iter().copied().chain(self.encode(&text)?.into_iter().map(|(id, _)| id)).collect();
        if tokens.is_empty() { Err("it is empty".into()) } else { Ok(tokens) }
    }

    /// `turns` are the user's and the assistant's in turn.
    pub(crate) fn render_turns(
        &self,
        system: Option<&str>,
        turns: &[&str],
        add_prompt: bool,
    ) -> Result<String, String> {
        let turns = ["user", "assistant"].into_iter().cycle().zip(turns.iter().copied());
        let all = system.map(|content| ("system", content)).into_iter().chain(turns);
        let messages: Vec<_> = all.map(|(role, content)| Message::new(role, content.into())).collect();
        self.template.render(&messages, None, add_prompt)
    }

    fn listed_stops(&self) -> Vec<u32> {
        let listed = self.generation_settings.get(STOPS_FIELD).unwrap_or(&Value::Null);
        let listed = listed.as_array().map_or(std::slice::from_ref(listed), Vec::as_slice);
        listed.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    /// The token that the template ends an answer with, which a base model's settings often leave out, and theirs.
    pub(super) fn find_stops(&self) -> Vec<u32> {
        const ANSWER: &str = "\u{E000}";
        let (added, text) = (self.inner.get_added_tokens_decoder(), self.render_turns(None, &["a", ANSWER], false));
        let after = text.and_then(|text| self.encode(text.rsplit_once(ANSWER).map_or("", |(_, after)| after.trim())));
        let end_of_turn = after.unwrap_or_default().into_iter().map(|(id, _)| id).find(|id| added.contains_key(id));
        let mut stops = Vec::new();
        for id in end_of_turn.into_iter().chain(self.frame.1).chain(self.listed_stops()) {
            stops.extend(Some(id).filter(|id| !stops.contains(id) && (*id as usize) < self.vocabulary));
        }
        stops
    }

    pub(crate) fn stop_texts(&self) -> impl Iterator<Item = String> {
        self.stops.iter().filter_map(|&id| self.inner.id_to_token(id))
    }

    /// The files that a copy of the model needs in place of its own, to be prompted and stopped as it is here.
    #[doc(hidden)]
    pub fn amended_files(&self, is_chat: bool, _system: Option<&str>) -> Vec<(&'static str, String)> {
        let (mut settings, mut files) = (self.generation_settings.clone(), Vec::new());
        if self.stops.iter().any(|id| !self.listed_stops().contains(id)) {
            settings.insert(STOPS_FIELD.into(), self.stops.clone().into());
            // With this mark, transformers would take the settings from the config again.
            settings.shift_remove("_from_model_config");
        }
        files.push((GENERATION_FILE, format!("{:#}\n", Value::Object(settings))));
        files.extend((is_chat && self.template.is_plain).then(|| (TEMPLATE_FILE, self.template.source.clone())));
        files
    }
}
