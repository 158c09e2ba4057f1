//! Generation over cached keys and values, for several prompts side by side.
//!
//! Each prompt takes a free *sequence*, which is a part of the cache. All but its last token are run in batches of
//! prompts. From then on, each step runs one token of every sequence, and picks the next. Which of these two kinds of
//! batch a token is in depends on its own prompt alone, and so do its results.

mod requests;

use tightfit_model::Dimensions;

pub use requests::{NextToken, OnePrompt, Request, Requests};

use crate::capacity::Sequences;
use crate::error::check_at_most;
use crate::gpu_sizes::GpuFootprint;
use crate::sampling::Sampler;
use crate::{Batch, Capacity, Decoder, Error, Footprint, NO_TARGET, Ops, Outputs, Purpose, Sampling};

/// The tokens that a prompt must save by it, for the prompts before it to be run at once in a batch that is not full.
const WORTH_A_BATCH: usize = 32;

/// Continues prompts with one decoder. What a prompt has in common with one that is still cached is not run again.
#[derive(Debug)]
pub struct Generator {
    capacity: Capacity,
    /// The number of tokens that every prompt starts with.
    shared: usize,
    /// The most tokens that a sequence can have before a layer's ring, or a recurrent state, has lost its oldest.
    most_unwrapped: usize,
    sequences: Vec<Sequence>,
    /// Between steps, it holds the pieces of prompts that wait to be run.
    batch: Batch,
    /// `[sequences, vocabulary]`.
    logits: Vec<f32>,
    sampler: Sampler,
}

#[derive(Debug)]
struct Sequence {
    /// The latest prompt, without its last token. It stays after its answer has ended, for later prompts to reuse.
    prompt: Vec<u32>,
    /// How many tokens are cached, of the prompt and then of its answer.
    cached: usize,
    answer: Option<Answer>,
}

/// An answer that goes on.
#[derive(Clone, Copy, Debug)]
struct Answer {
    request: usize,
    sampling: Sampling,
    /// The token that the next step runs.
    latest_token: u32,
}

impl Sequence {
    /// How many tokens its prompt starts with that `tokens` start with too.
    fn common(&self, tokens: &[u32]) -> usize {
        self.prompt.iter().zip(tokens).take_while(|(own, other)| own == other).count()
    }
}

/// `capacity` with a cache for generation, which is for one sequence unless it says otherwise. Each sequence of a recurrent
/// model has a state of its own from the first token on, and so shares nothing.
fn for_generation(sizes: &Dimensions, capacity: Capacity) -> (Capacity, Sequences) {
    let mut sequences = capacity.sequences.unwrap_or(Sequences { count: 1, shared: 0 });
    if sizes.recurrence.is_some() {
        sequences.shared = 0;
    }
    (capacity.with_sequences(sequences.count, sequences.shared), sequences)
}

impl Generator {
    /// The bytes that it and its decoder take on the CPU, beyond a [`Batch`] of this capacity.
    ///
    /// # Errors
    /// As [`Capacity::footprint`].
    pub fn footprint(sizes: &Dimensions, capacity: Capacity) -> Result<Footprint, Error> {
        let (capacity, _) = for_generation(sizes, capacity);
        Ok(Self::add_own_bytes(capacity.footprint(sizes)?, sizes, capacity))
    }

    /// Like [`footprint`](Self::footprint), on a GPU.
    ///
    /// # Errors
    /// As there.
    pub fn gpu_footprint(sizes: &Dimensions, capacity: Capacity) -> Result<GpuFootprint, Error> {
        let (capacity, _) = for_generation(sizes, capacity);
        let footprint = GpuFootprint::of(sizes, &capacity)?;
        Ok(GpuFootprint { host: Self::add_own_bytes(footprint.host, sizes, capacity), ..footprint })
    }

    fn add_own_bytes(mut footprint: Footprint, sizes: &Dimensions, capacity: Capacity) -> Footprint {
        let (_, Sequences { count, .. }) = for_generation(sizes, capacity);
        footprint.logits += count * size_of::<f32>() * sizes.vocabulary + Sampler::footprint(sizes.vocabulary);
        footprint.scratch += count * (size_of::<Sequence>() + size_of::<u32>() * capacity.context);
        footprint
    }

