//! A conversation with a model that stays loaded.

use serde::Serialize;
use tightfit_planner::internal::message;
use tightfit_planner::{Precision, Setting, Task};
use tightfit_transformer::internal::Request;

use super::answerer::{Answer, Answerer};
use super::one_prompt;
use crate::data::TextSize;
use crate::engine::Inference;
use crate::options::ChatOptions;
use crate::runner::Event;
use crate::runner::context::Context;
use crate::runner::memory::peak_resident_bytes;
use crate::runner::model::{PlannedData, PlannedModel, ResolvedModel, load_for_inference};
use crate::text::Conversation;
use crate::units::{count, counted};
use crate::{Error, Tokenizer};

const DEFAULT_CONTEXT: usize = 2048;
/// A turn with more text than this for each token of the context is refused without tokenizing it.
const MOST_BYTES_PER_TOKEN: usize = 8;

/// What the user does next in a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Turn {
    /// Says something, which the model answers.
    Say(String),
    /// Starts the conversation afresh.
    Reset,
    /// Has the base answer the latest turn without the adapter. That answer is no part of the conversation.
    AskBase,
}

/// What [`Runner::chat`](crate::Runner::chat) did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ChatOutcome {
    /// The text of every answer, in order.
    pub answers: Vec<String>,
    /// How many turns got a warning in place of an answer.
    pub refused_turns: usize,
    /// `cpu`, or the name of the GPU that it ran on.
    pub device: String,
    /// The arithmetic that was used.
    pub precision: Precision,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
}

struct Chat<'a> {
    options: &'a ChatOptions,
    context: &'a Context<'a>,
    tokenizer: Tokenizer,
    answerer: Answerer,
    inference: Inference<'a>,
    has_adapter: bool,
    seq_len: usize,
    system: Option<String>,
    /// What the user and the model have said, by turns.
    texts: Vec<String>,
    latest_prompt: Option<Vec<u32>>,
}

pub fn chat(
    options: &ChatOptions,
    next_turn: &dyn Fn() -> Option<Turn>,
    context: &Context<'_>,
) -> Result<ChatOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model, context)?;
    let record = model.record.as_ref();
    let tokenizer = model.tokenizer(&context.prompting(&options.prompting, record)?, context)?;
    if !model.is_chat(&tokenizer) {
        context.warn("the model has no chat template and was not trained on conversations, so it may not take turns");
    }
    let answerer =
        Answerer { vocabulary: tokenizer.vocabulary(), is_chat: true, max_tokens: options.sampling.max_tokens };
    let system = options.system.clone().or_else(|| record?.fields.system.clone()).filter(|text| !text.is_empty());
    // A template that refuses the system prompt does so before any weight is read.
    tokenizer.encode_prompt("Hello", true, system.as_deref())?;

    let mut job = model.inference_job(Task::Inference, &options.run, context)?;
    job.seq_len =
        options.seq_len.unwrap_or(DEFAULT_CONTEXT.min(model.architecture.max_positions().unwrap_or(usize::MAX)));
    let data = PlannedData {
        later_bytes: TextSize::at_most(job.seq_len.saturating_mul(MOST_BYTES_PER_TOKEN)).tokenizing_bytes(),
        ..PlannedData::default()
    };
    let PlannedModel { checkpoint, adapters, plan } = model.plan(&job, data, context)?;
    let inference = load_for_inference(&checkpoint, &plan.plan, adapters, context)?;

    let has_adapter = model.adapter.is_some();
    let seq_len = job.seq_len;
    let mut chat = Chat {
        options,
        context,
        tokenizer,
        answerer,
        inference,
        has_adapter,
        seq_len,
        system,
        texts: Vec::new(),
        latest_prompt: None,
    };
    let mut answers = Vec::new();
    let mut refused_turns = 0;
    while let Some(turn) = next_turn() {
        context.stop.withdraw();
        match chat.take(turn) {
            Ok(None) => {}
            Ok(Some(answer)) => {
                answers.push(answer.text.clone());
                context.report(Event::Answered(answer));
            }
            // The conversation so far is not lost over one turn.
            Err(error @ (Error::Prompt(_) | Error::PromptTooLong(_) | Error::Usage(_))) => {
                refused_turns += 1;
                context.warn(error.message());
            }
            Err(error) => return Err(error),
        }
    }
    Ok(ChatOutcome {
        answers,
        refused_turns,
        device: context.device_name(),
        precision: plan.plan.job.precision,
        planned_peak_bytes: plan.plan.peak_bytes,
        peak_rss_bytes: peak_resident_bytes(),
    })
}

impl Chat<'_> {
    fn take(&mut self, turn: Turn) -> Result<Option<Answer>, Error> {
        match turn {
            Turn::Say(text) => self.say(text).map(Some),
            Turn::AskBase => self.ask_base().map(Some),
            Turn::Reset => {
                self.texts.clear();
                self.latest_prompt = None;
                self.context.note("The conversation starts afresh");
                Ok(None)
            }
        }
    }

    /// The engine keeps the earlier prompts' keys and values, and runs only the latest answer and this turn.
    fn say(&mut self, text: String) -> Result<Answer, Error> {
        let prompt = self.prompt_that_fits(&text)?;
        let request = Request { prompt: &prompt, sampling: self.options.sampling.sampling() };
        let (answer, _) = one_prompt::answer(&mut self.inference, &self.answerer, request, self.context)?;
        self.texts.extend([text, answer.text.clone()]);
        self.latest_prompt = Some(prompt);
        Ok(answer)
    }

    fn ask_base(&mut self) -> Result<Answer, Error> {
        if !self.has_adapter {
            return Err(Error::Usage("this model has no adapter to leave out".into()));
        }
        let prompt = self.latest_prompt.as_deref().ok_or(Error::Usage("say something first".into()))?;
        let request = Request { prompt, sampling: self.options.sampling.sampling() };
        let (answer, _) =
            self.inference.without_adapters(|base| one_prompt::answer(base, &self.answerer, request, self.context))?;
        Ok(answer)
    }

    /// The prompt that ends with `text`. The oldest turns are forgotten if they leave no room for an answer.
    fn prompt_that_fits(&mut self, text: &str) -> Result<Vec<u32>, Error> {
        let seq_len = Setting::named("seq_len");
        let too_long = || {
            Error::PromptTooLong(message!(
                "that does not fit in the context of {} tokens. Shorten it, or raise {}",
                count(self.seq_len),
                seq_len.clone()
            ))
        };
        if text.len() > self.seq_len.saturating_mul(MOST_BYTES_PER_TOKEN) {
            return Err(too_long());
        }
        let room = self.seq_len - self.answerer.max_tokens.min(self.seq_len / 2);
        let mut forgotten = 0;
        let prompt = loop {
            let texts = Vec::from_iter(self.texts[forgotten..].iter().map(String::as_str).chain([text]));
            let prompt = self.tokenizer.encode_turns(&Conversation::alternating(self.system.as_deref(), &texts), true);
            let prompt = prompt.map_err(|problem| Error::Prompt(problem.into()))?;
            if prompt.len() <= room || forgotten == self.texts.len() {
                break prompt;
            }
            forgotten += 2;
        };
        if prompt.len() >= self.seq_len {
            return Err(too_long());
        }
        if forgotten > 0 {
            self.context.note(message!(
                "The context is full, so the model forgets {} from the start. {} makes it longer",
                counted(forgotten, "turn"),
                seq_len
            ));
            self.texts.drain(..forgotten);
        }
        Ok(prompt)
    }
}
