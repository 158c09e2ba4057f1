//! A run's folder, and what an earlier run left in it.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tightfit_model::CONFIG_FILE;
use tightfit_trainer::SavedRun;

use super::run;
use super::team::Team;
use crate::args::{TrainOptions, config};
use crate::output::OutputFolder;

/// Is written last, and so marks a run that left its output.
pub const CURVE_FILE: &str = "loss.svg";

/// A dry run has no folder, and only the leader has the real one.
pub fn claim(options: &TrainOptions, is_full: bool, team: Team<'_>) -> Result<Option<OutputFolder>> {
    let Some(path) = options.out.as_ref().filter(|_| !options.dry_run) else { return Ok(None) };
    if !team.leads() {
        return OutputFolder::temporary().map(Some);
    }
    let (has, name) = (|file| path.join(file).exists(), path.display());
    if !options.overwrite && has(SavedRun::FILE) {
        let advice = "Pass --resume to go on with it, or --overwrite to start afresh";
        ensure!(options.saving.resume, "{name} holds a run already. {advice}");
    } else if !options.overwrite && has(config::FILE) {
        let advice = "Pass --overwrite to start afresh, or choose another --out";
        ensure!(!has(CURVE_FILE), "{name} holds a run's result, and no checkpoint to go on from. {advice}");
    }
    let may_be_used = options.overwrite || options.saving.resume && (has(SavedRun::FILE) || has(config::FILE));
    let folder = OutputFolder::claim(path, may_be_used, &Default::default())?;
    ensure!(
        is_full || !has(CONFIG_FILE),
        "{name} holds a whole model, which would be loaded instead of the adapter. Choose another --out"
    );
    Ok(Some(folder))
}

/// Removes what describes an earlier run, unless this one reads it. Its result stays until there is a new one.
pub fn start_afresh(folder: &Path, options: &TrainOptions) -> Result<()> {
    let inputs = options.data.iter().chain(&options.eval_data);
    let inputs: Vec<_> = inputs.filter_map(|path| path.canonicalize().ok()).collect();
    run::forget_previous(folder);
    for name in [CURVE_FILE, SavedRun::FILE, "eval-split.json", "eval-split.jsonl"] {
        let path = folder.join(name);
        if path.canonicalize().is_ok_and(|path| !inputs.contains(&path)) {
            std::fs::remove_file(path).with_context(|| format!("cannot start afresh in {}", folder.display()))?;
        }
    }
    Ok(())
}
