//! Measuring a model's loss and accuracy.

mod rows;

use serde::Serialize;
use tightfit_planner::{Precision, Task, Workload};

use super::Activity;
use super::context::Context;
use super::memory::{RowLengths, peak_resident_bytes};
use super::model::{PlannedData, PlannedModel, ResolvedModel, load_for_inference};
use crate::options::EvalOptions;
use crate::{Accuracy, AccuracyTest, Dataset, Error, NoAccuracy, Vocabulary};
use rows::RowSource;

pub use rows::FIRST_RELEASES_ROWS;

/// What [`Runner::evaluate`](super::Runner::evaluate) measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EvalOutcome {
    /// The mean loss over the target tokens.
    pub loss: f64,
    /// The exponential of the loss.
    pub perplexity: f64,
    /// How many answers were right, if that was measured.
    pub accuracy: Option<Accuracy>,
    /// Why accuracy was not measured, unless the options declined it.
    pub no_accuracy_reason: Option<String>,
    /// The rows that were evaluated.
    pub rows: usize,
    /// All of their tokens.
    pub tokens: usize,
    /// The tokens that the loss is over.
    pub target_tokens: usize,
    /// Rows that were cut to the length.
    pub truncated_rows: usize,
    /// Rows that were left out, as their answer starts beyond the length.
    pub dropped_rows: usize,
    /// Bad rows that were passed over.
    pub skipped_rows: usize,
    /// `cpu`, or the name of the GPU that it ran on.
    pub device: String,
    /// The arithmetic that was used.
    pub precision: Precision,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
    /// On a GPU, the most memory there that the plan allowed for.
    pub planned_gpu_bytes: Option<usize>,
    /// On a GPU, the most memory that its allocator has reported.
    pub peak_gpu_bytes: Option<usize>,
}

/// Whether a job measures accuracy.
#[derive(Default)]
pub struct AccuracyChoice<'a> {
    pub test: Option<AccuracyTest<'a>>,
    /// Why there is no test, unless the user `declined` one.
    pub reason: Option<String>,
}

impl<'a> AccuracyChoice<'a> {
    /// The answers in `training` count as labels too. `vocabulary` is `None` if the rows are plain text.
    pub fn new(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: Option<&'a Vocabulary>,
        declined: bool,
    ) -> Result<Self, Error> {
        if declined {
            return Ok(Self::default());
        }
        let test = match vocabulary {
            Some(vocabulary) if data.is_chat() => AccuracyTest::or_reason(data, training, vocabulary)?,
            _ => Err(NoAccuracy::PlainText),
        };
        Ok(match test {
            Ok(test) => Self { test: Some(test), reason: None },
            Err(reason) => Self { test: None, reason: Some(reason.to_string()) },
        })
    }
}

pub fn evaluate(options: &EvalOptions, context: &Context<'_>) -> Result<EvalOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model, context)?;
    let mut job = model.inference_job(Task::Evaluate, &options.run, context)?;
    job.seq_len = options.seq_len.unwrap_or(job.seq_len);
    job.validate(&model.architecture)?;

    let source = RowSource::find(options, &model, context)?;
    let tokenizer = model.tokenizer(&context.prompting(&options.reading.prompting, model.record.as_ref())?, context)?;
    let (data, report) = source.read(options, &model, &tokenizer, context)?;
    let vocabulary = if data.is_chat() && !options.no_accuracy { Some(tokenizer.vocabulary()) } else { None };
    // The tokenizer goes before the weights come, so that their memory does not add up.
    drop(tokenizer);

    let mut lengths = RowLengths::default();
    lengths.add(&report);
    let whole_rows = source.reading.keeps_rows_whole.then_some(&lengths);
    job.seq_len = whole_rows.map_or(source.reading.seq_len, RowLengths::seq_len);
    let choice = AccuracyChoice::new(&data, None, vocabulary.as_ref(), options.no_accuracy)?;
    let workload: &dyn Workload = match &choice.test {
        Some(test) => test,
        None => &data,
    };
    let planned_data = PlannedData { workload: Some(workload), bytes: data.bytes(), whole_rows };
    let PlannedModel { checkpoint, adapters, plan } = model.plan(&job, planned_data, context)?;

    let mut inference = load_for_inference(&checkpoint, &plan.plan, adapters, context)?;
    let evaluation = inference.evaluate(&data, &mut context.begin(Activity::Evaluating, data.rows()))?;
    if !evaluation.loss.is_finite() {
        return Err(Error::Overflow { loss: evaluation.loss });
    }
    let accuracy = match &choice.test {
        Some(test) => inference.accuracy(test, &mut context.begin(Activity::Answering, data.rows()))?,
        None => None,
    };
    Ok(EvalOutcome {
        loss: evaluation.loss,
        perplexity: evaluation.loss.exp(),
        accuracy,
        no_accuracy_reason: choice.reason,
        rows: data.rows(),
        tokens: evaluation.tokens,
        target_tokens: evaluation.target_tokens,
        truncated_rows: report.truncated_rows,
        dropped_rows: report.dropped_rows,
        skipped_rows: report.skipped_rows,
        device: context.device_name(),
        precision: plan.plan.job.precision,
        planned_peak_bytes: plan.plan.peak_bytes,
        peak_rss_bytes: peak_resident_bytes(),
        planned_gpu_bytes: plan.plan.gpu.as_ref().map(|_| plan.plan.gpu_bytes),
        peak_gpu_bytes: inference.peak_gpu_bytes(),
    })
}
