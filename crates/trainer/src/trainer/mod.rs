//! The training loop. An update's passes are in [`supervised`] or in [`ranked`].

mod ranked;
mod supervised;

use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_lora::internal::PeftEntry;
use tightfit_model::internal::Base;
use tightfit_model::{Checkpoint, Fingerprint};
use tightfit_optim4bit::clip_factor;
use tightfit_planner::internal::Recipe;
use tightfit_planner::{Plan, Streaming};
use tightfit_quant_core::Random;
use tightfit_transformer::Gradients;
use tightfit_transformer::internal::{AdapterPart, Batch, Capacity, OptimizerSettings, Update};

use crate::accuracy::Answers;
use crate::adapters::{adapter_fingerprint, starting_adapters};
use crate::engine::{self, Access, Engine, Model};
use crate::gpu::{Gpu, GpuWork};
use crate::order::Order;
use crate::parameters::{peft_entries, save_adapters, save_weights};
use crate::saved_run::{Fingerprints, State};
use crate::{Accuracy, BaseModel, Curriculum, Error, Evaluation, Peers, Preferences, Record, SavedRun, evaluation};
use ranked::Scores;

/// The run ends with an error once this many steps in a row have been skipped.
const MOST_SKIPS: usize = 3;

/// What one update did.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Step {
    /// Its number, counted from 1.
    pub number: usize,
    /// The mean loss over its target tokens or its ranked rows, before the update.
    pub loss: f64,
    /// The number of tokens in all its rows.
    pub tokens: usize,
    /// The gradient's norm before clipping.
    pub gradient_norm: f64,
    /// Its learning rate.
    pub learning_rate: f64,
    /// Whether it changed nothing, because the loss or the gradient was not finite.
    pub skipped: bool,
    /// How the model ranked its rows' answers, if they are ranked.
    #[serde(flatten)]
    pub preferences: Option<Preferences>,
}

/// What is known of an update once its gradients are.
#[derive(Clone, Copy)]
struct Accumulated {
    loss: f64,
    tokens: usize,
    preferences: Option<Preferences>,
}

/// A run in progress. It allocates what its plan counted, and a step allocates nothing.
#[derive(Debug)]
pub struct Trainer<'a> {
    checkpoint: &'a Checkpoint,
    /// A saved run recognises the base and the data by these.
    fingerprints: Fingerprints,
    /// A saved adapter recognises its base by any of these.
    base_fingerprints: Vec<Fingerprint>,
    recipe: Recipe<'a>,
    curriculum: Curriculum<'a>,
    order: Order<'a>,
    engine: Box<dyn Engine + 'a>,
    /// Each adapter's path in the model, and its shape.
    adapted_modules: Vec<PeftEntry<'a>>,
    /// The memory of the micro-batches that go through the model together. It is empty unless the engine has the memory
    /// for training, which is freed for evaluating and saving.
    batches: Vec<Batch>,
    /// What that memory was allocated for.
    allocated: Option<Capacity>,
    scores: Scores,
    steps_done: usize,
    /// The number of steps in a row that have been skipped.
    skips: usize,
    /// What any GPU did in the latest step.
    gpu_step: Option<GpuWork>,
}

impl<'a> Trainer<'a> {
    /// Loads the weights and starts any adapters. `plan` is a plan for this checkpoint and curriculum.
    /// Whatever the plan keeps on disk goes into nameless files in `folder`. A plan for a GPU takes the best that there is.
    ///
    /// # Errors
    /// If the plan is not one for training, a file cannot be read or written, a GPU cannot be used, or the curriculum's
    /// peers cannot be reached or were given another run.
    pub fn new(
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        curriculum: Curriculum<'a>,
        folder: &Path,
    ) -> Result<Self, Error> {
        Self::on(None, checkpoint, plan, curriculum, folder)
    }

