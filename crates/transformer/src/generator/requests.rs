//! What a [`Generator`](super::Generator) is asked, and how it answers.

use std::ops::ControlFlow;

use crate::Sampling;

/// A prompt to continue.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Its tokens.
    pub prompt: &'a [u32],
    /// How the tokens after it are chosen.
    pub sampling: Sampling,
}

/// One more token of an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextToken {
    /// The number of the request that it answers. They are counted from 0, in the order in which they were given.
    pub request: usize,
    /// The token.
    pub id: u32,
    /// Whether the context is full, so that the answer ends here in any case.
    pub is_last: bool,
}

/// Prompts that wait to be continued. Several may be answered at once, so their answers end in any order.
///
/// An error `E` from either method ends all of them.
pub trait Requests<E> {
    /// The next prompt, which is asked for when there is room for it. After `None`, it is not asked again.
    ///
    /// # Errors
    /// Whatever keeps the prompt from being read.
    fn next_request(&mut self) -> Result<Option<Request<'_>>, E>;

    /// Takes a token, and says whether its answer goes on.
    ///
    /// # Errors
    /// Whatever should end the work.
    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, E>;
}

/// A single request, whose tokens go to a closure until that breaks.
#[derive(Debug)]
pub struct OnePrompt<'a, F> {
    request: Option<Request<'a>>,
    on_token: F,
}

impl<'a, F: FnMut(u32) -> ControlFlow<()>> OnePrompt<'a, F> {
    /// Hands `on_token` each token that follows `prompt`.
    pub fn new(prompt: &'a [u32], sampling: Sampling, on_token: F) -> Self {
        Self { request: Some(Request { prompt, sampling }), on_token }
    }
}

impl<E, F: FnMut(u32) -> ControlFlow<()>> Requests<E> for OnePrompt<'_, F> {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, E> {
        Ok(self.request.take())
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, E> {
        Ok((self.on_token)(token.id))
    }
}
