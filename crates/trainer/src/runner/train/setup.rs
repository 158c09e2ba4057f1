//! What a run settles before it reads any weight: its inputs, its job and settings, and its data.

use std::path::Path;

use tightfit_model::Checkpoint;
use tightfit_model::internal::CheckpointWriter;
use tightfit_planner::internal::message;
use tightfit_planner::{Job, Method, Precision, Setting};

use super::folder;
use super::prepare::{Prepared, prepare};
use super::resuming::{Inherited, Resumed};
use super::tokens::ready_tables;
use crate::options::TrainOptions;
use crate::runner::context::Context;
use crate::runner::data_files::note_passed_over;
use crate::runner::data_sources::{self, Wanted};
use crate::runner::evaluate::AccuracyChoice;
use crate::runner::inputs::Inputs;
use crate::runner::model::ResolvedModel;
use crate::{Curriculum, DataFiles, Dataset, Error, Settings, adopt_adapters};

/// What a run reads.
pub struct Sources {
    /// The job, as the options give it.
    job: Job,
    pub model: ResolvedModel,
    pub files: DataFiles,
    /// The files of both, which the output must not replace.
    pub inputs: Inputs,
}

impl Sources {
    pub fn find(options: &TrainOptions, context: &Context<'_>) -> Result<Self, Error> {
        let mut job = only_job(options)?;
        job.threads = context.memory.threads;
        job.on_gpu = context.gpu.is_some();
        job.eval_precision = options.eval_precision.unwrap_or(job.eval_precision);
        let files = data_files(options, context)?;
        let model = ResolvedModel::resolve(&options.model_options(), context)?;
        let inputs = folder::model_inputs(options, &model)?.with_files(&files.training).with_files(&files.evaluation);
        Ok(Self { job, model, files, inputs })
    }
}

fn only_job(options: &TrainOptions) -> Result<Job, Error> {
    let mut jobs = options.job.jobs();
    match (jobs.next(), jobs.next()) {
        (Some(job), None) => Ok(job),
        _ => Err(Error::Usage(message!(
            "train takes one {}, {} and {}. Compare lists with tightfit plan",
            Setting::named("rank"),
            Setting::named("seq_len"),
            Setting::named("micro_batch")
        ))),
    }
}

/// The files to train on and to evaluate on. The options come before what a folder sets aside.
fn data_files(options: &TrainOptions, context: &Context<'_>) -> Result<DataFiles, Error> {
    data_sources::require_used(&options.reading, &options.data, &options.eval_data)?;
    let has_own_evaluation = !options.eval_data.is_empty() || options.eval_split.is_some();
    let wanted = if has_own_evaluation { Wanted::Training } else { Wanted::TrainingAndValidation };
    let mut files = data_sources::find(&options.data, &options.reading, wanted, context)?;
    if !options.eval_data.is_empty() {
        let named = data_sources::find(&options.eval_data, &options.reading, Wanted::EvaluationOfTraining, context)?;
        files.evaluation = named.to_evaluate().into();
        note_passed_over(&named, &[&files.training, &files.evaluation], "eval_data", context);
    } else if options.eval_split.is_some() {
        files.evaluation.clear();
    }
    note_passed_over(&files, &[&files.training, &files.evaluation], "data", context);

    if files.evaluation.is_empty() {
        let eval_data = Setting::named("eval_data");
        if options.eval_rows.is_some() {
            return Err(Error::Usage(message!("{} needs {}", Setting::named("eval_rows"), eval_data)));
        }
        let needing = [
            ("eval_every", options.saving.eval_every.is_some()),
            ("predictions", options.predictions.is_some()),
            ("answer_pattern", options.answers.answer_pattern.is_some()),
            ("max_tokens", options.answers.max_tokens.is_some()),
        ];
        if let Some((name, _)) = needing.into_iter().find(|&(_, is_set)| is_set && options.eval_split.is_none()) {
            return Err(Error::Usage(message!(
                "{} needs {} or {}",
                Setting::named(name),
                eval_data,
                Setting::named("eval_split")
            )));
        }
    }
    Ok(files)
}

/// A run whose data has been tokenized.
pub struct Setup<'a> {
    pub options: &'a TrainOptions,
    pub context: &'a Context<'a>,
    pub model: ResolvedModel,
    pub files: DataFiles,
    pub inputs: Inputs,
    /// The job before planning, which may still leave choices open.
    pub job: Job,
    pub settings: Settings,
    pub inherited: Inherited,
    pub prepared: Prepared,
}

