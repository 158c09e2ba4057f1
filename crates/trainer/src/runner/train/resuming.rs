//! Going on from a checkpoint: what the run keeps, and what no longer holds.

use std::path::Path;

use tightfit_planner::internal::message;
use tightfit_planner::{Job, Method, Precision, Setting};

use super::evaluating::{evaluate, row_progress};
use super::run::RunState;
use super::setup::Setup;
use super::{first_release, folder};
use crate::options::TrainOptions;
use crate::runner::context::Context;
use crate::runner::process_group::ProcessGroup;
use crate::runner::{Activity, Metrics};
use crate::units::count;
use crate::{Dataset, Error, Prompting, SavedRun, Trainer};

/// One set of rows gives one loss within this share, on any instruction set.
const SAME_LOSS: f64 = 1e-4;

/// What a run that goes on takes from its checkpoint, where the options leave it open. A new run has the default.
#[derive(Clone, Default)]
pub struct Inherited {
    /// Whether there is a checkpoint at all.
    pub has_begun: bool,
    /// How conversations became prompts.
    pub prompting: Option<Prompting>,
    pub micro_batch: Option<usize>,
    /// The tokens whose rows it trains.
    pub trained_tokens: Vec<u32>,
    /// Whether every row has run the prefix that all rows share.
    pub repeats_prefix: bool,
    /// Whether each prompt decides its own side of any split.
    pub has_stable_split: bool,
    /// Whether its objective is the supervised one.
    pub is_supervised: bool,
    /// The length that rows are cut to, if they are even when the options give none.
    pub seq_len: Option<usize>,
    /// Whether a file that is not UTF-8 is read in an encoding that is guessed, rather than refused.
    pub guesses_encoding: bool,
    /// Whether evaluation rows that are training rows too are counted, rather than left out.
    pub evaluates_training_rows: bool,
}

/// The checkpoint that a run goes on from.
pub struct Resumed {
    pub saved: SavedRun,
    pub inherited: Inherited,
    state: RunState,
}

impl Resumed {
    /// The checkpoint in `folder`, if the options say to resume and there is one. The followers get the leader's.
    pub fn open(options: &TrainOptions, folder: &Path, group: ProcessGroup<'_>) -> Result<Option<Self>, Error> {
        let path = folder.join(SavedRun::FILE);
        let resumes = options.saving.resume || !group.is_leader();
        group.broadcast_file(&path, resumes)?;
        if !resumes {
            return Ok(None);
        }
        let Some(saved) = SavedRun::open(folder)? else { return Ok(None) };
        let mut state: RunState = serde_json::from_value(saved.notes().clone())
            .map_err(|cause| Error::Resume(format!("{} is damaged: {cause}", path.display()).into()))?;
        let mut inherited = Inherited {
            has_begun: true,
            prompting: Some(saved.prompting().cloned().unwrap_or_default()),
            micro_batch: saved.job().micro_batch,
            trained_tokens: saved.job().trained_tokens.clone(),
            repeats_prefix: state.repeats_prefix,
            has_stable_split: state.has_stable_split,
            is_supervised: saved.job().objective.is_supervised(),
            ..Inherited::default()
        };
        first_release::migrate(&saved, folder, &mut state, &mut inherited);
        Ok(Some(Self { saved, inherited, state }))
    }

    /// Gives `job` the base that the saved run chose, whatever the budget would choose now.
    pub fn keep_base(&self, job: &mut Job) {
        let saved = self.saved.job();
        if job.method == Method::Auto && job.quantization.quant.is_none() && saved.method != Method::Full {
            job.quantization.quant = saved.quantization.quant;
        }
    }

    /// Gives `job` the precisions of the saved run, unless the options name others or this device lacks them.
    pub fn keep_precisions(&self, job: &mut Job, options: &TrainOptions, context: &Context<'_>) {
        let saved = self.saved.job();
        if job.precision == Precision::Auto && context.has(saved.precision) {
            job.precision = saved.precision;
        } else if job.precision == Precision::Auto {
            let (own, _) = job.automatic_precision();
            context
                .note(format!("The run began in {}, which this device lacks, and goes on in {own}", saved.precision));
        }
        if matches!(options.eval_precision, None | Some(Precision::Auto)) && context.has(saved.eval_precision) {
            job.eval_precision = saved.eval_precision;
        }
    }

    /// The first release misread some files, such as those with a `history`. Its run goes on with the right rows if
    /// the file and the options are what they were.
    pub fn accept_corrected_rows(&mut self, setup: &Setup<'_>, folder: &Path) -> Result<(), Error> {
        if !self.saved.is_version_1() {
            return Ok(());
        }
        let context = setup.context;
        let has_same_source = first_release::has_same_source(folder, setup.options, &setup.files.training);
        if context.group.broadcast(has_same_source)? && self.saved.adopt_data(&setup.prepared.data) {
            context
                .note("An earlier release misread the data. The remaining steps train on its rows as they are meant");
            // Any evaluation rows were misread too, so the best loss so far cannot be compared with those to come.
            self.state.best = None;
        }
        Ok(())
    }

    /// Reads the checkpoint into `trainer`, which has the weights that the run began with. Returns the rest of its state.
    pub fn restore(mut self, trainer: &mut Trainer<'_>, setup: &Setup<'_>, folder: &Path) -> Result<RunState, Error> {
        let context = setup.context;
        trainer.restore_reference(&self.saved)?;
        if context.group.is_leader() {
            self.reconcile_evaluations(trainer, setup)?;
            trainer.prepare_evaluation(&mut row_progress(setup, Activity::ScoringReference))?;
        }
        trainer.resume(&self.saved)?;
        let change = if *self.saved.settings() == setup.settings { "" } else { ", with another rate or length" };
        context.note(format!("Going on after step {}{change}", count(self.saved.steps_done())));
        folder::warn_of_copied_rows(folder, context);
        Ok(self.state)
    }

    /// Keeps the saved evaluations only if they are of the rows that the run is evaluated on now.
    fn reconcile_evaluations(&mut self, trainer: &mut Trainer<'_>, setup: &Setup<'_>) -> Result<(), Error> {
        let state = &mut self.state;
        if !setup.options.saving.keep_best {
            state.best = None;
        }
        let fingerprint = setup.evaluation_data().map(Dataset::fingerprint);
        let are_rows_unknown = state.evaluation_data.is_none() && state.before.is_some();
        if state.evaluation_data == fingerprint && !are_rows_unknown {
            return Ok(());
        }
        state.evaluation_data = fingerprint;

        // The first release kept no fingerprint of these rows, but their loss at the start tells them from others.
        let before = evaluate(trainer, setup)?.map(|(metrics, _)| metrics);
        let loss = |metrics: &Option<Metrics>| metrics.as_ref().and_then(|metrics| metrics.loss).unwrap_or(f64::NAN);
        if are_rows_unknown && (loss(&before) / loss(&state.before) - 1.0).abs() <= SAME_LOSS {
            return Ok(());
        }
        if state.best.is_some() {
            let keep_best = Setting::named("keep_best");
            return Err(Error::Resume(message!(
                "the run cannot go on with {}, as the evaluation data has changed, and its losses cannot be compared \
                 with that of the best output so far. Undo that, or leave out {}",
                keep_best.clone(),
                keep_best
            )));
        }
        state.before = before;
        state.evaluations_after_step = Some(self.saved.steps_done());
        Ok(())
    }
}
