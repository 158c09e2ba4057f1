//! A loaded model that is evaluated or generates text.

use std::ops::ControlFlow;
use std::path::Path;

use tightfit_model::{Architecture, Base, Checkpoint};
use tightfit_planner::{Plan, Shape};
use tightfit_transformer::{AdapterRoom, Adapters, Capacity, Generation, Generator, Sampling};

use crate::evaluation::Passes;
use crate::{Accuracy, AccuracyTest, Dataset, Error, Evaluation, prepare_for_generation};

/// A model and its adapters, loaded as a plan says.
pub struct Inference<'a> {
    architecture: &'a Architecture,
    weights: Base,
    adapters: Adapters,
    seq_len: usize,
    generation_capacity: Option<Capacity>,
    generation: Option<Generation<'a>>,
}

impl<'a> Inference<'a> {
    /// Loads the weights. Streamed weights that have to be packed first go into a nameless file in `spill_folder`.
    pub fn load(
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        mut adapters: Adapters,
        spill_folder: &Path,
    ) -> Result<Self, Error> {
        let architecture = checkpoint.architecture();
        let storage = plan.job.storage(architecture)?;
        let mut weights = Base::load(checkpoint, &storage, plan.tactics.streamed, spill_folder)?;
        prepare_for_generation(architecture, &mut weights, &mut adapters)?;
        let room = AdapterRoom::of(&adapters);
        let generation_capacity =
            plan.generation_shape.map(|shape| shape.capacity(plan.job.threads).with_adapters(room));
        Ok(Self { architecture, weights, adapters, seq_len: plan.job.seq_len, generation_capacity, generation: None })
    }

    /// Evaluates every row of `data`. `progress` is told how many rows are done, and an error from it ends the work.
    pub fn evaluate(
        &mut self,
        data: &Dataset,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Evaluation, Error> {
        self.generation = None;
        let extent = data.extent();
        let shape = Shape::for_evaluation(self.architecture.as_ref(), extent, self.seq_len.max(extent.longest_row));
        let capacity = shape.capacity(rayon::current_num_threads()).with_adapters(AdapterRoom::of(&self.adapters));
        Passes::new(self.architecture, capacity)?.evaluate(&mut self.weights, &self.adapters, data, progress)
    }

    /// Answers the test's questions, or returns `None` if the plan has no room for generation.
    pub fn accuracy(
        &mut self,
        test: &AccuracyTest<'_>,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Option<Accuracy>, Error> {
        let Some(capacity) = self.generation_capacity else { return Ok(None) };
        self.generation = None;
        let mut generator = Generator::new(self.architecture, &mut self.weights, &self.adapters, capacity)?;
        let generate = |prompt: &[u32], on_token: &mut dyn FnMut(u32) -> ControlFlow<()>| {
            Ok(generator.generate(prompt, &Sampling::default(), on_token)?)
        };
        test.score(generate, progress).map(Some)
    }

    /// Hands `on_token` each token that follows `prompt`, until it breaks or the context is full.
    pub fn generate(
        &mut self,
        prompt: &[u32],
        sampling: &Sampling,
        on_token: &mut dyn FnMut(u32) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let capacity = self.generation_capacity.ok_or_else(|| Error::Prompt("the model has no head".into()))?;
        let generation = match &mut self.generation {
            Some(generation) => generation,
            none => none.insert(Generation::new(self.architecture, capacity)?),
        };
        Ok(generation.generate(&mut self.weights, &self.adapters, prompt, sampling, on_token)?)
    }
}