impl<'a> Setup<'a> {
    pub fn new(
        options: &'a TrainOptions,
        mut sources: Sources,
        resumed: Option<&Resumed>,
        context: &'a Context<'a>,
    ) -> Result<Self, Error> {
        let mut job = sources.job.clone();
        if let Some(adapter) = &sources.model.adapter {
            continue_adapter(&mut job, adapter, options, &sources.model)?;
        }
        if let Some(resumed) = resumed {
            resumed.keep_base(&mut job);
            resumed.keep_precisions(&mut job, options, context);
        }
        follow_leaders_precision(&mut job, context)?;
        let settings = options.settings.settings(&sources.model.architecture, job.method, None);
        ready_tables(&mut sources.model, &job)?;
        context.require_precisions(&job)?;
        settings.validate()?;
        if job.method == Method::Full && settings.lora_plus != 1.0 {
            let full = Setting::with_value("method", Method::Full);
            return Err(Error::Usage(message!(
                "{} applies to adapters, and {} has none",
                Setting::named("lora_plus"),
                full
            )));
        }

        let inherited = resumed.map(|resumed| resumed.inherited.clone()).unwrap_or_default();
        let prepared = prepare(options, &sources, &inherited, settings.seed, context)?;
        job.seq_len = prepared.seq_len();
        job.objective = prepared.objective;
        // The rows may have decided the objective, and with it the default rate.
        let settings = options.settings.settings(
            &sources.model.architecture,
            job.method,
            options.job.loss.settings(job.objective, None)?,
        );
        let Sources { model, files, inputs, .. } = sources;
        let mut setup = Self { options, context, model, files, inputs, job, settings, inherited, prepared };
        setup.train_tokens([setup.prepared.new_tokens.as_slice(), &setup.inherited.trained_tokens].concat())?;
        setup.require_stops_in_rows()?;
        Ok(setup)
    }

    pub fn evaluation_data(&self) -> Option<&Dataset> {
        self.prepared.evaluation.as_ref().map(|evaluation| &evaluation.data)
    }

    pub fn is_evaluated_on_training_rows(&self) -> bool {
        self.prepared.evaluation.as_ref().is_some_and(|evaluation| evaluation.is_training_data)
    }

    pub fn accuracy_choice(&self) -> Result<AccuracyChoice<'_>, Error> {
        let Some(evaluation) = &self.prepared.evaluation else { return Ok(AccuracyChoice::default()) };
        let Some(vocabulary) = &evaluation.vocabulary else {
            return Ok(AccuracyChoice { test: None, reason: evaluation.no_accuracy_reason });
        };
        AccuracyChoice::new(&evaluation.data, Some(&self.prepared.data), Some(vocabulary), self.options.judging()?)
    }

    pub fn curriculum<'s>(&'s self, accuracy: &'s AccuracyChoice<'s>) -> Result<Curriculum<'s>, Error> {
        let prepared = &self.prepared;
        let mut curriculum =
            Curriculum::new(&prepared.data, self.evaluation_data(), self.settings, self.job.batch_size())?
                .with_accuracy_test(accuracy.test.as_ref())
                .with_reading(&prepared.reading)
                .with_prompting(&prepared.prompting)
                .with_stop(self.context.stop);
        if let Some(adapter) = &self.model.adapter {
            curriculum = curriculum.with_starting_adapter(adapter);
        }
        match self.context.group.peers() {
            Some(peers) => curriculum.with_peers(peers),
            None => Ok(curriculum),
        }
    }

    /// Downloads the base if need be, and readies its tables for the job. For full fine-tuning, it also checks that a copy can be written to `folder`.
    pub fn fetch_base(&mut self, folder: &Path) -> Result<Checkpoint, Error> {
        let checkpoint = self.with_trained_tables(self.model.source.whole_checkpoint()?)?;
        if self.job.method == Method::Full {
            CheckpointWriter::check_destination(&checkpoint, folder)?;
        }
        Ok(checkpoint)
    }
}

/// The processes of one run may have different kinds of CPU. Where the choice is open, they take the leader's.
fn follow_leaders_precision(job: &mut Job, context: &Context<'_>) -> Result<(), Error> {
    let (own, _) = job.automatic_precision();
    let leaders = context.group.broadcast(own)?;
    for precision in [&mut job.precision, &mut job.eval_precision] {
        if *precision == Precision::Auto && leaders != own {
            *precision = leaders;
        }
    }
    Ok(())
}

/// Gives `job` what an adapter that is trained further decides.
fn continue_adapter(job: &mut Job, adapter: &Path, options: &TrainOptions, model: &ResolvedModel) -> Result<(), Error> {
    if let Some(name) = options.job.shaping_option() {
        let adapter = adapter.display();
        return Err(Error::Usage(message!("{} is for new adapters, and {adapter} has its own", Setting::named(name))));
    }
    if matches!(job.method, Method::Auto | Method::Qlora | Method::Dora) {
        job.quantization = model.quantization(job.quantization)?;
    }
    adopt_adapters(job, adapter, &model.architecture)?;
    job.dropout = options.job.dropout.unwrap_or(job.dropout);
    Ok(())
}