    /// Has `decoder` allocate memory for generation, which it must then keep and use for nothing else. Prompts are run
    /// in batches of `capacity`'s tokens, and each with its continuation must fit in the context.
    ///
    /// # Errors
    /// As [`Decoder::allocate`].
    pub fn new<D: Ops>(decoder: &mut Decoder<'_, D>, capacity: Capacity) -> Result<Self, Error> {
        let sizes = decoder.architecture().dimensions();
        let (capacity, Sequences { count, shared }) = for_generation(sizes, capacity);
        decoder.allocate(capacity)?;
        let new_sequence = |_| Sequence { prompt: Vec::with_capacity(capacity.context), cached: 0, answer: None };
        let mut batch = Batch::with_capacity(capacity.tokens);
        batch.clear_for(Purpose::Prompts);
        Ok(Self {
            capacity,
            shared,
            most_unwrapped: if sizes.recurrence.is_some() {
                0
            } else {
                shared.saturating_add(sizes.window.unwrap_or(usize::MAX))
            },
            sequences: (0..count).map(new_sequence).collect(),
            batch,
            logits: vec![0.0; count * sizes.vocabulary],
            sampler: Sampler::new(sizes.vocabulary),
        })
    }

    /// Answers every request. The next starts as soon as an answer ends, and no answer depends on any other.
    ///
    /// # Errors
    /// If a prompt is empty, is too long or lacks the shared prefix, its sampling is not valid, streamed weights cannot
    /// be read, or the logits are not finite. An error from `requests` ends the work too.
    pub fn generate<D: Ops, E: From<Error>>(
        &mut self,
        decoder: &mut Decoder<'_, D>,
        requests: &mut dyn Requests<E>,
    ) -> Result<(), E> {
        let result = self.answer_all(decoder, requests);
        if result.is_err() {
            self.forget_all();
        }
        result
    }

    fn answer_all<D: Ops, E: From<Error>>(
        &mut self,
        decoder: &mut Decoder<'_, D>,
        requests: &mut dyn Requests<E>,
    ) -> Result<(), E> {
        let mut started = 0;
        while let Some(request) = requests.next_request()? {
            self.start(decoder, started, request)?;
            started += 1;
            while self.answers() == self.sequences.len() {
                self.step(decoder, requests)?;
            }
        }
        while self.answers() > 0 {
            self.step(decoder, requests)?;
        }
        Ok(())
    }

    /// The number of answers that go on.
    fn answers(&self) -> usize {
        self.sequences.iter().filter(|sequence| sequence.answer.is_some()).count()
    }

    /// After a failure, what the cache holds is not known.
    fn forget_all(&mut self) {
        self.batch.clear_for(Purpose::Prompts);
        for sequence in &mut self.sequences {
            sequence.prompt.clear();
            sequence.cached = 0;
            sequence.answer = None;
        }
    }

    /// Gives a request one of the free sequences, and queues the part of its prompt that no sequence has cached.
    fn start<D: Ops>(
        &mut self,
        decoder: &mut Decoder<'_, D>,
        number: usize,
        request: Request<'_>,
    ) -> Result<(), Error> {
        request.sampling.validate()?;
        check_at_most("the prompt's length", request.prompt.len(), self.capacity.context)?;
        let (&latest_token, prompt) = request.prompt.split_last().ok_or(Error::EmptyPrompt)?;
        self.cache_shared_prefix(decoder, prompt)?;

        let most_common = self.sequences.iter().map(|sequence| sequence.common(prompt)).max().unwrap_or(0);
        let can_reuse = self.most_unwrapped > self.shared;
        if can_reuse && most_common >= self.reusable(self.best_source(prompt, |_| true), prompt) + WORTH_A_BATCH {
            self.run_prompts(decoder)?;
        }
        let index = self.best_source(prompt, |sequence| sequence.answer.is_none());
        let source = self.best_source(prompt, |_| true);
        let kept = self.reusable(index, prompt);
        let reused = self.reusable(source, prompt);
        if reused > kept {
            decoder.copy_cached(source, index, kept..reused)?;
        }

        let sequence = &mut self.sequences[index];
        sequence.prompt.clear();
        sequence.prompt.extend(prompt);
        sequence.cached = reused;
        sequence.answer = Some(Answer { request: number, sampling: request.sampling, latest_token });
        self.queue(decoder, index, prompt)
    }

