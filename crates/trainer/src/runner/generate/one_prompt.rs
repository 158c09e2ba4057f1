//! Answering one prompt, whose text is reported as it comes.

use std::ops::ControlFlow;
use std::time::Instant;

use tightfit_transformer::internal::{NextToken, Request, Requests};

use super::answerer::{Answer, Answerer, FinishReason, Speed};
use crate::Error;
use crate::engine::Inference;
use crate::runner::Event;
use crate::runner::context::Context;

/// Returns the answer, and the speed after its first token, whose time is mostly the prompt's. A stop signal ends the answer.
pub fn answer(
    inference: &mut Inference<'_>,
    answerer: &Answerer,
    request: Request<'_>,
    context: &Context<'_>,
) -> Result<(Answer, Speed), Error> {
    let mut stream = Stream {
        answerer,
        context,
        prompt: request.prompt,
        request: Some(request),
        tokens: Vec::new(),
        finish_reason: FinishReason::Length,
        shown_bytes: 0,
        first_token_at: None,
        speed: Speed::default(),
    };
    inference.generate(&mut stream)?;

    let text = answerer.text(request.prompt, &stream.tokens);
    stream.show(&text);
    let Stream { tokens, finish_reason, speed, .. } = stream;
    Ok((Answer { text, finish_reason, token_ids: tokens, prompt_token_ids: request.prompt.into() }, speed))
}

struct Stream<'a> {
    answerer: &'a Answerer,
    context: &'a Context<'a>,
    prompt: &'a [u32],
    /// It is there until the generator has taken it.
    request: Option<Request<'a>>,
    tokens: Vec<u32>,
    finish_reason: FinishReason,
    shown_bytes: usize,
    first_token_at: Option<Instant>,
    speed: Speed,
}

impl Stream<'_> {
    /// Reports the part of `text` that has not been reported yet.
    fn show(&mut self, text: &str) {
        let fresh = text.get(self.shown_bytes..).unwrap_or_default();
        self.shown_bytes += fresh.len();
        if !fresh.is_empty() {
            self.context.report(Event::Text { text: fresh.into() });
        }
    }
}

impl Requests<Error> for Stream<'_> {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        Ok(self.request.take())
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, Error> {
        match self.first_token_at {
            Some(first_token_at) => {
                self.speed = Speed { tokens: self.speed.tokens + 1, time: first_token_at.elapsed() }
            }
            None => self.first_token_at = Some(Instant::now()),
        }
        let finish_reason = self.answerer.extend(&mut self.tokens, token);
        // A character whose bytes have not all come yet decodes as the replacement character.
        let text = self.answerer.text(self.prompt, &self.tokens);
        self.show(text.trim_end_matches(char::REPLACEMENT_CHARACTER));

        let finish_reason = finish_reason.or(self.context.stop.is_stopped().then_some(FinishReason::Interrupted));
        let Some(finish_reason) = finish_reason else { return Ok(ControlFlow::Continue(())) };
        self.finish_reason = finish_reason;
        Ok(ControlFlow::Break(()))
    }
}
