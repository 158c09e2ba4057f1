//! Turning a run's files into tokens.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tightfit_planner::internal::message;
use tightfit_planner::{Objective, Setting};

use super::first_release::guess_encoding;
use super::resuming::Inherited;
use super::setup::Sources;
use super::stopping::StopTokens;
use crate::options::{TrainOptions, saved};
use crate::runner::context::Context;
use crate::runner::data_files::{self, read_dataset};
use crate::runner::evaluate::AccuracyChoice;
use crate::runner::memory::RowLengths;
use crate::units::counted;
use crate::{DataReport, Dataset, Error, HeldOutRows, NoAccuracy, Prompting, Reading, Tokenizer, Vocabulary};

/// A run's data as tokens, and all else that it needs of the tokenizer.
pub struct Prepared {
    pub data: Dataset,
    /// What the options chose, or else what the rows are for.
    pub objective: Objective,
    pub report: DataReport,
    /// The share that is held out, if each prompt decides its own side.
    pub stable_share: Option<f64>,
    pub reading: Reading,
    pub evaluation: Option<EvaluationData>,
    /// The lengths of the training and evaluation rows, unless rows are cut.
    pub whole_rows: Option<RowLengths>,
    pub prompting: Prompting,
    /// How the rows end, if the run is to check that the model can learn to stop.
    pub stop_tokens: Option<StopTokens>,
    /// The ids of the tokens that were added or that the options name as new.
    pub new_tokens: Vec<u32>,
    /// The special tokens that the chat template writes, with their texts, if the rows are conversations.
    pub template_tokens: Vec<(u32, String)>,
    /// The tokenizer's files that the output needs in place of the base's.
    pub amended_files: Arc<[(&'static str, String)]>,
}

impl Prepared {
    /// The length that the job is planned for.
    pub fn seq_len(&self) -> usize {
        let with_answers = self.evaluation.as_ref().map_or(0, |evaluation| evaluation.least_seq_len);
        self.whole_rows.as_ref().map_or(self.reading.seq_len, |lengths| lengths.seq_len().max(with_answers))
    }
}

/// The rows that a run is evaluated on.
pub struct EvaluationData {
    pub data: Dataset,
    /// How many rows of its files are training rows too. They are left out, unless no others are there.
    pub training_rows: usize,
    /// Whether all of its rows are training rows.
    pub is_training_data: bool,
    /// It is kept only if answers will be scored.
    pub vocabulary: Option<Vocabulary>,
    /// Why they will not be, unless the options declined that.
    pub no_accuracy_reason: Option<NoAccuracy>,
    /// The length that the answers which the options allow need.
    least_seq_len: usize,
    /// How its files were read.
    pub reading: Reading,
}

/// The tokenizer is gone when this returns, so that its memory and the weights' do not add up.
pub fn prepare(
    options: &TrainOptions,
    sources: &Sources,
    inherited: &Inherited,
    seed: u64,
    context: &Context<'_>,
) -> Result<Prepared, Error> {
    let tokenizer = load_tokenizer(options, sources, inherited, context)?;
    let read = |files: &[PathBuf], reading: &mut Reading| {
        if inherited.guesses_encoding && reading.encoding.is_none() {
            reading.encoding = guess_encoding(files).map(String::from);
        }
        read_dataset(files, &tokenizer, &sources.model.architecture, reading, context)
    };

    // An adapter that is trained further reads the same fields. A whole model is a new start.
    let record = if sources.model.adapter.is_some() { sources.model.record.as_ref() } else { None };
    let seq_len = options.job.seq_len().or(inherited.seq_len);
    let mut reading = data_files::reading(&options.reading, seq_len, options.reading.fields(record));
    reading.objective = options.job.loss.objective;
    let stable_share = stable_share(options, sources, inherited)?;
    reading.hashes_prompts = stable_share.is_some();
    reading.fields.yields_to_ranking &= !inherited.is_supervised;
    let (mut data, report) = read(&sources.files.training, &mut reading)?;
    let objective = reading.objective.unwrap_or(data.usual_objective());
    if data.is_chat() && tokenizer.uses_plain_format() {
        context.note(message!(
            "The model has no chat template, so conversations are written as \"User:\" and \"Assistant:\" turns. {} takes another",
            Setting::named("chat_template")
        ));
    }
    let mut lengths = RowLengths::default();
    lengths.add(&report);

    let mut evaluation = None;
    if let Some(amount) = options.eval_split {
        let [kept, held_out] =
            if stable_share.is_some() { data.stable_split(amount, seed)? } else { data.split(amount, seed)? };
        context.note(format!(
            "Holding out {} for evaluation, and training on {}",
            counted(held_out.rows(), "row"),
            counted(kept.rows(), "row")
        ));
        data = kept;
        evaluation = Some(EvaluationData::new(held_out, reading.clone()));
    } else if !sources.files.evaluation.is_empty() {
        let mut reading = data_files::reading(&options.reading, seq_len, reading.fields.clone());
        reading.max_rows = options.eval_rows;
        reading.objective = Some(objective);
        let (rows, report) = read(&sources.files.evaluation, &mut reading)?;
        lengths.add(&report);
        evaluation = Some(EvaluationData::apart_from(&data, rows, reading, inherited, context)?);
    }

    let vocabulary = tokenizer.vocabulary();
    let mut stop_tokens = None;
    // A run that has begun has been through the check, or comes from before there was one.
    if !options.allow_no_stop && !inherited.has_begun {
        stop_tokens = Some(StopTokens::find(&data, &tokenizer, &vocabulary)?);
    }
    if let Some(evaluation) = &mut evaluation {
        let choice = AccuracyChoice::new(&evaluation.data, None, Some(&vocabulary), options.judging()?)?;
        choice.note_how_to_ask(context);
        let is_scored = choice.test.is_some();
        let least_seq_len = choice.test.map_or(0, |test| test.seq_len(0, sources.model.architecture.max_positions()));
        evaluation.no_accuracy_reason = choice.reason;
        evaluation.least_seq_len = least_seq_len;
        if is_scored {
            evaluation.vocabulary = Some(vocabulary);
        }
    }
    Ok(Prepared {
        amended_files: tokenizer.amended_files(data.is_chat(), reading.fields.system.as_deref()).into(),
        prompting: tokenizer.prompting().clone(),
        new_tokens: tokenizer.new_token_ids(&options.job.new_tokens()),
        template_tokens: if data.is_chat() { tokenizer.template_tokens() } else { Vec::new() },
        whole_rows: reading.keeps_rows_whole.then_some(lengths),
        data,
        objective,
        stable_share,
        report,
        reading,
        evaluation,
        stop_tokens,
    })
}

/// The share of a split in which each prompt decides its own side. A run whose split takes an exact share keeps that, also when it is
/// trained further or repeated from its settings, as another split would hold out rows that it has seen.
fn stable_share(options: &TrainOptions, sources: &Sources, inherited: &Inherited) -> Result<Option<f64>, Error> {
    let Some(share) = options.eval_split.filter(|&amount| amount < 1.0) else { return Ok(None) };
    if inherited.has_begun {
        return Ok(inherited.has_stable_split.then_some(share));
    }
    let repeated_run = options.config.as_deref().filter(|file| file.ends_with(saved::FILE)).and_then(Path::parent);
    let earlier = HeldOutRows::read(repeated_run.unwrap_or(sources.model.run_folder()))?;
    Ok(earlier.is_none_or(|split| split.is_stable()).then_some(share))
}

fn load_tokenizer(
    options: &TrainOptions,
    sources: &Sources,
    inherited: &Inherited,
    context: &Context<'_>,
) -> Result<Tokenizer, Error> {
    let model = &sources.model;
    let earlier = inherited.prompting.clone().or_else(|| Some(model.record.as_ref()?.prompting.clone()));
    let mut prompting = context.prompting_for_training(&options.reading.prompting, earlier.unwrap_or_default())?;
    for token in options.job.new_tokens() {
        if !prompting.new_tokens.contains(&token) {
            prompting.new_tokens.push(token);
        }
    }
    // The leader settles the date that templates show, which may differ from one machine to another.
    if context.group.is_leader() {
        let tokenizer = model.tokenizer(&prompting, context)?;
        context.group.broadcast(tokenizer.prompting().clone())?;
        return Ok(tokenizer);
    }
    prompting.date = context.group.broadcast(prompting.clone())?.date;
    model.tokenizer(&prompting, context)
}

impl EvaluationData {
    fn new(data: Dataset, reading: Reading) -> Self {
        Self {
            data,
            training_rows: 0,
            is_training_data: false,
            vocabulary: None,
            no_accuracy_reason: None,
            least_seq_len: 0,
            reading,
        }
    }

    /// `rows`, without any that are in `training` too, as they would flatter the result.
    fn apart_from(
        training: &Dataset,
        rows: Dataset,
        reading: Reading,
        inherited: &Inherited,
        context: &Context<'_>,
    ) -> Result<Self, Error> {
        let unseen = rows.without_rows_of(training)?;
        let training_rows = rows.rows() - unseen.rows();
        let share = format!("{training_rows} of {}", counted(rows.rows(), "evaluation row"));
        let mut evaluation = Self { training_rows, is_training_data: unseen.rows() == 0, ..Self::new(rows, reading) };
        if evaluation.is_training_data {
            context.note("Every evaluation row is a training row too, so the figures are a loss on training rows");
        } else if training_rows > 0 && inherited.evaluates_training_rows {
            context.warn(format!("the training data has {share} too, and this run began by counting them"));
        } else if training_rows > 0 {
            context.note(format!("Leaving out {share} that the training data has too"));
            evaluation.data = unseen;
        }
        Ok(evaluation)
    }
}
