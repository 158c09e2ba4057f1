//! The training loop.

use std::path::Path;

use tightfit_lora::{Adapter, save_peft};
use tightfit_model::{Architecture, Checkpoint, Weights};
use tightfit_optim4bit::{Adam, Handle, clip_factor, squared_norm};
use tightfit_planner::Recipe;
use tightfit_quant_core::Random;
use tightfit_transformer::{Adapters, Gradients};

use crate::evaluation::Passes;
use crate::order::Order;
use crate::{Curriculum, Error, Evaluation, Record};

/// Steps in a row that may be skipped before the run stops.
const MOST_SKIPS: usize = 3;

/// What one update did.
#[derive(Clone, Copy, Debug, PartialEq)]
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

/// A run in progress. It allocates what its recipe's plan counted, and a step allocates nothing.
#[derive(Debug)]
pub struct Trainer<'a> {
    architecture: &'a Architecture,
    recipe: &'a Recipe,
    curriculum: Curriculum<'a>,
    order: Order<'a>,
    weights: Weights,
    adapters: Adapters,
    gradients: Gradients,
    optimizer: Adam,
    handles: Vec<Handle>,
    /// Released for evaluating and saving, so that the phases' memory does not add up.
    passes: Option<Passes<'a>>,
    steps_done: usize,
    skips: usize,
}

impl<'a> Trainer<'a> {
    /// Loads the weights and starts new adapters. `recipe` comes from a plan for this checkpoint and curriculum.
    pub fn new(checkpoint: &'a Checkpoint, recipe: &'a Recipe, curriculum: Curriculum<'a>) -> Result<Self, Error> {
        let (architecture, settings) = (checkpoint.architecture(), curriculum.settings);
        let weights = checkpoint.load(&recipe.storage)?;
        let optimizer = tightfit_optim4bit::Settings::default().with_precision(recipe.job.optimizer.precision());
        let mut optimizer = Adam::new(optimizer.with_weight_decay(settings.weight_decay).with_seed(settings.seed))?;
        let (mut adapters, mut handles) = (Adapters::new(architecture), Vec::new());
        for spec in &recipe.adapted {
            let random = Random::new(settings.seed).named(spec.module());
            let adapter = Adapter::new(spec.shape[1], spec.shape[0], recipe.job.rank, recipe.alpha(), random)?;
            for (values, matrix) in adapter.tensors().zip(["lora_A", "lora_B"]) {
                handles.push(optimizer.add(&format!("{}.{matrix}", spec.module()), values.len())?);
            }
            adapters.insert(spec.slot, adapter);
        }
        let (gradients, order) = (Gradients::for_adapters(architecture, &adapters), curriculum.order());
        Ok(Self {
            architecture,
            recipe,
            curriculum,
            order,
            weights,
            adapters,
            gradients,
            optimizer,
            handles,
            passes: None,
            steps_done: 0,
            skips: 0,
        })
    }

    /// The trainable tensors, in the model's order, with `A` before `B`.
    pub fn parameters_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        self.adapters.values_mut().flat_map(Adapter::tensors_mut)
    }

    /// Makes the next update, or returns `None` when the run is over.
    pub fn step(&mut self) -> Result<Option<Step>, Error> {
        self.step_with(|_| {})
    }

    /// Like [`step`](Self::step), with `hook` run on the gradients between the backward pass and clipping.
    pub fn step_with(&mut self, hook: impl FnOnce(&mut Gradients)) -> Result<Option<Step>, Error> {
        let (settings, steps) = (self.curriculum.settings, self.curriculum.steps());
        if self.steps_done == steps {
            return Ok(None);
        }
        let (loss, tokens) = self.accumulate()?;
        hook(&mut self.gradients);

        let gradient_norm = self.gradients.tensors_mut().map(|gradient| squared_norm(gradient)).sum::<f64>().sqrt();
        let clip = if settings.max_grad_norm > 0.0 { clip_factor(gradient_norm, settings.max_grad_norm) } else { 1.0 };
        let (learning_rate, skipped) = (settings.rate(self.steps_done, steps), !(loss + gradient_norm).is_finite());
        if !skipped {
            self.optimizer.set_learning_rate(learning_rate)?;
            let parameters = self.adapters.values_mut().flat_map(Adapter::tensors_mut);
            for ((weights, gradient), &handle) in parameters.zip(self.gradients.tensors_mut()).zip(&self.handles) {
                self.optimizer.step_tensor(handle, weights, gradient, clip)?;
            }
        }
        self.steps_done += 1;
        self.skips = if skipped { self.skips + 1 } else { 0 };
        if self.skips == MOST_SKIPS.min(steps) {
            return Err(Error::Diverged { steps: self.skips });
        }
        Ok(Some(Step { number: self.steps_done, loss, tokens, gradient_norm, learning_rate, skipped }))
    }

    /// Sets the gradients to those of the next update's mean loss. Returns that loss, and the update's tokens.
    fn accumulate(&mut self) -> Result<(f64, usize), Error> {
        let passes = match &mut self.passes {
            Some(passes) => passes,
            none => none.insert(Passes::new(self.architecture, self.recipe.training)?),
        };
        let (data, rows) = (self.curriculum.data, self.order.rows(self.steps_done));
        let marks = || rows.iter().flat_map(|&row| data.row(row));
        let scale = 1.0 / marks().filter(|(_, is_target)| *is_target).count() as f64;
        tightfit_quant_core::parallel::for_each(self.gradients.tensors_mut(), |gradient| gradient.fill(0.0));
        let mut loss = 0.0;
        for pass in rows.chunks(self.recipe.micro_batch()) {
            passes.batch.clear();
            pass.iter().for_each(|&row| data.add_to(&mut passes.batch, row));
            loss += passes.decoder.accumulate(
                &mut &self.weights,
                &self.adapters,
                &passes.batch,
                scale as f32,
                &mut self.gradients,
            )?;
        }
        Ok((loss * scale, marks().count()))
    }

    /// Evaluates the curriculum's held-out data, if it has any. `progress` is told how many rows are done.
    pub fn evaluate(&mut self, progress: &mut dyn FnMut(usize)) -> Result<Option<Evaluation>, Error> {
        let Some((data, capacity)) = self.curriculum.evaluation.zip(self.recipe.evaluation) else { return Ok(None) };
        self.passes = None;
        Passes::new(self.architecture, capacity)?.evaluate(&self.weights, &self.adapters, data, progress).map(Some)
    }

    /// Writes the PEFT adapter, and its [`Record`]. `base_model` is the hub id or folder that PEFT will load.
    pub fn save(&mut self, folder: &Path, base_model: &str) -> Result<(), Error> {
        self.passes = None;
        let modules: Vec<_> =
            self.recipe.adapted.iter().map(|spec| spec.module()).zip(self.adapters.values()).collect();
        save_peft(folder, base_model, &modules)?;
        Record::new(base_model, self.recipe, self.curriculum.settings).write(folder)
    }
}
