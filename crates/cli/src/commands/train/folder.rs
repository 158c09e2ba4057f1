//! A run's folder, and what an earlier run left in it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tightfit_model::CONFIG_FILE;
use tightfit_trainer::{HeldOutRows, SavedRun};

use super::team::Team;
use super::{card, journal, run};
use crate::args::{TrainOptions, saved_config};
use crate::commands::eval::FIRST_RELEASES_ROWS;
use crate::inputs::{Inputs, is_same_file};
use crate::output::OutputFolder;
use crate::subject::Subject;

/// Is written last, and so marks a run that left its output.
pub const CURVE_FILE: &str = "loss.svg";
/// What describes a run, and would be taken for the next one's.
const OF_ONE_RUN: [&str; 4] = [CURVE_FILE, SavedRun::FILE, HeldOutRows::FILE, FIRST_RELEASES_ROWS];

/// The base's files and a starting adapter's. An adapter that is this run's own output is no input once it resumes.
pub fn model_inputs(options: &TrainOptions, subject: &Subject) -> Result<Inputs> {
    if let (Some(adapter), Some(out)) = (&subject.adapter, &options.out)
        && options.saving.resume
        && is_same_file(adapter, out)
        && out.join(SavedRun::FILE).exists()
    {
        return Ok(Inputs::default().with_model(subject.source.folder()?));
    }
    subject.inputs()
}

/// They may be the user's only copy, so they stay.
pub fn note_copied_rows(folder: &Path) {
    let path = folder.join(FIRST_RELEASES_ROWS);
    if path.exists() {
        note!("warning: {} holds rows of your data. Delete it before you share the folder", path.display());
    }
}

/// A dry run has no folder, and only the leader has the real one.
pub fn claim(options: &TrainOptions, is_full: bool, inputs: &Inputs, team: Team<'_>) -> Result<Option<OutputFolder>> {
    let Some(path) = options.out.as_ref().filter(|_| !options.dry_run) else { return Ok(None) };
    if !team.leads() {
        return OutputFolder::temporary().map(Some);
    }
    for name in [CURVE_FILE, HeldOutRows::FILE, journal::FILE, card::FILE, saved_config::FILE] {
        inputs.protect(&path.join(name))?;
    }
    let has = |file| path.join(file).exists();
    let name = path.display();
    // The user's own settings may have been there before the run, but they alone do not make a folder a run's.
    let has_begun = saved_config::is_ours(path) || has(saved_config::FILE) && has(journal::FILE);
    if !options.overwrite && has(SavedRun::FILE) {
        let advice = "Pass --resume to go on with it, or --overwrite to start afresh";
        ensure!(options.saving.resume, "{name} holds a run already. {advice}");
    } else if !options.overwrite && has_begun {
        let advice = "Pass --overwrite to start afresh, or choose another --out";
        ensure!(!has(CURVE_FILE), "{name} holds a run's result, and no checkpoint to go on from. {advice}");
    }
    let has_only_settings = reads_settings_from(options, path) && path.read_dir().is_ok_and(|files| files.count() == 1);
    let may_be_used =
        options.overwrite || has_only_settings || options.saving.resume && (has(SavedRun::FILE) || has_begun);
    let folder = OutputFolder::claim(path, may_be_used, inputs)?;
    ensure!(
        is_full || !has(CONFIG_FILE),
        "{name} holds a whole model, which would be loaded instead of the adapter. Choose another --out"
    );
    Ok(Some(folder))
}

fn reads_settings_from(options: &TrainOptions, folder: &Path) -> bool {
    options.config.as_ref().is_some_and(|config| is_same_file(config, &folder.join(saved_config::FILE)))
}

/// Whether the run may write its settings: not over its own `--config`, nor over the user's without `--overwrite`.
pub fn may_write_settings(options: &TrainOptions, folder: &Path) -> bool {
    let is_free = !folder.join(saved_config::FILE).exists() || saved_config::is_ours(folder) || options.overwrite;
    is_free && !reads_settings_from(options, folder)
}

/// Removes what describes an earlier run, unless this one reads it. Its result stays until there is a new one.
pub fn start_afresh(folder: &Path, inputs: &Inputs) -> Result<()> {
    run::forget_previous(folder);
    for path in OF_ONE_RUN.map(|name| folder.join(name)) {
        if path.exists() && inputs.protect(&path).is_ok() {
            std::fs::remove_file(path).with_context(|| format!("cannot start afresh in {}", folder.display()))?;
        }
    }
    Ok(())
}
