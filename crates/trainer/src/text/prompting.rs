//! The options for how a conversation becomes a prompt.

use std::time::SystemTime;

use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;

/// What becomes of a message that spells a special token, such as `</s>`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SpecialTokens {
    /// It stays text.
    #[default]
    Text,
    /// It becomes that token. A whole conversation is then tokenized as one text, as transformers does it.
    Control,
}

/// How conversations become prompts. A run stores it, so that its output is prompted as it was trained.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Prompting {
    /// What becomes of a message that spells a special token.
    pub special_tokens: SpecialTokens,
    /// Variables for the chat template, such as `enable_thinking`.
    pub template_options: Map<String, Value>,
    /// The local date and time that a template is told, as in `2026-12-29T22:30:00`. Unset, it is now.
    pub date: Option<String>,
    /// The source of a chat template that takes the place of the model's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub chat_template: Option<String>,
    /// Tokens to add to the vocabulary, unless it has them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub new_tokens: Vec<String>,
}

impl Prompting {
    /// How the first release made the prompts of a run that `started` at that time. It gave templates the date in UTC.
    pub(crate) fn of_first_release(started: Option<SystemTime>) -> Self {
        let started = started.and_then(|time| jiff::Timestamp::try_from(time).ok());
        let date = started.map(|time| jiff::tz::TimeZone::UTC.to_datetime(time).to_string());
        Self { special_tokens: SpecialTokens::Control, date, ..Self::default() }
    }

    /// Without what a trained model's own tokenizer files have.
    pub(crate) fn without_files(self) -> Self {
        Self { chat_template: None, new_tokens: Vec::new(), ..self }
    }

    /// The date and time that templates are told.
    pub(super) fn local_date(&self) -> Result<DateTime, Error> {
        let Some(date) = &self.date else { return Ok(jiff::ZonedDateTime::now().datetime()) };
        date.parse()
            .map_err(|_| Error::Prompt(format!("its date is {date:?}, but must be like 2026-12-29T22:30:00").into()))
    }
}