    /// Like [`new`](Self::new). A plan for a GPU takes `gpu`, if one is open already.
    pub(crate) fn on(
        gpu: Option<Gpu>,
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        curriculum: Curriculum<'a>,
        folder: &Path,
    ) -> Result<Self, Error> {
        let architecture = checkpoint.architecture();
        let recipe = Recipe::new(plan, architecture)?;
        let settings = curriculum.settings;
        // Hashing holds a quantized tensor, so it comes before the weights are loaded.
        let mut fingerprints = Fingerprints::of(checkpoint, curriculum.data)?;
        let mut weights =
            Base::load_with_progress(checkpoint, &recipe.storage, recipe.tactics.streamed, folder, curriculum.loading)?;
        let adapters =
            starting_adapters(checkpoint, &recipe, settings.seed, &mut weights, curriculum.starting_adapter, folder)?;
        let reference = curriculum.starting_adapter.filter(|_| settings.preference.is_some());
        fingerprints.reference = reference.map(adapter_fingerprint).transpose()?;
        let adapted_modules = peft_entries(architecture, &adapters);

        let mut base_fingerprints =
            vec![checkpoint.weights_fingerprint()?, checkpoint.quantized_fingerprint(&recipe.storage, &mut weights)?];
        base_fingerprints.dedup();
        base_fingerprints.extend(checkpoint.original_fingerprint());

        let optimizer = OptimizerSettings {
            precision: recipe.job.optimizer().precision(),
            weight_decay: settings.weight_decay,
            seed: settings.seed,
        };
        let training = Some((optimizer, !recipe.trained.is_empty()));
        let model = Model {
            architecture,
            weights,
            storage: recipe.storage,
            adapters,
            training,
            tactics: recipe.tactics,
            folder,
        };
        let mut trainer = Self {
            checkpoint,
            fingerprints,
            base_fingerprints,
            recipe,
            curriculum,
            order: curriculum.order(),
            engine: engine::for_model(model, gpu)?,
            adapted_modules,
            batches: Vec::new(),
            allocated: None,
            scores: Scores::new(&curriculum),
            steps_done: 0,
            skips: 0,
            gpu_step: None,
        };
        if let Some(peers) = curriculum.peers {
            trainer.join(peers)?;
        }
        Ok(trainer)
    }

    /// Checks that this is the run of rank 0, and takes that rank's adapters, which LoftQ may have rounded differently.
    fn join(&mut self, peers: &dyn Peers) -> Result<(), Error> {
        self.state(serde_json::Value::Null).agree(peers)?;
        self.engine.visit_adapters(AdapterPart::Values, Access::Write, &mut |tensors| {
            if peers.rank() > 0 {
                tensors.iter_mut().for_each(|tensor| tensor.fill(0.0));
            }
            peers.sum(tensors).map_err(Error::Peers)
        })
    }

