//! Going on from a checkpoint: what the run keeps, and what no longer holds.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tightfit_planner::{Job, Method};
use tightfit_trainer::{Dataset, Prompting, SavedRun, Trainer};
use toml::Table;

use super::first_release::{has_same_source, start_time};
use super::run::{Marks, Notes, evaluate};
use super::team::Team;

/// One set of rows gives one loss within this share, on any instruction set.
const SAME_LOSS: f64 = 1e-4;

pub struct Resumed {
    pub saved: SavedRun,
    pub notes: Notes,
    /// How it made its prompts.
    pub prompting: Prompting,
}

impl Resumed {
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let Some(saved) = SavedRun::open(folder)? else { return Ok(None) };
        let mut notes: Notes = serde_json::from_value(saved.notes().clone())
            .with_context(|| format!("{} is damaged", folder.join(SavedRun::FILE).display()))?;
        notes.has_first_defaults |= saved.is_version_1();
        let prompting = match saved.is_version_1() {
            true => Prompting::of_first_release(start_time(folder)),
            false => saved.prompting().cloned().unwrap_or_default(),
        };
        Ok(Some(Self { saved, notes, prompting }))
    }

    /// The job with the base that the saved run chose, whatever the budget would choose now.
    pub fn job(&self, mut job: Job) -> Job {
        let saved = self.saved.job();
        if job.method == Method::Auto && job.quantization.quant.is_none() && saved.method != Method::Full {
            job.quantization.quant = saved.quantization.quant;
        }
        job
    }

    /// The first release misread some files, such as those with a `history`. Its run goes on with the right rows if
    /// the file and the options are what they were. `given` are the options now, and `files` the training data.
    pub fn accept_corrected_rows(
        &mut self,
        folder: &Path,
        given: &Table,
        files: &[PathBuf],
        data: &Dataset,
        team: Team<'_>,
    ) -> Result<()> {
        if self.saved.is_version_1()
            && team.leaders(&has_same_source(folder, given, files))?
            && self.saved.adopt_data(data)
        {
            note!("An earlier release misread the data. The remaining steps train on its rows as they are meant");
            // Any evaluation rows were misread too, so the best loss so far cannot be compared with those to come.
            self.notes.best = None;
        }
        Ok(())
    }

    /// Keeps the saved evaluations only if they are of `rows`. `trainer` still has the weights that the run began with.
    pub fn reconcile_evaluations(
        &mut self,
        rows: Option<&Dataset>,
        keeps_best: bool,
        trainer: &mut Trainer<'_>,
        team: Team<'_>,
    ) -> Result<()> {
        let notes = &mut self.notes;
        if !keeps_best {
            notes.best = None;
        }
        let fingerprint = rows.map(Dataset::fingerprint);
        let is_unknown = notes.evaluation_data.is_none() && notes.before.is_some();
        if notes.evaluation_data == fingerprint && !is_unknown {
            return Ok(());
        }
        let before = evaluate(trainer, rows.map_or(0, Dataset::rows), team)?;
        // The first release kept no fingerprint of these rows, but their loss at the start tells them from others.
        let loss = |marks: &Option<Marks>| marks.as_ref().and_then(|marks| marks.loss).unwrap_or(f64::NAN);
        let is_same = is_unknown && (loss(&before) / loss(&notes.before) - 1.0).abs() <= SAME_LOSS;
        notes.evaluation_data = fingerprint;
        if is_same {
            return Ok(());
        }
        ensure!(
            notes.best.is_none(),
            "the run cannot go on with --keep-best, as the evaluation data has changed, and its losses cannot be \
             compared with that of the best output so far. Undo that, or leave out --keep-best"
        );
        notes.before = before;
        notes.evaluations_after_step = Some(self.saved.steps_done());
        Ok(())
    }
}
