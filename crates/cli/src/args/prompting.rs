//! The options that say how a conversation becomes a prompt.

use clap::{Args, ValueEnum};
use serde_json::Value;
use tightfit_trainer::{Prompting, Record, SpecialTokens};

#[derive(Args)]
pub struct PromptingOptions {
    /// Whether a message that spells a special token, such as </s>, stays text or becomes that token [default: text]
    #[arg(long, value_name = "HOW")]
    special_tokens: Option<SpecialTokensName>,
    /// A variable for the chat template, such as enable_thinking=false. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = template_option)]
    template_option: Vec<(String, Value)>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SpecialTokensName {
    Text,
    Control,
}

/// A value is JSON if it can be, and otherwise text.
fn template_option(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("give a name and a value, such as enable_thinking=false")?;
    // As text, Python's `False` would count as true.
    let json = match value.trim().to_lowercase().as_str() {
        "true" => "true",
        "false" => "false",
        _ if value.trim() == "None" => "null",
        _ => value,
    };
    Ok((key.trim().into(), serde_json::from_str(json).unwrap_or_else(|_| value.into())))
}

impl PromptingOptions {
    pub fn is_given(&self) -> bool {
        self.special_tokens.is_some() || !self.template_option.is_empty()
    }

    /// What is given, and otherwise what training recorded.
    pub fn prompting(&self, record: Option<&Record>) -> Prompting {
        self.applied_to(record.map(|record| record.prompting.clone()).unwrap_or_default())
    }

    /// What is given, and otherwise what `prompting` has.
    pub fn applied_to(&self, mut prompting: Prompting) -> Prompting {
        match self.special_tokens {
            Some(SpecialTokensName::Text) => prompting.special_tokens = SpecialTokens::Text,
            Some(SpecialTokensName::Control) => prompting.special_tokens = SpecialTokens::Control,
            None => {}
        }
        prompting.template_options.extend(self.template_option.iter().cloned());
        prompting
    }
}
