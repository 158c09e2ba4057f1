//! The training loop.

use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::{Checkpoint, Fingerprint};
use tightfit_optim4bit::{clip_factor, squared_norm};
use tightfit_planner::{Plan, Recipe, Streaming};
use tightfit_quant_core::Random;
use tightfit_transformer::{Generator, Gradients};

use crate::evaluation::Passes;
use crate::order::Order;
use crate::parameters::Parameters;
use crate::saved_run::{Fingerprints, State};
use crate::{Accuracy, BaseModel, Curriculum, Error, Evaluation, Record, SavedRun, StopSignal, prepare_for_generation};

/// Steps in a row that may be skipped before the run stops.
const MOST_SKIPS: usize = 3;

/// What one update did.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Counted from 1.
    pub number: usize,
    /// The mean over its target tokens, before the update.
    pub loss: f64,
    /// All tokens of its rows.
    pub tokens: usize,
    /// The gradient's norm before clipping.
    pub gradient_norm: f64,
    /// Its learning rate.
    pub learning_rate: f64,
    /// Whether it changed nothing, because the loss or gradient was not finite.
    pub skipped: bool,
}

/// A run in progress. It allocates what its plan counted, and a step allocates nothing.
#[derive(Debug)]
pub struct Trainer<'a> {
    checkpoint: &'a Checkpoint,
    /// What a checkpoint knows the base and the data by.
    fingerprints: Fingerprints,
    /// What an adapter knows its base by.
    base_fingerprints: Vec<Fingerprint>,
    recipe: Recipe<'a>,
    curriculum: Curriculum<'a>,
    order: Order<'a>,
    parameters: Parameters,
    /// Released for evaluating and saving, so that the phases' memory does not add up.
    passes: Option<Passes<'a>>,
    steps_done: usize,
    skips: usize,
}

impl<'a> Trainer<'a> {
    /// Loads the weights and starts any adapters. `plan` is one for this checkpoint and curriculum.
    /// If it streams weights that have to be packed first, they go into a nameless file in `folder`.
    pub fn new(
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        curriculum: Curriculum<'a>,
        folder: &Path,
    ) -> Result<Self, Error> {
        let recipe = Recipe::new(plan, checkpoint.architecture())?;
        // Before the weights are loaded, as hashing holds a quantized tensor.
        let fingerprints = Fingerprints::of(checkpoint, curriculum.data)?;
        let mut parameters =
            Parameters::new(checkpoint, &recipe, &curriculum.settings, folder, curriculum.starting_adapter)?;
        let mut base_fingerprints = vec![
            checkpoint.weights_fingerprint()?,
            checkpoint.quantized_fingerprint(&recipe.storage, &mut parameters.weights)?,
        ];
        base_fingerprints.dedup();
        base_fingerprints.extend(checkpoint.original_fingerprint());
        let mut trainer = Self {
            checkpoint,
            fingerprints,
            base_fingerprints,
            recipe,
            curriculum,
            order: curriculum.order(),
            parameters,
            passes: None,
            steps_done: 0,
            skips: 0,
        };
        if let Some(peers) = curriculum.peers {
            trainer.state(serde_json::Value::Null).agree(peers)?;
            // All start from the adapters of rank 0, which LoftQ may have rounded in its own way.
            let mut tensors = Vec::from_iter(trainer.adapter_tensors_mut());
            tensors.iter_mut().filter(|_| peers.rank() > 0).for_each(|tensor| tensor.fill(0.0));
            peers.sum(&mut tensors).map_err(Error::Peers)?;
        }
        Ok(trainer)
    }

