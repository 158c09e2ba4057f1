//! What the first release's README of `tightfit-trainer` names.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;
use tightfit_trainer::model::Checkpoint;
use tightfit_trainer::planner::{Ceiling, Job, Planner};
use tightfit_trainer::{Curriculum, Dataset, Peers, SavedRun, Settings, Trainer};
use tightfit_transformer::Gradients;

use crate::{MODEL_FOLDER, Result};

/// The tiny model, and enough rows of token ids for four steps.
struct Inputs {
    checkpoint: Checkpoint,
    data: Dataset,
    job: Job,
}

impl Inputs {
    fn new() -> Result<Self> {
        let mut data = Dataset::default();
        for row in 0..16 {
            // Each token is an id, and whether it is a target.
            let is_kept = data.push_row([(3 + row, false), (40 + row, true), (80 + row, true)])?;
            assert!(is_kept);
        }
        Ok(Self { checkpoint: Checkpoint::open(Path::new(MODEL_FOLDER))?, data, job: Job::default() })
    }

    fn curriculum(&self) -> Result<Curriculum<'_>> {
        let settings = Settings::for_model(self.checkpoint.architecture(), self.job.method);
        Ok(Curriculum::new(&self.data, None, settings, self.job.batch_size())?)
    }

    fn trainer<'a>(&'a self, curriculum: Curriculum<'a>) -> Result<Trainer<'a>> {
        let planner = Planner::new(self.checkpoint.architecture(), Ceiling::budget(1 << 30));
        let plan = planner.with_workload(&curriculum).plan(&self.job)?;
        Ok(Trainer::new(&self.checkpoint, &plan, curriculum, Path::new("."))?)
    }
}

fn remaining_losses(trainer: &mut Trainer<'_>) -> Result<Vec<f64>> {
    let mut losses = Vec::new();
    while let Some(step) = trainer.step()? {
        losses.push(step.loss);
    }
    Ok(losses)
}

pub fn changes_gradients() -> Result {
    let inputs = Inputs::new()?;
    let mut trainer = inputs.trainer(inputs.curriculum()?)?;
    let step = trainer.step_with(|gradients: &mut Gradients| {
        for gradient in gradients.tensors_mut() {
            gradient.fill(0.0);
        }
    })?;
    assert_eq!(step.expect("the run has four steps").gradient_norm, 0.0);
    Ok(())
}

pub fn stops_and_resumes() -> Result {
    let inputs = Inputs::new()?;
    let out = Path::new("out");
    std::fs::create_dir(out)?;
    assert!(SavedRun::open(out)?.is_none());

    let mut unbroken = inputs.trainer(inputs.curriculum()?)?;
    unbroken.step()?;
    unbroken.save_run(out, json!({"note": "mine"}))?;
    let expected = remaining_losses(&mut unbroken)?;
    assert_eq!(expected.len(), 3);

    let saved = SavedRun::open(out)?.expect("a run was saved");
    assert_eq!(saved.steps_done(), 1);
    assert_eq!(saved.notes()["note"], "mine");
    let mut resumed = inputs.trainer(inputs.curriculum()?)?;
    resumed.resume(&saved)?;
    assert_eq!(remaining_losses(&mut resumed)?, expected);
    Ok(())
}

/// The first of two processes. The other one adds nothing to any sum.
#[derive(Debug, Default)]
struct FirstOfTwo {
    sums: AtomicUsize,
}

impl Peers for FirstOfTwo {
    fn rank(&self) -> usize {
        0
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, _tensors: &mut [&mut [f32]]) -> std::io::Result<()> {
        self.sums.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

pub fn shares_a_run() -> Result {
    let inputs = Inputs::new()?;
    let peers = FirstOfTwo::default();
    let mut trainer = inputs.trainer(inputs.curriculum()?.with_peers(&peers)?)?;
    let sums_before = peers.sums.load(Ordering::Relaxed);
    assert_eq!(remaining_losses(&mut trainer)?.len(), 4);
    assert!(peers.sums.load(Ordering::Relaxed) >= sums_before + 4);
    Ok(())
}
