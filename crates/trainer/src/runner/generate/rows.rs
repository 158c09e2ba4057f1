//! Answering the rows of a file, several at once, and writing them in their order.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::path::Path;
use std::time::Instant;

use serde_json::json;
use tightfit_planner::internal::{PromptCounter, message};
use tightfit_planner::{Sequences, Setting, Workload};
use tightfit_transformer::Sampling;
use tightfit_transformer::internal::{NextToken, Request, Requests};

use super::Generated;
use super::answerer::{Answerer, FinishReason, Speed};
use crate::engine::Inference;
use crate::runner::Activity;
use crate::runner::context::Context;
use crate::runner::row_file::RowFile;
use crate::units::counted;
use crate::{Error, Prompt};

/// The rows to answer, and the file that they go to.
pub struct Rows<'a> {
    pub prompts: Vec<Prompt>,
    pub out: &'a Path,
}

impl Workload for Rows<'_> {
    /// With its answer, a row may fill the whole context.
    fn most_tokens(&self, _rows: usize) -> usize {
        usize::MAX
    }

    fn prompts(&self) -> Option<Sequences> {
        let mut counter = PromptCounter::default();
        for prompt in &self.prompts {
            counter.add(&prompt.tokens);
        }
        Some(counter.sequences())
    }
}

impl Rows<'_> {
    /// Writes the file. The speed is that of all answers together, and their prompts' time counts towards it.
    pub fn answer(
        &self,
        inference: &mut Inference<'_>,
        answerer: &Answerer,
        sampling: Sampling,
        context: &Context<'_>,
    ) -> Result<(Generated, Speed), Error> {
        let mut progress = context.begin(Activity::Answering, self.prompts.len());
        let mut queue = Queue {
            prompts: &self.prompts,
            answerer,
            sampling,
            context,
            progress: &mut progress,
            file: RowFile::create(self.out, context)?,
            unwritten: VecDeque::new(),
            written: 0,
            ended: 0,
            cut_off: 0,
            tokens: 0,
        };
        let started = Instant::now();
        inference.generate(&mut queue)?;
        let speed = Speed { tokens: queue.tokens, time: started.elapsed() };

        queue.file.commit()?;
        if queue.cut_off > 0 {
            let answers = counted(queue.cut_off, "answer");
            context.warn(message!("{} or the model's context cut off {answers}", Setting::named("max_tokens")));
        }
        Ok((Generated::File { out: self.out.into(), rows: self.prompts.len(), cut_off_rows: queue.cut_off }, speed))
    }
}

/// An answer that has begun. Once it has ended, it waits for those before it.
#[derive(Default)]
struct Unwritten {
    tokens: Vec<u32>,
    finish_reason: Option<FinishReason>,
}

struct Queue<'a> {
    prompts: &'a [Prompt],
    answerer: &'a Answerer,
    sampling: Sampling,
    context: &'a Context<'a>,
    progress: &'a mut dyn FnMut(usize) -> Result<(), Error>,
    file: RowFile<'a>,
    /// The answers to the rows from number `written` on.
    unwritten: VecDeque<Unwritten>,
    written: usize,
    ended: usize,
    cut_off: usize,
    tokens: usize,
}

impl Queue<'_> {
    /// Writes the rows that have ended, up to the first that has not.
    fn write_ended_rows(&mut self) -> Result<(), Error> {
        while let Some(Unwritten { tokens, finish_reason: Some(finish_reason) }) = self.unwritten.front() {
            let prompt = &self.prompts[self.written];
            let text = self.answerer.text(&prompt.tokens, tokens);
            self.file.push(&prompt.row, &[("prediction", text.into()), ("finish_reason", json!(finish_reason))])?;
            self.unwritten.pop_front();
            self.written += 1;
        }
        Ok(())
    }
}

impl Requests<Error> for Queue<'_> {
    fn next_request(&mut self) -> Result<Option<Request<'_>>, Error> {
        let row = self.written + self.unwritten.len();
        let Some(prompt) = self.prompts.get(row) else { return Ok(None) };
        self.unwritten.push_back(Unwritten::default());
        // Equal rows should not draw alike.
        let mut sampling = self.sampling;
        sampling.seed = sampling.seed.wrapping_add(row as u64);
        Ok(Some(Request { prompt: &prompt.tokens, sampling }))
    }

    fn on_token(&mut self, token: NextToken) -> Result<ControlFlow<()>, Error> {
        self.context.check_stop()?;
        self.tokens += 1;
        let answer = &mut self.unwritten[token.request - self.written];
        answer.finish_reason = self.answerer.extend(&mut answer.tokens, token);
        match answer.finish_reason {
            None => return Ok(ControlFlow::Continue(())),
            Some(FinishReason::Length) => self.cut_off += 1,
            Some(_) => {}
        }
        self.ended += 1;
        self.write_ended_rows()?;
        (self.progress)(self.ended)?;
        Ok(ControlFlow::Break(()))
    }
}
