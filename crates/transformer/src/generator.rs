//! Generation, a token at a time over cached keys and values.

use std::ops::ControlFlow;

use tightfit_model::Dimensions;

use crate::error::check_at_most;
use crate::sampling::Sampler;
use crate::{Batch, Capacity, Decoder, Error, Footprint, NO_TARGET, Ops, Outputs, Sampling};

/// Continues prompts with one decoder. What a prompt has in common with the text before it is not run again.
#[derive(Debug)]
pub struct Generator {
    capacity: Capacity,
    /// The sliding window of the layers that have one.
    window: usize,
    batch: Batch,
    sampler: Sampler,
    /// The tokens whose keys and values are cached.
    cached: Vec<u32>,
}

impl Generator {
    /// The bytes that it and its decoder take on the CPU, beyond a [`Batch`] of this capacity.
    ///
    /// # Errors
    /// As [`Capacity::footprint`].
    pub fn footprint(sizes: &Dimensions, capacity: Capacity) -> Result<Footprint, Error> {
        let mut footprint = capacity.with_ring_caches().footprint(sizes)?;
        footprint.logits += Sampler::footprint(sizes.vocabulary);
        footprint.scratch += size_of::<u32>() * capacity.context;
        Ok(footprint)
    }

    /// Has `decoder` allocate memory for generation, which it must then keep and use for nothing else. A prompt is run
    /// in pieces of `capacity`'s tokens, and with its continuation must fit in the context.
    ///
    /// # Errors
    /// As [`Decoder::allocate`].
    pub fn new<D: Ops>(decoder: &mut Decoder<'_, D>, capacity: Capacity) -> Result<Self, Error> {
        let capacity = capacity.with_ring_caches();
        decoder.allocate(capacity)?;
        let sizes = decoder.architecture().dimensions();
        Ok(Self {
            capacity,
            window: sizes.window.unwrap_or(usize::MAX),
            batch: Batch::with_capacity(capacity.tokens),
            sampler: Sampler::new(sizes.vocabulary),
            cached: Vec::with_capacity(capacity.context),
        })
    }

    /// Hands `on_token` each token that follows `prompt`, until it breaks or the context is full.
    ///
    /// # Errors
    /// If the prompt is empty or too long, `sampling` is not valid, streamed weights cannot be read, or the logits are
    /// not finite.
    pub fn generate<D: Ops>(
        &mut self,
        decoder: &mut Decoder<'_, D>,
        prompt: &[u32],
        sampling: &Sampling,
        on_token: &mut dyn FnMut(u32) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        sampling.validate()?;
        check_at_most("the prompt's length", prompt.len(), self.capacity.context)?;
        let reused = self.reusable_tokens(prompt)?;
        self.cached.truncate(reused);
        for piece in prompt[reused..].chunks(self.capacity.tokens.max(1)) {
            let ends_prompt = self.cached.len() + piece.len() == prompt.len();
            self.run(decoder, piece, ends_prompt)?;
        }
        loop {
            let token = self.sampler.pick(sampling, self.cached.len() - prompt.len())?;
            if on_token(token).is_break() || self.cached.len() == self.capacity.context {
                return Ok(());
            }
            self.run(decoder, &[token], true)?;
        }
    }

    /// How many of the prompt's first tokens need not be run again. Its last token always is, for its logits.
    fn reusable_tokens(&self, prompt: &[u32]) -> Result<usize, Error> {
        let (_, before_last) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        let common = self.cached.iter().zip(before_last).take_while(|(cached, token)| cached == token).count();
        // Once a ring has overwritten its oldest tokens, the cache cannot go back.
        let has_wrapped = self.cached.len() > self.window;
        if has_wrapped && common < self.cached.len() { Ok(0) } else { Ok(common) }
    }

    /// Adds `tokens` to the cache. If `needs_logits`, the sampler gets those of the last.
    fn run<D: Ops>(&mut self, decoder: &mut Decoder<'_, D>, tokens: &[u32], needs_logits: bool) -> Result<(), Error> {
        // Any label makes a token a target, whose logits are computed.
        let label = |index: usize| if needs_logits && index + 1 == tokens.len() { 0 } else { NO_TARGET };
        let row = tokens.iter().enumerate().map(|(index, &token)| (token, label(index)));
        self.batch.clear();
        self.batch.push_row_after(self.cached.len(), row);
        self.batch.cache_first(tokens.len());
        let logits = if needs_logits { self.sampler.logits_mut() } else { &mut [] };
        decoder.logits(&self.batch, Outputs::Targets, logits)?;
        self.cached.extend(tokens);
        Ok(())
    }
}
