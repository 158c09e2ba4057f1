//! A loaded model that is evaluated or generates text.

use std::path::Path;

use tightfit_model::internal::{Base, ReadingProgress};
use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::{Plan, Shape};
use tightfit_quant_core::Precision;
use tightfit_transformer::internal::{AdapterRoom, Adapters, Capacity, Requests};

use super::{Engine, Model};
use crate::accuracy::Answers;
use crate::gpu::Gpu;
use crate::preference::Score;
use crate::{AccuracyTest, Dataset, Error, Evaluation, PreferenceSettings, evaluation};

/// A model and its adapters, loaded as a plan says.
#[derive(Debug)]
pub struct Inference<'a> {
    architecture: &'a Architecture,
    engine: Box<dyn Engine + 'a>,
    adapter_room: AdapterRoom,
    precision: Precision,
    seq_len: usize,
    /// Whether the plan has no room to cache the tokens that all rows start with.
    repeats_prefix: bool,
    generation_capacity: Option<Capacity>,
    bypasses_adapters: bool,
}

impl<'a> Inference<'a> {
    /// Loads the weights. Streamed weights that have to be packed first go into a nameless file in `spill_folder`.
    ///
    /// # Errors
    /// If the weights cannot be read, or the temporary file cannot be written.
    pub fn load(
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        adapters: Adapters,
        spill_folder: &Path,
        progress: ReadingProgress<'_>,
    ) -> Result<Self, Error> {
        Self::load_on(None, checkpoint, plan, adapters, spill_folder, progress)
    }

    /// Like [`load`](Self::load). A plan for a GPU takes `gpu`, if one is open already.
    pub(crate) fn load_on(
        gpu: Option<Gpu>,
        checkpoint: &'a Checkpoint,
        plan: &Plan,
        adapters: Adapters,
        spill_folder: &Path,
        progress: ReadingProgress<'_>,
    ) -> Result<Self, Error> {
        let architecture = checkpoint.architecture();
        let storage = plan.job.storage(architecture)?;
        let weights = Base::load_with_progress(checkpoint, &storage, plan.tactics.streamed, spill_folder, progress)?;
        let adapter_room = AdapterRoom::of(&adapters);
        let adapters = adapters.into();
        let model = Model {
            architecture,
            weights,
            storage,
            adapters,
            training: None,
            tactics: plan.tactics,
            folder: spill_folder,
        };
        let mut engine = super::for_model(model, gpu)?;
        engine.cache_dora_lengths()?;
        let precision = plan.job.precision.arithmetic();
        let generation_capacity = plan
            .generation_shape
            .map(|shape| shape.capacity(plan.job.threads).with_adapters(adapter_room).with_precision(precision));
        Ok(Self {
            architecture,
            engine,
            adapter_room,
            precision,
            seq_len: plan.job.seq_len,
            repeats_prefix: plan.tactics.repeats_prefix,
            generation_capacity,
            bypasses_adapters: false,
        })
    }

    /// The most memory that the allocator of its GPU has reported, if it is on one.
    pub fn peak_gpu_bytes(&mut self) -> Option<usize> {
        Some(self.engine.gpu_use()?.peak_bytes)
    }

    /// Evaluates every row of `data`. `progress` is told how many rows are done, and an error from it ends the work.
    ///
    /// # Errors
    /// If the data has no targets, a row is too long for the model, or streamed weights cannot be read.
    pub fn evaluate(
        &mut self,
        data: &Dataset,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Evaluation, Error> {
        let capacity = self.evaluation_capacity(data);
        evaluation::mean_loss(&mut *self.engine, capacity, data, progress)
    }

    /// Like [`evaluate`](Self::evaluate), for ranked rows, of which it returns the scores.
    pub(crate) fn scores(
        &mut self,
        data: &Dataset,
        settings: PreferenceSettings,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Vec<Score>, Error> {
        let capacity = self.evaluation_capacity(data);
        evaluation::scores(&mut *self.engine, capacity, data, settings, progress)
    }

    fn evaluation_capacity(&self, data: &Dataset) -> Capacity {
        let mut extent = data.extent();
        if self.repeats_prefix {
            extent.prefix = 0;
        }
        let shape = Shape::for_evaluation(self.architecture.as_ref(), extent, self.seq_len.max(extent.longest_row));
        let capacity = shape.capacity(rayon::current_num_threads()).with_adapters(self.adapter_room);
        self.as_chosen(capacity.with_precision(self.precision))
    }

    /// Has `work` run the base alone, whatever adapters are loaded. Nothing stays cached across the change.
    pub(crate) fn without_adapters<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.engine.release();
        self.bypasses_adapters = true;
        let result = work(self);
        self.engine.release();
        self.bypasses_adapters = false;
        result
    }

    fn as_chosen(&self, capacity: Capacity) -> Capacity {
        if self.bypasses_adapters { capacity.bypassing_adapters() } else { capacity }
    }

    /// Answers the test's questions, or returns `None` if the plan has no room for generation. `progress` is told how
    /// many rows are done, and an error from it ends the work.
    pub(crate) fn answers<'t>(
        &mut self,
        test: &'t AccuracyTest<'t>,
        progress: &mut dyn FnMut(usize) -> Result<(), Error>,
    ) -> Result<Option<Answers<'t>>, Error> {
        let Some(capacity) = self.generation_capacity else { return Ok(None) };
        evaluation::answers(&mut *self.engine, capacity, test, progress).map(Some)
    }

    /// Answers every request, as many at once as the plan says. What a prompt has in common with one that is still
    /// cached, from this call or an earlier one, is not run again.
    ///
    /// # Errors
    /// If the plan has no room for generation, a prompt is empty or too long, streamed weights cannot be read, or the
    /// logits are not finite. An error from `requests` ends the work too.
    pub fn generate(&mut self, requests: &mut dyn Requests<Error>) -> Result<(), Error> {
        let Some(capacity) = self.generation_capacity else {
            return Err(Error::Prompt("the plan has no room for generation".into()));
        };
        let capacity = self.as_chosen(capacity);
        self.engine.generate(capacity, requests)
    }
}
