//! The files with which other programs prompt and stop a trained model as it is prompted and stopped here.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use tightfit_planner::{Setting, message};

use super::files::{ADDED_TOKENS_FIELD, CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_FILE};
use super::prompts::STOPS_FIELD;
use super::{Conversation, SpecialTokens, Tokenizer};
use crate::Error;

impl Tokenizer {
    /// Makes `system` the template's default. Only a date that an earlier run recorded is kept.
    ///
    /// # Errors
    /// If another program could not give the prompts that this does.
    #[doc(hidden)]
    pub fn for_export(mut self, system: Option<&str>) -> Result<Self, Error> {
        self.template.keeps_date = self.template.has_given_date;
        if self.template.loses_date() {
            return Err(Error::Export(
                "the chat template would show another date than in training, as it computes the format that it gives \
                 `strftime_now`. Write the format out in the template"
                    .into(),
            ));
        }
        let Some(system) = system else { return Ok(self) };
        if self.prompting.special_tokens == SpecialTokens::Text
            && let Some(token) = self.escaper.first_in(system)
        {
            return Err(Error::Export(message!(
                "the system prompt spells {token}, which was trained as text, but which other programs would take for \
                 that special token. Train with another system prompt, or with {}",
                Setting::with_value("special_tokens", "control")
            )));
        }
        self.encode_turns(&Conversation::of(Some(system), &["a"]), true)
            .map_err(|problem| Error::Prompt(problem.into()))?;
        self.template.default_system = Some(system.into());
        Ok(self)
    }

    /// The system prompt that [`for_export`](Self::for_export) was given.
    pub(crate) fn default_system(&self) -> Option<&str> {
        self.template.default_system.as_deref()
    }

    /// The files that a copy of the model needs in place of its own, to be prompted and stopped as it is here. They
    /// also serve in an adapter's folder, where transformers finds no model to tell it the tokenizer's class.
    #[doc(hidden)]
    pub fn amended_files(&self, is_chat: bool, system: Option<&str>) -> Vec<(&'static str, String)> {
        let pretty = |fields: Map<String, Value>| format!("{:#}\n", Value::Object(fields));
        let mut files = vec![
            (GENERATION_FILE, pretty(self.amended_settings())),
            (CONFIG_FILE, pretty(self.amended_config(is_chat))),
        ];
        if is_chat || !self.template.is_plain {
            files.push((TEMPLATE_FILE, self.template.standalone(system)));
        }
        files.extend(self.own_file.clone().map(|text| (TOKENIZER_FILE, text)));
        files
    }

    fn amended_settings(&self) -> Map<String, Value> {
        let mut settings = self.generation_settings.clone();
        let listed = self.listed_stops();
        if self.stops.iter().any(|id| !listed.contains(id)) {
            settings.insert(STOPS_FIELD.into(), self.stops.clone().into());
            // With this mark, transformers would take the settings from the config again.
            settings.shift_remove("_from_model_config");
        }
        settings
    }

    fn amended_config(&self, is_chat: bool) -> Map<String, Value> {
        let mut config = self.config.clone();
        // The template has its own file, and these may be paths on the machine that saved the base.
        config.retain(|name, _| name != "chat_template" && !name.ends_with("name_or_path") && !name.ends_with("_file"));
        let added = BTreeMap::from_iter(self.inner.get_added_vocabulary().get_added_tokens_decoder());
        config.insert(ADDED_TOKENS_FIELD.into(), json!(added));
        if !is_chat {
            return config;
        }
        // Many programs stop only at the tokenizer's `eos_token`. It has to stay if the template writes it.
        if !self.template.mentions("eos_token")
            && self.end_of_turn != self.eos
            && let Some(text) = self.end_of_turn.and_then(|id| self.token_text(id))
        {
            config.insert("eos_token".into(), text.into());
        }
        // These make `apply_chat_template` keep a message's special tokens as text, and an answer's thought tags not.
        let is_text = self.prompting.special_tokens == SpecialTokens::Text;
        config.insert("sanitize_control_tokens".into(), is_text.into());
        let mut control_tokens = self.control_tokens();
        control_tokens.retain(|text| added.values().any(|token| !token.special && token.content == *text));
        control_tokens.sort();
        config.insert("chat_control_tokens".into(), control_tokens.into());
        config
    }
}
