//! Measuring models' losses and accuracies.
//!
//! [`compare`] goes through the models, of which there may be only one, and [`evaluate`] measures each.

mod comparison;
mod predictions;
mod reference;
mod rows;

use serde::Serialize;
use tightfit_planner::internal::message;
use tightfit_planner::{Objective, Precision, Setting, Task, Workload};

use super::Activity;
use super::context::Context;
use super::memory::{RowLengths, peak_resident_bytes};
use super::model::{PlannedData, PlannedModel, ResolvedModel, load_for_inference};
use crate::accuracy::{Answers, Judging};
use crate::options::EvalOptions;
use crate::{Accuracy, AccuracyTest, Dataset, Error, NoAccuracy, Prediction, Preferences, Vocabulary, evaluation};
use reference::ReferenceScores;
use rows::RowSource;

pub use comparison::{Compared, Comparison, compare};
pub use predictions::{PredictionFile, first_wrong_rows};
pub use rows::FIRST_RELEASES_ROWS;

/// What [`Runner::evaluate`](super::Runner::evaluate) measured.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EvalOutcome {
    /// The mean loss over the target tokens. For ranked rows, it is the loss of their objective.
    pub loss: f64,
    /// The exponential of the loss. It is NaN for ranked rows.
    pub perplexity: f64,
    /// What the loss is.
    pub objective: Objective,
    /// How the model ranks the answers, if the rows rank them.
    #[serde(flatten)]
    pub preferences: Option<Preferences>,
    /// How many answers were right, if that was measured.
    pub accuracy: Option<Accuracy>,
    /// The first few of those that were wrong.
    pub wrong_rows: Vec<Prediction>,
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
    /// Why there is no test, unless the user declined one.
    pub reason: Option<NoAccuracy>,
}

impl<'a> AccuracyChoice<'a> {
    /// The answers in `training` count as labels too. `judging` is `None` if the user declined, and `vocabulary` may then be too.
    pub fn new(
        data: &'a Dataset,
        training: Option<&Dataset>,
        vocabulary: Option<&'a Vocabulary>,
        judging: Option<Judging>,
    ) -> Result<Self, Error> {
        let Some(judging) = judging else { return Ok(Self::default()) };
        let is_required = judging.is_required;
        let test = match vocabulary {
            Some(vocabulary) => AccuracyTest::judging(judging, data, training, vocabulary)?,
            None => Err(NoAccuracy::PlainText),
        };
        match test {
            Ok(test) => Ok(Self { test: Some(test), reason: None }),
            Err(reason) if is_required => Err(Error::Usage(message!("no answers can be scored, as {reason}"))),
            // Ranked rows have a figure of their own.
            Err(NoAccuracy::Ranked) => Ok(Self::default()),
            Err(reason) => Ok(Self { test: None, reason: Some(reason) }),
        }
    }

    /// Says how to ask for the accuracy of long answers, if those are why there is none.
    pub fn note_how_to_ask(&self, context: &Context<'_>) {
        if let Some(NoAccuracy::LongAnswer { .. }) = self.reason {
            context.note(message!(
                "The answers are long. To score them all the same, pass {} or {}",
                Setting::named("accuracy"),
                Setting::named("answer_pattern")
            ));
        }
    }
}

/// Measures one model on the rows of `source`. `on_answers` is shown its answers, if it gives any.
fn evaluate(
    model: &ResolvedModel,
    source: &RowSource,
    options: &EvalOptions,
    on_answers: &mut dyn FnMut(&Answers<'_>) -> Result<(), Error>,
    context: &Context<'_>,
) -> Result<EvalOutcome, Error> {
    let judging = options.answers.judging(options.out.is_some())?;
    let mut job = model.inference_job(Task::Evaluate, &options.run, context)?;
    job.seq_len = options.seq_len.unwrap_or(job.seq_len);
    job.validate(&model.architecture)?;

    let tokenizer = model.tokenizer(&context.prompting(&options.reading.prompting, model.record.as_ref())?, context)?;
    let (data, report) = source.read(options, model, &tokenizer, context)?;
    let vocabulary = (data.is_chat() && judging.is_some()).then(|| tokenizer.vocabulary());
    // The tokenizer goes before the weights come, so that their memory does not add up.
    drop(tokenizer);
    let preference = source.preference(options, &data)?;

    let mut lengths = RowLengths::default();
    lengths.add(&report);
    let whole_rows = source.reading.keeps_rows_whole.then_some(&lengths);
    job.seq_len = whole_rows.map_or(source.reading.seq_len, RowLengths::seq_len);
    let choice = AccuracyChoice::new(&data, None, vocabulary.as_ref(), judging)?;
    choice.note_how_to_ask(context);
    let later_bytes = evaluation::working_bytes(&data) + choice.test.as_ref().map_or(0, AccuracyTest::bytes);
    let mut planned_data = PlannedData { workload: Some(&data), bytes: data.bytes(), later_bytes, whole_rows };
    let reference = ReferenceScores::find(model, preference, &job, &data, planned_data, context)?;

    if let Some(test) = &choice.test {
        planned_data.workload = Some(test as &dyn Workload);
        job.seq_len = test.seq_len(job.seq_len, model.architecture.max_positions());
    }
    let PlannedModel { checkpoint, adapters, plan } = model.plan(&job, planned_data, context)?;
    let mut inference = load_for_inference(&checkpoint, &plan.plan, adapters, context)?;
    let evaluation = match preference {
        Some(preference) => reference.evaluate(&mut inference, &data, preference, context)?,
        None => inference.evaluate(&data, &mut context.begin(Activity::Evaluating, data.rows()))?,
    };
    if !evaluation.loss.is_finite() {
        return Err(Error::Overflow { loss: evaluation.loss });
    }
    let answers = match &choice.test {
        Some(test) => inference.answers(test, &mut context.begin(Activity::Answering, data.rows()))?,
        None => None,
    };
    answers.iter().try_for_each(on_answers)?;
    Ok(EvalOutcome {
        loss: evaluation.loss,
        perplexity: if preference.is_some() { f64::NAN } else { evaluation.loss.exp() },
        objective: preference.map_or(Objective::Sft, |preference| preference.objective),
        preferences: evaluation.preferences,
        accuracy: answers.as_ref().map(Answers::accuracy).transpose()?,
        wrong_rows: answers.as_ref().map_or(Ok(Vec::new()), first_wrong_rows)?,
        no_accuracy_reason: choice.reason.map(|reason| reason.to_string()),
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
