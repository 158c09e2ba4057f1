//! Answering a prompt, or every row of a file.

mod answerer;

use std::path::{Path, PathBuf};

use serde::Serialize;
use tightfit_model::Architecture;
use tightfit_planner::internal::message;
use tightfit_planner::{Setting, Task};
use tightfit_transformer::Sampling;

use super::context::Context;
use super::data_files::{self, note_passed_over, read_within_ceiling};
use super::destination::{check_file, lossy_path, spill_folder};
use super::memory::{ModelPlan, peak_resident_bytes};
use super::model::{PlannedData, PlannedModel, ResolvedModel};
use super::row_file::{RowFile, RowFormat};
use super::{Activity, Event};
use crate::engine::Inference;
use crate::options::GenerateOptions;
use crate::units::{count, counted};
use crate::{DataFiles, Error, Prompt};
use answerer::Answerer;

pub use answerer::{Answer, FinishReason};

/// What [`Runner::generate`](super::Runner::generate) made.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GenerateOutcome {
    /// The answer, or the file of answers.
    #[serde(flatten)]
    pub generated: Generated,
    /// The speed after each answer's first token, if any had more than one.
    pub tokens_per_second: Option<f64>,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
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
    Rows { rows: Vec<Prompt>, out: &'a Path },
}

impl Prompts<'_> {
    fn longest(&self) -> usize {
        match self {
            Self::One(tokens) => tokens.len(),
            Self::Rows { rows, .. } => rows.iter().map(|row| row.tokens.len()).max().unwrap_or(0),
        }
    }
}

pub fn generate(options: &GenerateOptions, context: &Context<'_>) -> Result<GenerateOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model, context)?;
    let files = DataFiles::find(&options.data)?;
    note_passed_over(&files, &[files.to_evaluate()], "data", context);
    if let Some(out) = &options.out {
        let inputs = model.inputs()?.with_files(&files.training).with_files(files.to_evaluate());
        RowFormat::of(out)?;
        check_file(out, options.overwrite, &inputs)?;
    }

    let record = model.record.as_ref();
    let tokenizer = model.tokenizer(&options.reading.prompting.prompting(record), context)?;
    let reading = data_files::reading(&options.reading, None, options.reading.fields(record));
    let system = reading.fields.system.as_deref();
    let is_chat = !options.raw && (options.chat || system.is_some() || model.is_chat(&tokenizer));
    let prompts = match &options.out {
        Some(out) => {
            let rows = read_within_ceiling(&reading, context, |reading| {
                Prompt::read_all(files.to_evaluate(), &tokenizer, is_chat, reading)
            })?;
            Prompts::Rows { rows, out }
        }
        None => {
            Prompts::One(tokenizer.encode_prompt(options.prompt.as_deref().unwrap_or_default(), is_chat, system)?)
        }
    };
    let vocabulary = tokenizer.vocabulary();
    // The tokenizer goes before the weights come, so that their memory does not add up.
    drop(tokenizer);

    let mut job = model.inference_job(Task::Inference, &options.run, context)?;
    job.seq_len = context_len(&model.architecture, prompts.longest(), options.max_tokens, context)?;
    let PlannedModel { checkpoint, adapters, plan } = model.plan(&job, PlannedData::default(), context)?;
    let inference = Inference::load(&checkpoint, &plan.plan, adapters, &spill_folder())?;
    let mut answerer = Answerer::new(inference, vocabulary, is_chat, options.max_tokens);

    let generated = match prompts {
        Prompts::One(prompt) => answer_one(&mut answerer, &prompt, options.sampling(), context)?,
        Prompts::Rows { rows, out } => answer_rows(&mut answerer, &rows, options.sampling(), out, context)?,
    };
    Ok(GenerateOutcome {
        generated,
        tokens_per_second: answerer.tokens_per_second(),
        planned_peak_bytes: plan.plan.peak_bytes,
        peak_rss_bytes: peak_resident_bytes(),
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
    // A table of positions ends at the limit, but rotary positions go on.
    if architecture.position_limit().is_some() {
        return Err(Error::PromptTooLong(message!("{problem}. Shorten it")));
    }
    context.warn(problem);
    Ok(wanted)
}

fn answer_one(
    answerer: &mut Answerer<'_>,
    prompt: &[u32],
    sampling: Sampling,
    context: &Context<'_>,
) -> Result<Generated, Error> {
    let answer = answerer.answer(prompt, &sampling, context, |text| {
        if !text.is_empty() {
            context.report(Event::Text { text: text.into() });
        }
    })?;
    Ok(Generated::Answer(answer))
}

fn answer_rows(
    answerer: &mut Answerer<'_>,
    rows: &[Prompt],
    mut sampling: Sampling,
    out: &Path,
    context: &Context<'_>,
) -> Result<Generated, Error> {
    let mut file = RowFile::create(out, context)?;
    let mut progress = context.begin(Activity::Answering, rows.len());
    let mut cut_off_rows = 0;
    for (index, prompt) in rows.iter().enumerate() {
        let answer = answerer.answer(&prompt.tokens, &sampling, context, |_| {})?;
        // Equal rows should not draw alike.
        sampling.seed = sampling.seed.wrapping_add(1);
        if answer.finish_reason == FinishReason::Length {
            cut_off_rows += 1;
        }
        file.push(&prompt.row, &[("prediction", &answer.text), ("finish_reason", answer.finish_reason.into())])?;
        progress(index + 1)?;
    }
    file.commit()?;
    if cut_off_rows > 0 {
        let answers = counted(cut_off_rows, "answer");
        context.warn(message!("{} or the model's context cut off {answers}", Setting::named("max_tokens")));
    }
    Ok(Generated::File { out: out.into(), rows: rows.len(), cut_off_rows })
}