    /// The adapters' tensors, in the model's order, each adapter's as [`Adapter::tensors`] has them.
    ///
    /// If the plan streams the adapters, this holds them all in memory until the trainer's next work, beyond that plan.
    ///
    /// # Panics
    /// If the device or the temporary file that holds them has failed.
    pub fn adapter_tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let parameters = self.engine.parameters_mut().expect("the device works");
        parameters.adapters.values_mut().flat_map(Adapter::tensors_mut)
    }

    /// Makes the next update, or returns `None` when the run is over or has been told to stop.
    ///
    /// # Errors
    /// If the data or streamed weights cannot be read, the peers cannot be reached, or three steps in a row had a loss
    /// or a gradient that was not finite.
    pub fn step(&mut self) -> Result<Option<Step>, Error> {
        self.step_reporting(&mut |_, _| {})
    }

    /// Like [`step`](Self::step). `progress` is told how many runs of a micro-batch through a layer are done, and how many
    /// the step has.
    pub(crate) fn step_reporting(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<Option<Step>, Error> {
        if self.is_over() {
            return Ok(None);
        }
        self.prepare_update()?;
        let before = self.engine.gpu_use();
        let Some(accumulated) = self.compute_gradients(progress)? else { return Ok(None) };
        let step = self.apply_gradients(accumulated)?;
        self.gpu_step = self.engine.gpu_use().zip(before).map(|(after, before)| after.work.since(before.work));
        Ok(Some(step))
    }

    /// What its GPU did in the latest [`step`](Self::step), if it is on one.
    pub fn gpu_step(&self) -> Option<GpuWork> {
        self.gpu_step
    }

    /// The most memory that the allocator of its GPU has reported, if it is on one.
    pub fn peak_gpu_bytes(&mut self) -> Option<usize> {
        Some(self.engine.gpu_use()?.peak_bytes)
    }

    fn is_over(&self) -> bool {
        self.steps_done >= self.curriculum.steps()
    }

    /// Like [`step`](Self::step), with `hook` run on the gradients between the backward pass and clipping.
    ///
    /// If the plan streams the adapters, all their gradients are in memory while `hook` runs, beyond that plan.
    ///
    /// # Errors
    /// As [`step`](Self::step).
    pub fn step_with(&mut self, hook: impl FnOnce(&mut Gradients)) -> Result<Option<Step>, Error> {
        let Some(accumulated) = self.compute_gradients(&mut |_, _| {})? else { return Ok(None) };
        hook(self.engine.gradients_mut()?);
        self.apply_gradients(accumulated).map(Some)
    }

    /// Sets the gradients to those of the next update's mean loss, over all processes. Returns `None` if the run is
    /// over, or any process has been told to stop.
    fn compute_gradients(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<Option<Accumulated>, Error> {
        if self.is_over() {
            return Ok(None);
        }
        self.prepare_update()?;
        self.engine.clear_gradients()?;
        let own = match self.curriculum.settings.preference {
            Some(preference) => self.accumulate_ranked(preference, progress),
            None => self.accumulate_supervised(progress),
        };
        let accumulated = own.and_then(|own| self.sum_over_peers(own));
        if !matches!(accumulated, Ok(Some(_))) {
            // An unfinished update leaves gradients waiting in the cache, which the next must not find.
            self.release();
        }
        accumulated
    }

    /// Computes all that needs the weights as the run began, and allocates the memory for training.
    fn prepare_update(&mut self) -> Result<(), Error> {
        self.prepare_evaluation(&mut |_| {})?;
        self.complete_reference()?;
        self.allocate()
    }

    /// What decides the next update's dropout masks.
    fn dropout(&self) -> Random {
        Random::new(self.curriculum.settings.seed).named("dropout").fork(self.steps_done as u64)
    }

    /// Adds the other processes' parts of the loss and the gradients. If any has stopped, all return `None`.
    fn sum_over_peers(&mut self, own: Option<Accumulated>) -> Result<Option<Accumulated>, Error> {
        let Some(peers) = self.curriculum.peers else { return Ok(own) };
        // Every process goes a layer at a time, as any of them may stream its adapters.
        let mut sum = |tensors: &mut [&mut [f32]]| peers.sum(tensors).map_err(Error::Peers);
        if self.engine.trains_weights() {
            sum(&mut Vec::from_iter(self.engine.gradients_mut()?.tensors_mut()))?;
        } else {
            self.engine.visit_adapters(AdapterPart::Gradients, Access::Write, &mut sum)?;
        }
        // The loss and the number of processes that have stopped follow the gradients.
        let mut figures = match own {
            Some(own) => [own.loss as f32, 0.0],
            None => [0.0, 1.0],
        };
        sum(&mut [&mut figures])?;
        let [loss, stopped_processes] = figures;
        match own {
            Some(_) if stopped_processes > 0.0 => Ok(None),
            // The loss of ranked rows is that of the whole update already.
            Some(own) if own.preferences.is_none() => Ok(Some(Accumulated { loss: loss.into(), ..own })),
            other => Ok(other),
        }
    }

    /// Clips the gradients and takes the optimizer's step, unless they or the loss are not finite.
    fn apply_gradients(&mut self, Accumulated { loss, tokens, preferences }: Accumulated) -> Result<Step, Error> {
        let settings = self.curriculum.settings;
        let steps = self.curriculum.steps();
        let learning_rate = settings.rate(self.steps_done, steps);
        let gradient_norm = self.engine.gradient_norm()?;
        let skipped = !(loss + gradient_norm).is_finite();
        if skipped {
            self.skips += 1;
        } else {
            let clips = settings.max_grad_norm > 0.0;
            self.engine.update(Update {
                learning_rate,
                lora_b_learning_rate: learning_rate * settings.lora_plus,
                gradient_scale: if clips { clip_factor(gradient_norm, settings.max_grad_norm) } else { 1.0 },
            })?;
            self.skips = 0;
        }
        self.steps_done += 1;
        if self.skips >= MOST_SKIPS.min(steps) {
            return Err(Error::Diverged { steps: self.skips });
        }
        Ok(Step { number: self.steps_done, loss, tokens, gradient_norm, learning_rate, skipped, preferences })
    }

    /// The mean loss that the weights now give on the rows of update `number`, counted from 1, or of the last if
    /// there are fewer. It changes nothing, and any peers call it together.
    ///
    /// A step's own loss is from before its update, so only this shows what the last step did.
    ///
    /// # Errors
    /// If streamed weights cannot be read, or the peers cannot be reached.
    pub fn loss_on_step(&mut self, number: usize) -> Result<f64, Error> {
        self.loss_on_step_reporting(number, &mut |_, _| {})
    }

    /// Like [`loss_on_step`](Self::loss_on_step), with the `progress` of [`step_reporting`](Self::step_reporting).
    pub(crate) fn loss_on_step_reporting(
        &mut self,
        number: usize,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<f64, Error> {
        let step = number.clamp(1, self.curriculum.steps()) - 1;
        self.complete_reference()?;
        self.allocate()?;
        match self.curriculum.settings.preference {
            Some(preference) => self.ranked_loss(preference, step, progress),
            None => self.supervised_loss(step, progress),
        }
    }

    /// The number of updates made so far, by this trainer and by any run that it resumed.
    pub fn steps_done(&self) -> usize {
        self.steps_done
    }

    /// Writes a checkpoint into `folder`, with the caller's own `notes`. Any earlier one stays until this is whole.
    ///
    /// # Errors
    /// If the file cannot be written, or a trained value is not finite.
    pub fn save_run(&mut self, folder: &Path, notes: serde_json::Value) -> Result<(), Error> {
        self.release();
        SavedRun::write(folder, &self.state(notes), &self.scores.reference, &mut *self.engine)
    }

    fn state(&self, notes: serde_json::Value) -> State {
        // The result does not depend on the machine, and so neither does the file.
        let mut job = self.recipe.job.clone();
        job.on_gpu = false;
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

    /// Goes on from a checkpoint of the same run.
    ///
    /// # Errors
    /// If the checkpoint is of another run, nothing changes. If it cannot be read or is damaged, the trainer is of no
    /// further use.
    pub fn resume(&mut self, saved: &SavedRun) -> Result<(), Error> {
        saved.check(&self.recipe.job, self.checkpoint, &self.curriculum)?;
        self.restore_reference(saved)?;
        self.fingerprints.reference = saved.state.fingerprints.reference;
        if saved.steps_done() > 0 {
            self.prepare_evaluation(&mut |_| {})?;
        }
        self.release();
        saved.read_into(&mut *self.engine)?;
        self.steps_done = saved.state.steps_done;
        self.skips = saved.state.skips;
        Ok(())
    }

    /// Evaluates the curriculum's held-out data, if it has any. `progress` is told how many rows are done.
    ///
    /// # Errors
    /// If the data has no targets, or it or streamed weights cannot be read.
    pub fn evaluate(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Evaluation>, Error> {
        let Some(data) = self.curriculum.evaluation else { return Ok(None) };
        let Some(capacity) = self.recipe.evaluation else { return Ok(None) };
        self.release();
        match self.curriculum.settings.preference {
            Some(preference) => self.evaluate_ranked(preference, data, capacity, progress).map(Some),
            None => evaluation::mean_loss(&mut *self.engine, capacity, data, &mut never_stopping(progress)).map(Some),
        }
    }

    /// Leaves the evaluation to another process.
    pub(crate) fn forgo_evaluation(&mut self) {
        self.curriculum.evaluation = None;
    }

    /// Scores the model's answers in the curriculum's accuracy test, if it has one. `progress` is told how many rows
    /// are done.
    ///
    /// # Errors
    /// If the data or streamed weights cannot be read, or the logits are not finite.
    pub fn accuracy(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Accuracy>, Error> {
        self.answers(progress)?.map(|answers| answers.accuracy()).transpose()
    }

    /// The answers that [`accuracy`](Self::accuracy) scores.
    pub(crate) fn answers(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Answers<'a>>, Error> {
        let Some(test) = self.curriculum.accuracy_test else { return Ok(None) };
        let Some(capacity) = self.recipe.generation else { return Ok(None) };
        self.release();
        self.engine.cache_dora_lengths()?;
        evaluation::answers(&mut *self.engine, capacity, test, &mut never_stopping(progress)).map(Some)
    }

    /// Writes the PEFT adapter, or the model if all of it was trained, and a [`Record`]. `base_model` is the hub id or
    /// folder that PEFT will load.
    ///
    /// # Errors
    /// If a file cannot be written, or one of the base's cannot be read.
    pub fn save(&mut self, folder: &Path, base_model: impl Into<BaseModel>) -> Result<(), Error> {
        let base = base_model.into();
        self.release();
        if self.engine.trains_weights() {
            let weights = self.engine.parameters()?.trained_weights.expect("the engine trains them");
            save_weights(weights, self.checkpoint, &self.recipe, folder, &base)?;
        } else {
            save_adapters(&mut *self.engine, &self.adapted_modules, self.checkpoint, folder, &base)?;
        }
        let mut record = Record::new(&base, &self.base_fingerprints, &self.recipe, self.curriculum);
        record.starting_fingerprint = self.fingerprints.reference.map(|hash| format!("{hash:016x}"));
        record.write(folder)
    }

    /// The number of rows in a micro-batch.
    fn micro_batch(&self) -> usize {
        self.recipe.job.micro_batch.unwrap_or(1)
    }

    /// Allocates the memory for training, unless that is there.
    fn allocate(&mut self) -> Result<(), Error> {
        self.allocate_for(self.recipe.training)
    }

    fn allocate_for(&mut self, capacity: Capacity) -> Result<(), Error> {
        if self.allocated != Some(capacity) {
            self.release();
            self.engine.allocate(capacity)?;
            self.batches = (0..capacity.batches()).map(|_| Batch::with_capacity(capacity.tokens())).collect();
            self.allocated = Some(capacity);
        }
        Ok(())
    }

    /// Frees the memory for training, until the next step.
    fn release(&mut self) {
        self.batches = Vec::new();
        self.allocated = None;
        self.engine.release();
    }
}

/// Passes progress on to a callback that has no way to end the work.
fn never_stopping(progress: &mut dyn FnMut(usize)) -> impl FnMut(usize) -> Result<(), Error> {
    move |rows| {
        progress(rows);
        Ok(())
    }
}
