//! Answering a prompt, every row of a file, or the turns of a conversation.

mod answerer;
mod chat;
mod one_prompt;
mod rows;

use std::path::PathBuf;

use serde::Serialize;
use tightfit_model::Architecture;
use tightfit_planner::internal::message;
use tightfit_planner::{Precision, Task};
use tightfit_transformer::internal::Request;

use super::context::Context;
use super::data_files::{self, note_passed_over, read_within_ceiling};
use super::data_sources::{self, Wanted};
use super::destination::{check_file, lossy_path};
use super::memory::{ModelPlan, peak_resident_bytes};
use super::model::{PlannedData, PlannedModel, ResolvedModel, load_for_inference};
use super::row_file::RowFormat;
use crate::options::GenerateOptions;
use crate::units::count;
use crate::{Error, Prompt};
use answerer::Answerer;
use rows::Rows;

pub use answerer::{Answer, FinishReason};
pub use chat::{ChatOutcome, Turn, chat};

/// What [`Runner::generate`](super::Runner::generate) made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GenerateOutcome {
    /// The answer, or the file of answers.
    #[serde(flatten)]
    pub generated: Generated,
    /// `cpu`, or the name of the GPU that it ran on.
    pub device: String,
    /// The arithmetic that was used.
    pub precision: Precision,
    /// For one prompt, the speed after the answer's first token, if it had more. For a file, the tokens of all answers
    /// over the time that they and their prompts took.
    pub tokens_per_second: Option<f64>,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
    /// On a GPU, the most memory there that the plan allowed for.
    pub planned_gpu_bytes: Option<usize>,
    /// On a GPU, the most memory that its allocator has reported.
    pub peak_gpu_bytes: Option<usize>,
    /// The job's plan.
    pub plan: ModelPlan,
}

impl GenerateOutcome {
    /// The answer's text, if there was one prompt.
    pub fn text(&self) -> Option<&str> {
        match &self.generated {
            Generated::Answer(answer) => Some(&answer.text),
            Generated::File { .. } => None,
        }
    }
}

/// The result of generating.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
pub enum Generated {
    /// The answer to one prompt.
    Answer(Answer),
    /// A file of the data's rows, each with its `prediction`.
    File {
        /// The file.
        #[serde(serialize_with = "lossy_path")]
        out: PathBuf,
        /// How many rows it has.
        rows: usize,
        /// How many of the answers were cut off.
        cut_off_rows: usize,
    },
}

/// What is to be answered.
enum Prompts<'a> {
    One(Vec<u32>),
    Rows(Rows<'a>),
}

impl Prompts<'_> {
    fn longest(&self) -> usize {
        match self {
            Self::One(tokens) => tokens.len(),
            Self::Rows(rows) => rows.prompts.iter().map(|row| row.tokens.len()).max().unwrap_or(0),
        }
    }
}

pub fn generate(options: &GenerateOptions, context: &Context<'_>) -> Result<GenerateOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model, context)?;
    data_sources::require_used(&options.reading, &options.data, &[])?;
    let files = data_sources::find(&options.data, &options.reading, Wanted::Evaluation, context)?;
    note_passed_over(&files, &[files.to_evaluate()], "data", context);
    if let Some(out) = &options.out {
        let inputs = model.inputs()?.with_files(&files.training).with_files(files.to_evaluate());
        RowFormat::of(out)?;
        check_file(out, options.overwrite, &inputs)?;
    }

    let record = model.record.as_ref();
    let tokenizer = model.tokenizer(&context.prompting(&options.reading.prompting, record)?, context)?;
    let reading = data_files::reading(&options.reading, None, options.reading.fields(record));
    let system = reading.fields.system.as_deref();
    let is_chat = !options.raw && (options.chat || system.is_some() || model.is_chat(&tokenizer));
    let prompts = match &options.out {
        Some(out) => {
            let prompts = read_within_ceiling(&reading, context, |reading| {
                Prompt::read_all(files.to_evaluate(), &tokenizer, is_chat, reading)
            })?;
            Prompts::Rows(Rows { prompts, out })
        }
        None => {
            Prompts::One(tokenizer.encode_prompt(options.prompt.as_deref().unwrap_or_default(), is_chat, system)?)
        }
    };
    let vocabulary = tokenizer.vocabulary();
    // The tokenizer goes before the weights come, so that their memory does not add up.
    drop(tokenizer);

    let mut job = model.inference_job(Task::Inference, &options.run, context)?;
    job.seq_len = context_len(&model.architecture, prompts.longest(), options.sampling.max_tokens, context)?;
    let mut data = PlannedData::default();
    if let Prompts::Rows(rows) = &prompts {
        job.batch_size = options.batch_size;
        data.workload = Some(rows);
    }
    let PlannedModel { checkpoint, adapters, plan } = model.plan(&job, data, context)?;
    let mut inference = load_for_inference(&checkpoint, &plan.plan, adapters, context)?;

    let answerer = Answerer { vocabulary, is_chat, max_tokens: options.sampling.max_tokens };
    let sampling = options.sampling.sampling();
    let (generated, speed) = match &prompts {
        Prompts::One(prompt) => {
            let (answer, speed) = one_prompt::answer(&mut inference, &answerer, Request { prompt, sampling }, context)?;
            context.check_stop()?;
            (Generated::Answer(answer), speed)
        }
        Prompts::Rows(rows) => rows.answer(&mut inference, &answerer, sampling, context)?,
    };
    Ok(GenerateOutcome {
        generated,
        device: context.device_name(),
        precision: plan.plan.job.precision,
        tokens_per_second: speed.tokens_per_second(),
        planned_peak_bytes: plan.plan.peak_bytes,
        peak_rss_bytes: peak_resident_bytes(),
        planned_gpu_bytes: plan.plan.gpu.as_ref().map(|_| plan.plan.gpu_bytes),
        peak_gpu_bytes: inference.peak_gpu_bytes(),
        plan: plan.clone(),
    })
}

/// Room for the longest prompt and its answer, as far as the model goes.
fn context_len(
    architecture: &Architecture,
    prompt_len: usize,
    answer_len: usize,
    context: &Context<'_>,
) -> Result<usize, Error> {
    let wanted = prompt_len.saturating_add(answer_len);
    let limit = architecture.max_positions().unwrap_or(usize::MAX);
    if prompt_len <= limit {
        return Ok(wanted.min(limit).max(2));
    }
    let problem =
        format!("a prompt has {} tokens, but the model was made for at most {}", count(prompt_len), count(limit));
    // A table of positions ends at the limit, but most rotary positions go on.
    if architecture.position_limit().is_some() {
        return Err(Error::PromptTooLong(message!("{problem}. Shorten it")));
    }
    context.warn(problem);
    Ok(wanted)
}
