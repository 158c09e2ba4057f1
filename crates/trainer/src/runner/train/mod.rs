//! A training run, from its options to its output.
//!
//! [`train`] gives the order of the stages, and each has a file of its own.

mod card;
mod curve;
mod divergence;
mod estimate;
mod evaluating;
mod first_release;
mod folder;
mod follower;
mod metrics_log;
mod outcome;
mod planning;
mod prepare;
mod resuming;
mod room;
mod run;
mod saving;
mod setup;
mod stopping;
mod tokens;

use std::path::Path;
use std::time::Instant;

use tightfit_model::internal::ReadingProgress;
use tightfit_planner::Workload;

use super::Event;
use super::context::Context;
use super::disk::Volume;
use super::process_group::PeerMessage;
use crate::options::TrainOptions;
use crate::{Error, Trainer};
use resuming::Resumed;
use run::{Run, RunState};
use setup::{Setup, Sources};

pub use outcome::{DryRun, TrainOutcome};
pub use planning::TrainingPlan;

const NO_ROOM_FOR_ANSWERS: &str = "answering the longest evaluation row needs more memory than the run may use";

pub fn train(options: &TrainOptions, context: &Context<'_>) -> Result<TrainOutcome, Error> {
    let started = Instant::now();

    // Find the inputs, take the output folder, and see whether a run there goes on.
    let sources = Sources::find(options, context)?;
    let out = folder::claim(options, &sources.inputs, context.group)?;
    let folder = out.path();
    let mut resumed = Resumed::open(options, folder, context.group)?;

    // Tokenize the data, and refuse what will not work before any weight is downloaded.
    let mut setup = Setup::new(options, sources, resumed.as_ref(), context)?;
    setup.plan(&setup.model.architecture, &setup.curriculum(&setup.accuracy_choice()?)?, &Volume::of(folder))?;
    context.check_stop()?;

    // Plan again for the weights as they turn out to be stored, and check them.
    let checkpoint = setup.fetch_base(folder)?;
    let accuracy = setup.accuracy_choice()?;
    let curriculum = setup.curriculum(&accuracy)?;
    let plan = setup.plan(checkpoint.architecture(), &curriculum, &Volume::of(folder))?;
    setup.model.require_same_base(&checkpoint, context)?;
    let listener = context.reading_listener();
    let progress = ReadingProgress::new(&listener);
    if let Some(resumed) = &mut resumed {
        resumed.accept_corrected_rows(&setup, folder)?;
        checkpoint.weights_fingerprint_with_progress(progress)?;
        resumed.saved.check(&plan.memory.plan.job, &checkpoint, &curriculum)?;
    }
    context.report(Event::Planned(plan.clone().into()));
    let mut no_accuracy_reason = accuracy.reason.map(|reason| reason.to_string());
    if curriculum.generation().is_some() && plan.memory.plan.generation_shape.is_none() {
        context.warn(format!("accuracy is not measured, as {NO_ROOM_FOR_ANSWERS}"));
        no_accuracy_reason = Some(NO_ROOM_FOR_ANSWERS.into());
    }

    // Hash and load the weights, and read any state that was saved. The checkpoint keeps its hashes for the trainer.
    checkpoint.weights_fingerprint_with_progress(progress)?;
    let loading = curriculum.with_loading_progress(progress);
    let mut trainer = Trainer::on(context.take_gpu(), &checkpoint, &plan.memory.plan, loading, folder)?;
    if !context.group.is_leader() {
        trainer.forgo_evaluation();
    }
    // Up to here, a stop leaves an earlier run in the folder as it was.
    context.check_stop()?;
    let state = match resumed {
        Some(resumed) => resumed.restore(&mut trainer, &setup, folder)?,
        None => {
            folder::start_afresh(folder, &setup.inputs)?;
            RunState::new(setup.evaluation_data())
        }
    };
    if !context.group.is_leader() {
        // A follower's folder was only for its copy of the checkpoint.
        drop(out);
        follower::follow(&mut trainer, context)?;
        return Ok(TrainOutcome::new(&setup, plan, &mut trainer));
    }

    // Take the steps, and write the output and the reports.
    let mut run = Run::start(trainer, &setup, &plan, state, folder)?;
    let after = run.train_to_end()?;
    run.write_reports(&plan, after.as_ref())?;
    // The output is whole, whatever has become of the other processes.
    let _ = context.group.exchange(PeerMessage::Done);
    Ok(TrainOutcome::of_leader(run, plan, after, no_accuracy_reason, started))
}

pub fn dry_run(options: &TrainOptions, context: &Context<'_>) -> Result<DryRun, Error> {
    let sources = Sources::find(options, context)?;
    // Sending a checkpoint to other processes would write files.
    let resumed = match &options.out {
        Some(folder) if context.group.count() == 1 => Resumed::open(options, folder, context.group)?,
        _ => None,
    };
    let mut setup = Setup::new(options, sources, resumed.as_ref(), context)?;
    if let Some(checkpoint) = setup.model.source.local_checkpoint()? {
        setup.with_trained_tables(checkpoint)?;
    }
    let accuracy = setup.accuracy_choice()?;
    let curriculum = setup.curriculum(&accuracy)?;
    let volume = Volume::of(options.out.as_deref().unwrap_or(Path::new(".")));
    let plan = setup.plan(&setup.model.architecture, &curriculum, &volume)?;
    estimate::estimate(&setup, plan, &curriculum, &volume)
}
