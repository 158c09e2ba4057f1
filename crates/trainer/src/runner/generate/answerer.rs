//! Turning generated tokens into an answer.

use std::time::Duration;

use serde::Serialize;
use tightfit_transformer::internal::NextToken;

use crate::Vocabulary;

/// A model's answer to one prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Answer {
    /// Its text.
    pub text: String,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Its tokens, without the one that stopped it.
    pub token_ids: Vec<u32>,
    /// The prompt's tokens, with those that the chat template added.
    pub prompt_token_ids: Vec<u32>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model gave a stop token.
    Stop,
    /// It reached the most tokens allowed, or the end of the model's context.
    Length,
    /// The user stopped it.
    Interrupted,
}

/// What turns generated tokens into answers.
pub struct Answerer {
    pub vocabulary: Vocabulary,
    pub is_chat: bool,
    pub max_tokens: usize,
}

impl Answerer {
    /// Adds `token` to an answer's `tokens`, unless it is a stop token. Returns why the answer has ended, if it has.
    pub fn extend(&self, tokens: &mut Vec<u32>, token: NextToken) -> Option<FinishReason> {
        if self.vocabulary.is_stop(token.id) {
            return Some(FinishReason::Stop);
        }
        tokens.push(token.id);
        if tokens.len() == self.max_tokens || token.is_last { Some(FinishReason::Length) } else { None }
    }

    /// The text of the `tokens` that follow `prompt`.
    pub fn text(&self, prompt: &[u32], tokens: &[u32]) -> String {
        // Plain text goes on from the prompt, so its first token keeps any space before it.
        match prompt.last() {
            Some(&before) if !self.is_chat => self.vocabulary.decode_after(before, tokens),
            _ => self.vocabulary.decode(tokens),
        }
    }
}

/// Some tokens, and the time that they took.
#[derive(Default)]
pub struct Speed {
    pub tokens: usize,
    pub time: Duration,
}

impl Speed {
    /// `None` if there were no tokens.
    pub fn tokens_per_second(&self) -> Option<f64> {
        if self.tokens == 0 { None } else { Some(self.tokens as f64 / self.time.as_secs_f64()) }
    }
}