    /// The adapters' tensors, in the model's order, each as [`Adapter::tensors`] has them.
    pub fn adapter_tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.parameters.adapters.values_mut().flat_map(Adapter::tensors_mut)
    }

    /// Makes the next update, or returns `None` when the run is over or has been told to stop.
    pub fn step(&mut self) -> Result<Option<Step>, Error> {
        self.step_with(|_| {})
    }

    /// Like [`step`](Self::step), with `hook` run on the gradients between the backward pass and clipping.
    pub fn step_with(&mut self, hook: impl FnOnce(&mut Gradients)) -> Result<Option<Step>, Error> {
        let (settings, steps) = (self.curriculum.settings, self.curriculum.steps());
        if self.steps_done >= steps {
            return Ok(None);
        }
        let accumulated = self.accumulate().and_then(|own| self.combine(own));
        let Ok(Some((loss, tokens))) = accumulated else {
            // A half-done update leaves gradients waiting in the cache.
            self.passes = None;
            return accumulated.map(|_| None);
        };
        hook(&mut self.parameters.gradients);

        let gradient_norm =
            self.parameters.gradients.tensors_mut().map(|gradient| squared_norm(gradient)).sum::<f64>().sqrt();
        let clip = if settings.max_grad_norm > 0.0 { clip_factor(gradient_norm, settings.max_grad_norm) } else { 1.0 };
        let (learning_rate, skipped) = (settings.rate(self.steps_done, steps), !(loss + gradient_norm).is_finite());
        if !skipped {
            self.parameters.update(learning_rate, settings.lora_plus, clip)?;
        }
        self.steps_done += 1;
        self.skips = if skipped { self.skips + 1 } else { 0 };
        if self.skips >= MOST_SKIPS.min(steps) {
            return Err(Error::Diverged { steps: self.skips });
        }
        Ok(Some(Step { number: self.steps_done, loss, tokens, gradient_norm, learning_rate, skipped }))
    }

    /// Sets the gradients to those of this process's part of the next update's mean loss. Returns that part, and the
    /// whole update's tokens.
    fn accumulate(&mut self) -> Result<Option<(f64, usize)>, Error> {
        let passes = match &mut self.passes {
            Some(passes) => passes,
            none => none.insert(Passes::new(self.checkpoint.architecture(), self.recipe.training)?),
        };
        let (data, rows) = (self.curriculum.data, self.order.rows(self.steps_done));
        let (tokens, targets) =
            rows.iter().map(|&row| data.counts(row)).fold((0, 0), |sum, row| (sum.0 + row.0, sum.1 + row.1));
        let (scale, rows) = (1.0 / targets as f64, self.curriculum.own(rows));
        let Parameters { weights, adapters, gradients, .. } = &mut self.parameters;
        tightfit_quant_core::parallel::for_each(gradients.tensors_mut(), |gradient| gradient.fill(0.0));
        let (micro_batch, prefix) = (self.recipe.job.micro_batch.unwrap_or(1), self.recipe.training.context());
        let masks = Random::new(self.curriculum.settings.seed).named("dropout").fork(self.steps_done as u64);
        let mut loss = 0.0;
        for (number, pass) in rows.chunks(micro_batch).enumerate() {
            if self.curriculum.stop.is_some_and(StopSignal::is_stopped) {
                return Ok(None);
            }
            // The first pass caches the prefix for the others, and the last carries their gradients back through it.
            let runs_prefix = number == 0 || (number + 1) * micro_batch >= rows.len();
            passes.batch.clear();
            passes.batch.remember(if runs_prefix { prefix } else { 0 });
            for (place, &row) in pass.iter().enumerate() {
                data.add_to(&mut passes.batch, row, if runs_prefix && place == 0 { 0 } else { prefix })?;
                passes.batch.drop_out(masks.fork(row as u64));
            }
            loss += passes.decoder.accumulate(weights, adapters, &passes.batch, scale as f32, gradients)?;
        }
        Ok(Some((loss * scale, tokens)))
    }

    /// Adds the peers' parts of the loss and the gradients.
    fn combine(&mut self, own: Option<(f64, usize)>) -> Result<Option<(f64, usize)>, Error> {
        let Some(peers) = self.curriculum.peers else { return Ok(own) };
        let mut figures = own.map_or([0.0, 1.0], |(loss, _)| [loss as f32, 0.0]);
        let mut tensors = Vec::from_iter(self.parameters.gradients.tensors_mut());
        tensors.push(&mut figures);
        peers.sum(&mut tensors).map_err(Error::Peers)?;
        let [loss, stopped] = figures;
        Ok(own.filter(|_| stopped == 0.0).map(|(_, tokens)| (loss.into(), tokens)))
    }

    /// The mean loss that the weights now give on the rows of update `number`, counted from 1, or of the last if
    /// there are fewer. It changes nothing, and any peers call it together.
    ///
    /// A step's own loss is from before its update, so only this shows what the last did.
    ///
    /// # Errors
    /// If streamed weights cannot be read, or the peers cannot be reached.
    pub fn loss_on_step(&mut self, number: usize) -> Result<f64, Error> {
        let passes = match &mut self.passes {
            Some(passes) => passes,
            none => none.insert(Passes::new(self.checkpoint.architecture(), self.recipe.training)?),
        };
        let data = self.curriculum.data;
        let rows = self.order.rows(number.clamp(1, self.curriculum.steps()) - 1);
        let targets: usize = rows.iter().map(|&row| data.counts(row).1).sum();
        let mut total = 0.0;
        for pass in self.curriculum.own(rows).chunks(self.recipe.job.micro_batch.unwrap_or(1)) {
            passes.batch.clear();
            for &row in pass {
                data.add_to(&mut passes.batch, row, 0)?;
            }
            total += passes.decoder.loss(&mut self.parameters.weights, &self.parameters.adapters, &passes.batch)?;
        }
        let mut loss = [(total / targets as f64) as f32];
        if let Some(peers) = self.curriculum.peers {
            peers.sum(&mut [&mut loss]).map_err(Error::Peers)?;
        }
        Ok(loss[0].into())
    }

    /// The updates made so far, by this trainer and by any run that it resumed.
    pub fn steps_done(&self) -> usize {
        self.steps_done
    }

    /// Writes a checkpoint into `folder`, with the caller's own `notes`. Any earlier one stays until this is whole.
    pub fn save_run(&mut self, folder: &Path, notes: serde_json::Value) -> Result<(), Error> {
        self.passes = None;
        SavedRun::write(folder, &self.state(notes), &mut self.parameters)
    }

    fn state(&self, notes: serde_json::Value) -> State {
        // The result does not depend on the machine, and so neither does the file.
        let mut job = self.recipe.job.clone();
        job.threads = 1;
        job.streaming = Streaming::Auto;
        job.checkpointing = false;
        State {
            steps_done: self.steps_done,
            skips: self.skips,
            fingerprints: self.fingerprints,
            job,
            settings: self.curriculum.settings,
            prompting: self.curriculum.prompting.cloned(),
            notes,
        }
    }

    /// Goes on from a checkpoint of the same run. After an error in reading it, the trainer is of no use.
    pub fn resume(&mut self, saved: &SavedRun) -> Result<(), Error> {
        saved.check(&self.recipe.job, self.checkpoint, &self.curriculum)?;
        self.passes = None;
        saved.read_into(&mut self.parameters)?;
        (self.steps_done, self.skips) = (saved.state.steps_done, saved.state.skips);
        Ok(())
    }

    /// Evaluates the curriculum's held-out data, if it has any. `progress` is told how many rows are done.
    pub fn evaluate(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Evaluation>, Error> {
        let Some((data, capacity)) = self.curriculum.evaluation.zip(self.recipe.evaluation) else { return Ok(None) };
        self.passes = None;
        Passes::new(self.checkpoint.architecture(), capacity)?
            .evaluate(&mut self.parameters.weights, &self.parameters.adapters, data, &mut |rows| {
                progress(rows);
                Ok(())
            })
            .map(Some)
    }

    /// Marks the curriculum's accuracy test, if it has one. `progress` is told how many rows are done.
    pub fn accuracy(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Accuracy>, Error> {
        let Some((accuracy_test, capacity)) = self.curriculum.accuracy_test.zip(self.recipe.generation) else {
            return Ok(None);
        };
        self.passes = None;
        let (Parameters { weights, adapters, .. }, architecture) =
            (&mut self.parameters, self.checkpoint.architecture());
        prepare_for_generation(architecture, weights, adapters)?;
        let mut generator = Generator::new(architecture, weights, adapters, capacity)?;
        let greedy = tightfit_transformer::Sampling::default();
        let accuracy =
            accuracy_test.score(|prompt, emit| Ok(generator.generate(prompt, &greedy, emit)?), &mut |rows| {
                progress(rows);
                Ok(())
            })?;
        Ok(Some(accuracy))
    }

    /// Writes the PEFT adapter, or the model if all of it was trained, and a [`Record`]. `base_model` is the hub id or
    /// folder that PEFT will load.
    pub fn save(&mut self, folder: &Path, base_model: impl Into<BaseModel>) -> Result<(), Error> {
        let base = base_model.into();
        self.passes = None;
        self.parameters.save(self.checkpoint, &self.recipe, folder, &base)?;
        Record::new(&base, &self.base_fingerprints, &self.recipe, self.curriculum).write(folder)
    }
}
