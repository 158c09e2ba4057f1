//! A run's folder, and what an earlier run left in it.

use std::fs;
use std::path::Path;

use tightfit_model::internal::CONFIG_FILE;
use tightfit_planner::internal::message;
use tightfit_planner::{Method, Setting};

use super::{card, curve, metrics_log};
use crate::options::{TrainOptions, saved};
use crate::runner::context::Context;
use crate::runner::destination::{OutputFolder, check_file_named};
use crate::runner::evaluate::FIRST_RELEASES_ROWS;
use crate::runner::inputs::{Inputs, is_same_file};
use crate::runner::model::ResolvedModel;
use crate::runner::process_group::ProcessGroup;
use crate::runner::row_file::RowFormat;
use crate::{Error, HeldOutRows, SavedRun};

/// A second name for the checkpoint before the latest, until the latest one's weights have given a sound loss.
pub const PREVIOUS_CHECKPOINT: &str = ".previous-checkpoint";
/// The files that describe a run, and would be taken for the next run's.
const FILES_OF_ONE_RUN: [&str; 4] = [curve::FILE, SavedRun::FILE, HeldOutRows::FILE, FIRST_RELEASES_ROWS];

/// The base's files and a starting adapter's. An adapter that is this run's own output is no input once it resumes.
pub fn model_inputs(options: &TrainOptions, model: &ResolvedModel) -> Result<Inputs, Error> {
    if let (Some(adapter), Some(out)) = (&model.adapter, &options.out)
        && options.saving.resume
        && is_same_file(adapter, out)
        && out.join(SavedRun::FILE).exists()
    {
        return Ok(Inputs::default().with_model(model.source.path()?));
    }
    model.inputs()
}

/// Takes the output folder, unless something in it would be lost. Only the leader has the real one.
pub fn claim(options: &TrainOptions, inputs: &Inputs, group: ProcessGroup<'_>) -> Result<OutputFolder, Error> {
    let path = match &options.out {
        Some(path) if group.is_leader() => path,
        _ => return OutputFolder::temporary(),
    };
    for name in [curve::FILE, HeldOutRows::FILE, metrics_log::FILE, card::FILE, saved::FILE] {
        inputs.protect(&path.join(name))?;
    }
    let name = path.display();
    let has = |file| path.join(file).exists();
    let has_checkpoint = has(SavedRun::FILE);
    // The user's own settings may have been there before the run, but they alone do not make a folder a run's.
    let has_begun = saved::is_ours(path) || has(saved::FILE) && has(metrics_log::FILE);
    // The curve is written last, and so marks a run that left its output.
    let has_ended = has_begun && has(curve::FILE);

    if !options.overwrite && has_checkpoint && !options.saving.resume {
        return Err(Error::Output(message!(
            "{name} holds a run already. Pass {} to go on with it, or {} to start afresh",
            Setting::named("resume"),
            Setting::named("overwrite")
        )));
    }
    if !options.overwrite && !has_checkpoint && has_ended {
        return Err(Error::Output(message!(
            "{name} holds a run's result, and no checkpoint to go on from. Pass {} to start afresh, or choose another {}",
            Setting::named("overwrite"),
            Setting::named("out")
        )));
    }

    let has_only_settings = reads_settings_from(options, path) && path.read_dir().is_ok_and(|files| files.count() == 1);
    let resumes = options.saving.resume && (has_checkpoint || has_begun);
    let folder = OutputFolder::claim(path, options.overwrite || has_only_settings || resumes, inputs)?;
    if options.job.method != Method::Full && has(CONFIG_FILE) {
        return Err(Error::Output(message!(
            "{name} holds a whole model, which would be loaded instead of the adapter. Choose another {}",
            Setting::named("out")
        )));
    }
    if let Some(predictions) = &options.predictions {
        RowFormat::of(predictions)?;
        let own_files =
            [metrics_log::FILE, HeldOutRows::FILE, saved::FILE, card::FILE, curve::FILE].map(|name| path.join(name));
        if Inputs::default().with_model(path).with_files(&own_files).protect(predictions).is_err() {
            return Err(Error::Output(message!(
                "the run writes {} itself. Choose another {}",
                predictions.display().to_string(),
                Setting::named("predictions")
            )));
        }
        check_file_named("predictions", predictions, options.overwrite || options.saving.resume && has_begun, inputs)?;
    }
    Ok(folder)
}

fn reads_settings_from(options: &TrainOptions, folder: &Path) -> bool {
    options.config.as_ref().is_some_and(|config| is_same_file(config, &folder.join(saved::FILE)))
}

/// Whether the run may write its settings. It never replaces the file that it read them from, and replaces another of
/// the user's only if it is told to overwrite.
pub fn may_write_settings(options: &TrainOptions, folder: &Path) -> bool {
    let is_free = !folder.join(saved::FILE).exists() || saved::is_ours(folder) || options.overwrite;
    is_free && !reads_settings_from(options, folder)
}

/// Removes what describes an earlier run, unless this one reads it. Its result stays until there is a new one.
pub fn start_afresh(folder: &Path, inputs: &Inputs) -> Result<(), Error> {
    forget_previous_checkpoint(folder);
    for name in FILES_OF_ONE_RUN {
        let path = folder.join(name);
        if path.exists() && inputs.protect(&path).is_ok() {
            fs::remove_file(path).map_err(|cause| {
                Error::Output(format!("cannot start afresh in {}: {cause}", folder.display()).into())
            })?;
        }
    }
    Ok(())
}

/// The first release's copy of the held-out rows may be the user's only one, so it stays.
pub fn warn_of_copied_rows(folder: &Path, context: &Context<'_>) {
    let path = folder.join(FIRST_RELEASES_ROWS);
    if path.exists() {
        context.warn(format!("{} holds rows of your data. Delete it before you share the folder", path.display()));
    }
}

/// Keeps the checkpoint under a second name before it is replaced, unless an earlier one is kept already.
pub fn keep_previous_checkpoint(folder: &Path) {
    // This fails, as it should, if there is no checkpoint yet or the name is taken.
    let _ = fs::hard_link(folder.join(SavedRun::FILE), folder.join(PREVIOUS_CHECKPOINT));
}

/// Drops the kept checkpoint, if there is one.
pub fn forget_previous_checkpoint(folder: &Path) {
    let _ = fs::remove_file(folder.join(PREVIOUS_CHECKPOINT));
}

/// Makes the kept checkpoint the latest again, if there is one.
pub fn restore_previous_checkpoint(folder: &Path) {
    let _ = fs::rename(folder.join(PREVIOUS_CHECKPOINT), folder.join(SavedRun::FILE));
    // Renaming does nothing if both are names of one file.
    forget_previous_checkpoint(folder);
}
