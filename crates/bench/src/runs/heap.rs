//! A command's work done again in this process, where the allocator counts it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tightfit_model::Checkpoint;
use tightfit_planner::{Format, Plan, Task};
use tightfit_trainer::{
    AccuracyTest, Curriculum, Dataset, FineTuned, Inference, Reading, Tokenizer, Trainer, load_adapters,
};
use tightfit_transformer::Sampling;

use crate::{CountingAllocator, Usage, synthetic};

/// A run of the command in `folder`.
pub(super) struct Run<'a> {
    pub folder: &'a Path,
    pub arguments: &'a str,
    pub plan: &'a Plan,
    pub result: &'a Value,
}

impl Run<'_> {
    /// The word after the last `flag`.
    fn value(&self, flag: &str) -> Option<&str> {
        self.arguments
            .split(' ')
            .zip(self.arguments.split(' ').skip(1))
            .filter(|(word, _)| *word == flag)
            .last()
            .map(|pair| pair.1)
    }

    fn path(&self, flag: &str) -> Result<PathBuf> {
        self.value(flag).map(|name| self.folder.join(name)).context("every run names its files")
    }

    /// Its usage, and that of one step or token.
    pub fn count(&self, allocator: &CountingAllocator) -> Result<(Usage, Usage)> {
        if self.plan.job.task == Task::Train {
            return self.train(allocator);
        }
        let (step, whole) = allocator.measure(|| self.use_adapter(allocator));
        Ok((whole, step?))
    }

    fn train(&self, allocator: &CountingAllocator) -> Result<(Usage, Usage)> {
        let (model, out, job) = (self.path("train")?, self.path("--out")?, &self.plan.job);
        let tokenizer = Tokenizer::load(&model, synthetic::WORDS)?;
        let mut reading = Reading::new(job.seq_len);
        let data = Dataset::read(&self.path("--data")?, &tokenizer, &reading)?.0;
        reading.max_rows = self.value("--eval-rows").map(str::parse).transpose()?;
        let (held_out, vocabulary) =
            (Dataset::read(&self.path("--eval-data")?, &tokenizer, &reading)?.0, tokenizer.vocabulary());
        let (settings, accuracy_test) = (
            serde_json::from_value(self.result["settings"].clone())?,
            AccuracyTest::new(&held_out, Some(&data), &vocabulary)?,
        );
        let curriculum = Curriculum::new(&data, Some(&held_out), settings, job.batch_size())?
            .with_accuracy_test(accuracy_test.as_ref());

        let (step, whole) = allocator.measure(|| {
            let checkpoint = Checkpoint::open(&model)?;
            let mut trainer = Trainer::new(&checkpoint, self.plan, curriculum, &out)?;
            trainer.step()?;
            let (second, step) = allocator.measure(|| trainer.step());
            second?;
            trainer.evaluate(&mut |_| {})?;
            trainer.accuracy(&mut |_| {})?;
            trainer.save(&out, &model.to_string_lossy())?;
            anyhow::Ok(step)
        });
        Ok((whole, step?))
    }

    fn use_adapter(&self, allocator: &CountingAllocator) -> Result<Usage> {
        let (checkpoint, job) = (Checkpoint::open(&self.folder.join("model"))?, &self.plan.job);
        let architecture = checkpoint.architecture();
        let storage = job.storage(architecture)?;
        let adapters = load_adapters(&self.path("--adapter")?, architecture)?;
        if self.plan.generation_shape.is_none() {
            FineTuned::new(&checkpoint, storage, &adapters).write_merged(
                &self.path("--out")?,
                Format::F32,
                &[],
                &mut || Ok(()),
            )?;
            return Ok(Usage::default());
        }
        let mut inference = Inference::load(&checkpoint, self.plan, adapters, self.folder)?;
        let prompt: Vec<u32> = serde_json::from_value(self.result["prompt_token_ids"].clone())?;
        let mut first_token =
            |prompt: &[u32]| inference.generate(prompt, &Sampling::default(), &mut |_| ControlFlow::Break(()));
        // The first call allocates the memory for generation.
        first_token(&prompt[..1])?;
        let (done, step) = allocator.measure(|| first_token(&prompt));
        Ok(done.map(|()| step)?)
    }
}
