//! The options that name a row's fields.

use serde::{Deserialize, Serialize};

use super::prompt_template::PromptTemplate;
use crate::Error;
use crate::data::row::key_of;

/// Which fields of a row make its conversation. What is unset is detected from a file's first row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Fields {
    /// The field with the user's turn, or with a list of turns.
    pub prompt_field: Option<String>,
    /// The user's turn made of several fields, such as `{subject}: {body}`. It takes the place of `prompt_field`.
    pub prompt_template: Option<String>,
    /// The field with the answer. If there is no prompt, it is trained as plain text.
    pub response_field: Option<String>,
    /// A system prompt for rows that have none.
    pub system: Option<String>,
    /// Whether `response_field` is only an earlier run's, and so does not apply to rows that rank answers.
    #[serde(skip)]
    pub(crate) yields_to_ranking: bool,
    /// Whether a true or false `label` marks any answer as good or bad, and not only a `completion`.
    #[serde(skip)]
    pub(crate) has_marks: bool,
}

impl Fields {
    /// The parsed `prompt_template`, if there is one.
    pub(in crate::data) fn template(&self) -> Result<Option<PromptTemplate>, Error> {
        let Some(text) = &self.prompt_template else { return Ok(None) };
        match PromptTemplate::parse(text) {
            Ok(template) => Ok(Some(template)),
            Err(needed) => Err(Error::Setting { option: "prompt_template", value: format!("{text:?}"), needed }),
        }
    }

    /// The keys of the fields that the user has named for the prompt.
    pub(in crate::data) fn prompt_keys(&self) -> Vec<String> {
        let mut keys = Vec::new();
        keys.extend(self.prompt_field.as_deref().map(key_of));
        if let Ok(Some(template)) = self.template() {
            keys.extend(template.keys().map(String::from));
        }
        keys
    }

    /// The key of the field that the user has named for the answer.
    pub(in crate::data) fn answer_key(&self) -> Option<String> {
        self.response_field.as_deref().map(key_of)
    }
}
