//! The tokenizer's files for a trained model's folder. With them, other programs prompt and stop the model as it was
//! prompted and stopped in training.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::files::{ADDED_TOKENS_FIELD, CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE, TOKENIZER_FILE};
use super::stops::STOPS_FIELD;
use super::{Object, SpecialTokens, Tokenizer};
use crate::Error;

impl Tokenizer {
    /// Prepares the tokenizer for an export, in which `system` is the default system prompt. The exported template
    /// shows a fixed date only if a training run recorded one.
    ///
    /// # Errors
    /// If another program could not make the same prompts from the exported files.
    pub(crate) fn for_export(mut self, system: Option<&str>) -> Result<Self, Error> {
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
        // This fails if the template refuses the system prompt, or leaves it out.
        self.encode_prompt("a", true, Some(system))?;
        self.template.default_system = Some(system.into());
        Ok(self)
    }

    /// The system prompt that [`for_export`](Self::for_export) was given.
    pub(crate) fn default_system(&self) -> Option<&str> {
        self.template.default_system.as_deref()
    }

    /// The names and texts of the files that a copy of the model needs in place of its own, to be prompted and stopped
    /// as it is here. They also serve in an adapter's folder, where transformers finds no model's config to tell it the
    /// tokenizer's class.
    #[doc(hidden)]
    pub fn amended_files(&self, is_chat: bool, system: Option<&str>) -> Vec<(&'static str, String)> {
        let pretty = |fields: Object| format!("{:#}\n", Value::Object(fields));
        let mut files = vec![
            (GENERATION_FILE, pretty(self.amended_generation_settings())),
            (CONFIG_FILE, pretty(self.amended_config(is_chat))),
        ];
        if is_chat || !self.template.is_plain {
            files.push((TEMPLATE_FILE, self.template.standalone(system)));
        }
        if let Some(text) = &self.own_tokenizer_file {
            files.push((TOKENIZER_FILE, text.clone()));
        }
        files
    }

    /// `generation_config.json`, with every stop token listed.
    fn amended_generation_settings(&self) -> Object {
        let mut settings = self.generation_settings.clone();
        let configured = self.configured_stops();
        if self.stops.iter().any(|id| !configured.contains(id)) {
            settings.insert(STOPS_FIELD.into(), self.stops.clone().into());
            // With this flag, transformers would take the settings from the model's config again.
            settings.shift_remove("_from_model_config");
        }
        settings
    }

    /// `tokenizer_config.json`, with the added tokens and the stop token that are used here.
    fn amended_config(&self, is_chat: bool) -> Object {
        let mut config = self.config.clone();
        // The template has a file of its own.
        config.shift_remove("chat_template");
        // These may be paths on the machine that saved the base.
        config.retain(|name, _| !name.ends_with("name_or_path") && !name.ends_with("_file"));
        let added = BTreeMap::from_iter(self.inner.get_added_vocabulary().get_added_tokens_decoder());
        config.insert(ADDED_TOKENS_FIELD.into(), json!(added));
        if !is_chat {
            return config;
        }
        // Many programs stop only at the tokenizer's `eos_token`, so that becomes the token which ends a turn. It cannot
        // change if the template writes it.
        if !self.template.mentions("eos_token")
            && self.end_of_turn != self.eos
            && let Some(text) = self.end_of_turn.and_then(|id| self.token_text(id))
        {
            config.insert("eos_token".into(), text.into());
        }
        // These two make `apply_chat_template` keep the spellings in a message as text, as they were in training. The
        // list has the control tokens that are not marked as special.
        let is_text = self.prompting.special_tokens == SpecialTokens::Text;
        config.insert("sanitize_control_tokens".into(), is_text.into());
        let mut control_tokens = self.control_tokens();
        control_tokens.retain(|text| added.values().any(|token| !token.special && token.content == *text));
        control_tokens.sort();
        config.insert("chat_control_tokens".into(), control_tokens.into());
        config
    }
}
