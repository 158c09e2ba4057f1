//! Generation, a token at a time over cached keys and values.

use std::ops::ControlFlow;

use tightfit_model::{Architecture, Dimensions};
use tightfit_quant_core::ndarray::ArrayViewMut2;

use crate::error::check_at_most;
use crate::sampling::Sampler;
use crate::{Adapters, Batch, Capacity, Decoder, Error, Footprint, NO_TARGET, Sampling, WeightSource};

/// Continues prompts with one model. What a prompt has in common with the text before it is not run again.
pub struct Generator<'a> {
    weights: &'a mut dyn WeightSource,
    adapters: &'a Adapters,
    generation: Generation<'a>,
}

/// The memory of generation, which holds the cache from one prompt to the next.
pub struct Generation<'a> {
    capacity: Capacity,
    window: usize,
    decoder: Decoder<'a>,
    batch: Batch,
    sampler: Sampler,
    /// The tokens whose keys and values are cached.
    cached: Vec<u32>,
}

impl<'a> Generator<'a> {
    /// Bytes that it takes, beyond a [`Batch`] of this capacity.
    pub fn footprint(sizes: &Dimensions, capacity: Capacity) -> Result<Footprint, Error> {
        let mut footprint = Capacity { rolls: true, ..capacity }.footprint(sizes)?;
        footprint.logits += Sampler::footprint(sizes.vocabulary);
        footprint.scratch += size_of::<u32>() * capacity.context;
        Ok(footprint)
    }

    /// A prompt is run in pieces of `capacity`'s tokens, and with its continuation must fit in the context.
    pub fn new(
        architecture: &'a Architecture,
        weights: &'a mut dyn WeightSource,
        adapters: &'a Adapters,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        Ok(Self { weights, adapters, generation: Generation::new(architecture, capacity)? })
    }

    /// Hands `emit` each token that follows `prompt`, until it breaks or the context is full.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampling: &Sampling,
        emit: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.generation.generate(self.weights, self.adapters, prompt, sampling, emit)
    }
}

impl<'a> Generation<'a> {
    /// Allocates [`Generator::footprint`].
    pub fn new(architecture: &'a Architecture, capacity: Capacity) -> Result<Self, Error> {
        let capacity = Capacity { rolls: true, ..capacity };
        let window = architecture.dimensions().window.unwrap_or(usize::MAX);
        let (decoder, batch) = (Decoder::new(architecture, capacity)?, Batch::with_capacity(capacity.tokens));
        let (sampler, cached) =
            (Sampler::new(architecture.dimensions().vocabulary), Vec::with_capacity(capacity.context));
        Ok(Self { capacity, window, decoder, batch, sampler, cached })
    }

    /// Hands `emit` each token that follows `prompt`, until it breaks or the context is full.
    pub fn generate(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        prompt: &[u32],
        sampling: &Sampling,
        mut emit: impl FnMut(u32) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        sampling.validate()?;
        check_at_most("the prompt's length", prompt.len(), self.capacity.context)?;
        let (_, before_last) = prompt.split_last().ok_or(Error::EmptyPrompt)?;
        let known = self.cached.iter().zip(before_last).take_while(|(cached, token)| cached == token).count();
        // Once a window has rolled on, the cache cannot go back.
        let known = if known < self.cached.len() && self.cached.len() > self.window { 0 } else { known };
        self.cached.truncate(known);
        for piece in prompt[known..].chunks(self.capacity.tokens.max(1)) {
            self.run(weights, adapters, piece, self.cached.len() + piece.len() == prompt.len())?;
        }
        loop {
            let token = self.sampler.pick(sampling, self.cached.len() - prompt.len())?;
            if emit(token).is_break() || self.cached.len() == self.capacity.context {
                return Ok(());
            }
            self.run(weights, adapters, &[token], true)?;
        }
    }

    fn run(
        &mut self,
        weights: &mut dyn WeightSource,
        adapters: &Adapters,
        tokens: &[u32],
        predicts: bool,
    ) -> Result<(), Error> {
        let label = |at: usize| if predicts && at + 1 == tokens.len() { 0 } else { NO_TARGET };
        self.batch.clear();
        self.batch.push_row_after(self.cached.len(), tokens.iter().enumerate().map(|(at, &token)| (token, label(at))));
        self.batch.remember(tokens.len());
        let logits = self.sampler.logits_mut();
        let out = ArrayViewMut2::from_shape((predicts.into(), logits.len()), logits).expect("one row at most");
        self.decoder.target_logits(weights, adapters, &self.batch, out)?;
        self.cached.extend(tokens);
        Ok(())
    }
}
