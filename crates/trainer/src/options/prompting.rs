//! The options that say how a conversation becomes a prompt.

use serde_json::Value;

use super::named::{Field, NamedOptions};
use crate::{Prompting, SpecialTokens};

/// How a conversation becomes a prompt. What is unset is as it was in training.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct PromptingOptions {
    /// Whether a message that spells a special token, such as `</s>`, stays text or becomes that token.
    pub special_tokens: Option<SpecialTokens>,
    /// Variables for the chat template, such as `enable_thinking`, with their values.
    pub template_option: Vec<(String, Value)>,
    /// Another chat template: a Jinja file, a `tokenizer_config.json`, or any model that has one.
    pub chat_template: Option<String>,
}

impl PromptingOptions {
    pub(crate) fn is_given(&self) -> bool {
        *self != Self::default()
    }

    /// What these options set, and otherwise what `prompting` has. The caller reads any chat template.
    pub(crate) fn applied_to(&self, mut prompting: Prompting) -> Prompting {
        if let Some(special_tokens) = self.special_tokens {
            prompting.special_tokens = special_tokens;
        }
        prompting.template_options.extend(self.template_option.iter().cloned());
        prompting
    }
}

impl NamedOptions for PromptingOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("special_tokens", &mut self.special_tokens),
            Field::new("template_option", &mut self.template_option),
            Field::new("chat_template", &mut self.chat_template),
        ]
    }
}
