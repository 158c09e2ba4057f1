//! Turning a prompt's tokens into an answer's text.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde::Serialize;
use strum::IntoStaticStr;
use tightfit_transformer::Sampling;

use crate::engine::Inference;
use crate::runner::context::Context;
use crate::{Error, Vocabulary};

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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The model gave a stop token.
    Stop,
    /// It reached the most tokens allowed, or the end of the model's context.
    Length,
}

pub struct Answerer<'a> {
    inference: Inference<'a>,
    vocabulary: Vocabulary,
    is_chat: bool,
    max_tokens: usize,
    /// The tokens after each answer's first, whose time is mostly the prompt's.
    timed_tokens: usize,
    time: Duration,
}

impl<'a> Answerer<'a> {
    pub fn new(inference: Inference<'a>, vocabulary: Vocabulary, is_chat: bool, max_tokens: usize) -> Self {
        Self { inference, vocabulary, is_chat, max_tokens, timed_tokens: 0, time: Duration::ZERO }
    }

    /// `on_text` is given the answer as it comes, in whole characters.
    pub fn answer(
        &mut self,
        prompt: &[u32],
        sampling: &Sampling,
        context: &Context<'_>,
        mut on_text: impl FnMut(&str),
    ) -> Result<Answer, Error> {
        // Plain text goes on from the prompt, so its first token keeps any space before it.
        let decode = |tokens: &[u32]| match prompt.last() {
            Some(&before) if !self.is_chat => self.vocabulary.decode_after(before, tokens),
            _ => self.vocabulary.decode(tokens),
        };
        let mut tokens = Vec::new();
        let mut finish_reason = FinishReason::Length;
        let mut shown_bytes = 0;
        let mut last_token_at: Option<Instant> = None;

        self.inference.generate(prompt, sampling, &mut |token| {
            if let Some(before) = last_token_at.replace(Instant::now()) {
                self.timed_tokens += 1;
                self.time += before.elapsed();
            }
            if self.vocabulary.is_stop(token) {
                finish_reason = FinishReason::Stop;
                return ControlFlow::Break(());
            }
            tokens.push(token);
            // A character whose bytes have not all come yet decodes as the replacement character.
            let text = decode(&tokens);
            let fresh = text.trim_end_matches(char::REPLACEMENT_CHARACTER).get(shown_bytes..).unwrap_or_default();
            shown_bytes += fresh.len();
            on_text(fresh);
            let is_over = tokens.len() == self.max_tokens || context.stop.is_stopped();
            if is_over { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        context.check_stop()?;

        let text = decode(&tokens);
        on_text(text.get(shown_bytes..).unwrap_or_default());
        Ok(Answer { text, finish_reason, token_ids: tokens, prompt_token_ids: prompt.into() })
    }

    /// `None` until an answer has had two tokens.
    pub fn tokens_per_second(&self) -> Option<f64> {
        if self.timed_tokens == 0 { None } else { Some(self.timed_tokens as f64 / self.time.as_secs_f64()) }
    }
}
