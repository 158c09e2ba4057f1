//! The options that name a row's fields.

use serde::{Deserialize, Serialize};

use super::row::key_of;
use super::template::PromptTemplate;
use crate::Error;

/// The user's say in how rows become conversations. What is unset is detected from the first row.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Fields {
    /// The field with the user's turn, or with a list of turns.
    pub prompt_field: Option<String>,
    /// Or the user's turn made of several fields, such as `{subject}: {body}`.
    pub prompt_template: Option<String>,
    /// The field with the answer. If there is no prompt, it is trained as plain text.
    pub response_field: Option<String>,
    /// A system prompt for rows that have none.
    pub system: Option<String>,
}

impl Fields {
    pub(super) fn template(&self) -> Result<Option<PromptTemplate>, Error> {
        let parse = |text: &String| {
            PromptTemplate::parse(text).map_err(|needed| Error::Setting {
                option: "prompt_template",
                value: format!("{text:?}"),
                needed,
            })
        };
        self.prompt_template.as_ref().map(parse).transpose()
    }

    /// The keys of the fields that make the user's turn.
    pub(super) fn prompt_keys(&self) -> Vec<String> {
        let template = self.template().ok().flatten();
        let in_template = template.iter().flat_map(PromptTemplate::fields).map(String::from);
        self.prompt_field.as_deref().map(key_of).into_iter().chain(in_template).collect()
    }

    pub(super) fn answer_key(&self) -> Option<String> {
        self.response_field.as_deref().map(key_of)
    }
}
