//! The options of a conversation.

use super::checks::{check_model, check_threads};
use super::named::{Field, NamedOptions};
use super::{ModelOptions, PromptingOptions, RunOptions, SamplingOptions};
use crate::Error;

/// Which model to talk to, and how it answers.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ChatOptions {
    /// The model.
    pub model: ModelOptions,
    /// The system prompt. The default is the one used in training, which an empty one turns off.
    pub system: Option<String>,
    /// The most tokens that the model sees, with its answer. The default is 2,048, or the model's context if that is less.
    pub seq_len: Option<usize>,
    /// How an answer's tokens are chosen.
    pub sampling: SamplingOptions,
    /// How the model is held in memory.
    pub run: RunOptions,
    /// How the conversation becomes a prompt.
    pub prompting: PromptingOptions,
}

impl ChatOptions {
    /// Talks to `model`.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: ModelOptions::new(model), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model.model)?;
        self.sampling.validate()?;
        check_threads(self.run.resources.threads)
    }
}

impl NamedOptions for ChatOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("system", &mut self.system),
            Field::new("seq_len", &mut self.seq_len).also_named("context"),
        ];
        fields.extend(self.model.named_fields());
        fields.extend(self.sampling.named_fields());
        fields.extend(self.run.named_fields());
        fields.extend(self.prompting.named_fields());
        fields
    }
}
