//! A command's work done again in this process, where the allocator counts it.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tightfit_model::Checkpoint;
use tightfit_planner::{Format, Plan, Task};
use tightfit_trainer::internal::{FineTuned, Inference, load_adapters};
use tightfit_trainer::{AccuracyTest, Curriculum, Dataset, Reading, Tokenizer, Trainer};
use tightfit_transformer::Sampling;
use tightfit_transformer::internal::OnePrompt;

use crate::{CountingAllocator, Usage, synthetic};

/// A run that the command has done.
pub(super) struct Run<'a> {
    /// The folder that it ran in.
    pub folder: &'a Path,
    /// Its arguments, separated by spaces.
    pub arguments: &'a str,
    pub plan: &'a Plan,
    /// The JSON that it printed.
    pub result: &'a Value,
}

impl Run<'_> {
    /// The argument that follows `flag`.
    fn value(&self, flag: &str) -> Option<&str> {
        self.arguments.split(' ').skip_while(|word| *word != flag).nth(1)
    }

    /// The path that follows `flag`.
    fn path(&self, flag: &str) -> Result<PathBuf> {
        let name = self.value(flag).with_context(|| format!("the run has no {flag}"))?;
        Ok(self.folder.join(name))
    }

    /// Does the run again. Returns the usage of all of it, and that of one step or one generated token.
    pub fn count(&self, allocator: &CountingAllocator) -> Result<(Usage, Usage)> {
        if self.plan.job.task == Task::Train {
            return self.train(allocator);
        }
        let (step, whole) = allocator.measure(|| self.use_adapter(allocator));
        Ok((whole, step?))
    }

    fn train(&self, allocator: &CountingAllocator) -> Result<(Usage, Usage)> {
        let job = &self.plan.job;
        let model = self.path("train")?;
        let out = self.path("--out")?;
        let tokenizer = Tokenizer::load(&model, synthetic::WORDS)?;
        let mut reading = Reading::new(job.seq_len);
        reading.objective = Some(job.objective);
        let (data, _) = Dataset::read(&self.path("--data")?, &tokenizer, &reading)?;
        reading.max_rows = self.value("--eval-rows").map(str::parse).transpose()?;
        let (held_out, _) = Dataset::read(&self.path("--eval-data")?, &tokenizer, &reading)?;
        let vocabulary = tokenizer.vocabulary();
        let accuracy_test = AccuracyTest::new(&held_out, Some(&data), &vocabulary)?;
        let settings = serde_json::from_value(self.result["settings"].clone())?;
        let curriculum = Curriculum::new(&data, Some(&held_out), settings, job.batch_size())?
            .with_accuracy_test(accuracy_test.as_ref());

        let (step, whole) = allocator.measure(|| {
            let checkpoint = Checkpoint::open(&model)?;
            let changes = job.table_changes(checkpoint.architecture())?;
            let checkpoint = checkpoint.with_tables(&changes)?;
            let mut trainer = Trainer::new(&checkpoint, self.plan, curriculum, &out)?;
            // The first step allocates the memory for all of them.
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

    /// Generates with the adapter or merges it into the model. Returns the usage of one generated token, if any.
    fn use_adapter(&self, allocator: &CountingAllocator) -> Result<Usage> {
        let checkpoint = Checkpoint::open(&self.folder.join("model"))?;
        let architecture = checkpoint.architecture();
        let storage = self.plan.job.storage(architecture)?;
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
        let mut inference = Inference::load(&checkpoint, self.plan, adapters, self.folder, Default::default())?;
        let prompt: Vec<u32> = match self.result.get("prompt_token_ids") {
            Some(tokens) => serde_json::from_value(tokens.clone())?,
            // All memory for a file's rows is allocated for the first, whatever its tokens are.
            None => vec![1; self.plan.job.seq_len],
        };
        let shared =
            self.plan.generation_shape.and_then(|shape| shape.sequences).map_or(0, |sequences| sequences.shared);
        let mut first_token = |prompt: &[u32]| {
            inference.generate(&mut OnePrompt::new(prompt, Sampling::default(), |_| ControlFlow::Break(())))
        };
        // The first call allocates the memory for generation.
        first_token(&prompt[..=shared])?;
        let (done, step) = allocator.measure(|| first_token(&prompt));
        done?;
        Ok(step)
    }
}