    /// Runs the shared prefix if this is the first prompt, and otherwise checks that the prompt starts with it.
    fn cache_shared_prefix<D: Ops>(&mut self, decoder: &mut Decoder<'_, D>, prompt: &[u32]) -> Result<(), Error> {
        let other_prefix = Error::OtherPrefix { tokens: self.shared };
        let Some(prefix) = prompt.get(..self.shared) else { return Err(other_prefix) };
        // Once the prefix is cached, the first sequence's prompt always starts with it.
        if self.sequences[0].cached < self.shared {
            self.sequences[0].prompt.extend(prefix);
            self.queue(decoder, 0, prefix)?;
            self.run_prompts(decoder)?;
        }
        if self.sequences[0].prompt.starts_with(prefix) { Ok(()) } else { Err(other_prefix) }
    }

    /// How many of `prompt`'s first tokens sequence `index` has cached.
    fn reusable(&self, index: usize, prompt: &[u32]) -> usize {
        let sequence = &self.sequences[index];
        if sequence.cached > self.most_unwrapped {
            return self.shared;
        }
        sequence.common(prompt).min(sequence.cached).max(self.shared)
    }

    /// Of the sequences that are `eligible`, the first that has most of `prompt` cached. There must be one.
    fn best_source(&self, prompt: &[u32], eligible: impl Fn(&Sequence) -> bool) -> usize {
        let candidates = (0..self.sequences.len()).rev().filter(|&index| eligible(&self.sequences[index]));
        candidates.max_by_key(|&index| self.reusable(index, prompt)).expect("a request starts when a sequence is free")
    }

    /// Adds the tokens of `prompt` that sequence `index` has not cached to the batch, and runs that when it is full.
    fn queue<D: Ops>(&mut self, decoder: &mut Decoder<'_, D>, index: usize, prompt: &[u32]) -> Result<(), Error> {
        let mut past = self.sequences[index].cached;
        while past < prompt.len() {
            let end = prompt.len().min(past + self.capacity.tokens - self.batch.tokens());
            self.batch.push_row_in(index, past, prompt[past..end].iter().map(|&token| (token, NO_TARGET)));
            if self.batch.tokens() == self.capacity.tokens {
                self.run_prompts(decoder)?;
            }
            past = end;
        }
        Ok(())
    }

    /// Runs the pieces of prompts that wait in the batch.
    fn run_prompts<D: Ops>(&mut self, decoder: &mut Decoder<'_, D>) -> Result<(), Error> {
        decoder.logits(&self.batch, Outputs::Targets, &mut [])?;
        for row in &self.batch.rows {
            self.sequences[row.sequence()].cached = row.tokens_with_past();
        }
        self.batch.clear();
        Ok(())
    }

    /// Runs the latest token of every answer, and picks the next.
    fn step<D: Ops, E: From<Error>>(
        &mut self,
        decoder: &mut Decoder<'_, D>,
        requests: &mut dyn Requests<E>,
    ) -> Result<(), E> {
        self.run_prompts(decoder)?;
        self.batch.clear_for(Purpose::Answers);
        for (index, sequence) in self.sequences.iter().enumerate() {
            if let Some(answer) = sequence.answer {
                // Any label makes a token a target, whose logits are computed.
                self.batch.push_row_in(index, sequence.cached, [(answer.latest_token, 0)]);
            }
        }
        let vocabulary = decoder.architecture().dimensions().vocabulary;
        let logits = &mut self.logits[..self.batch.tokens() * vocabulary];
        decoder.logits(&self.batch, Outputs::Targets, logits)?;

        for (row, logits) in self.batch.rows.iter().zip(logits.chunks_mut(vocabulary)) {
            let sequence = &mut self.sequences[row.sequence()];
            let answer = sequence.answer.take().expect("each row is an answer's");
            let id = self.sampler.pick(logits, &answer.sampling, sequence.cached - sequence.prompt.len())?;
            sequence.cached += 1;
            let is_last = sequence.cached == self.capacity.context;
            if requests.on_token(NextToken { request: answer.request, id, is_last })?.is_continue() && !is_last {
                sequence.answer = Some(Answer { latest_token: id, ..answer });
            }
        }
        self.batch.clear_for(Purpose::Prompts);
        Ok(())
    }
}
