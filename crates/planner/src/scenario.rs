//! A job with every choice made, which is what a runtime's ledgers are computed from.

use tightfit_lora::internal::AdapterShape;
use tightfit_model::internal::Storage;
use tightfit_transformer::internal::{AdapterRoom, Adapters};

use crate::ledger::Ledgers;
use crate::model::{AdapterLayout, ModelSummary};
use crate::{Error, Job, Method, Plan, Runtime, Shape, Tactics, external, native};

/// One exact way to run a job: the model, the base, the tactics and the size of each pass.
#[derive(Clone, Copy)]
pub(crate) struct Scenario<'a> {
    pub model: &'a ModelSummary<'a>,
    /// The job, with its method, its base and its micro-batch filled in.
    pub job: &'a Job,
    /// The adapters that the job trains.
    pub adapters: &'a AdapterLayout,
    pub loaded_adapters: LoadedAdapters,
    pub tactics: Tactics,
    /// The largest pass of the job's own task.
    pub shape: Shape,
    /// The largest pass of evaluation, if the job evaluates.
    pub evaluation_shape: Option<Shape>,
    /// The largest pass of generation, if the job generates.
    pub generation_shape: Option<Shape>,
    /// Whether the job runs on a card that lacks bf16 and FlashAttention 2.
    pub predates_ampere: bool,
}

/// Adapters that were trained before. The caller counts what they take on the host.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoadedAdapters {
    /// The room that passes need for them.
    pub room: AdapterRoom,
    /// Their values, with the length of each row that DoRA works out.
    pub values: usize,
}

impl LoadedAdapters {
    pub fn of(adapters: &Adapters) -> Self {
        let values = adapters.values().map(AdapterShape::from).map(|shape| shape.values() + shape.magnitudes());
        Self { room: AdapterRoom::of(adapters), values: values.sum() }
    }
}

/// Trained tensors of one size.
pub(crate) struct TrainedTensors {
    /// The number of values in each.
    pub len: usize,
    /// How many such tensors there are.
    pub count: usize,
}

impl<'a> Scenario<'a> {
    /// The scenario that `plan` chose, without room for adapters that were trained before.
    pub fn of_plan(plan: &'a Plan, model: &'a ModelSummary<'a>, adapters: &'a AdapterLayout) -> Self {
        Self {
            model,
            job: &plan.job,
            adapters,
            loaded_adapters: LoadedAdapters::default(),
            tactics: plan.tactics,
            shape: plan.shape,
            evaluation_shape: plan.evaluation_shape,
            generation_shape: plan.generation_shape,
            predates_ampere: plan.ceiling.predates_ampere,
        }
    }

    /// What the job's runtime holds in each kind of memory.
    pub fn ledgers(&self) -> Result<Ledgers, Error> {
        match self.job.runtime {
            Runtime::Tightfit => native::ledgers(self),
            Runtime::Pytorch | Runtime::Mlx => external::ledgers(self),
        }
    }

    /// The runtime's settings that the ledgers are true for.
    pub fn assumptions(&self) -> Result<Vec<String>, Error> {
        match self.job.runtime {
            Runtime::Tightfit => Ok(native::assumptions(self.job)),
            Runtime::Pytorch => external::pytorch_settings(self),
            Runtime::Mlx => Ok(external::mlx_settings(self)),
        }
    }

    /// The formats that the weights take in memory.
    pub fn storage(&self) -> Result<Storage, Error> {
        self.job.storage(self.model.outline)
    }

    /// The format of the layers' matrices, in words.
    pub fn base_format(&self) -> Result<String, Error> {
        let storage = self.storage()?;
        if self.job.runtime == Runtime::Mlx && storage.quantization.is_some() {
            return Ok(self.job.quantization.mlx_format().to_string());
        }
        if let Some(block_type) = self.model.outline.block_type() {
            return Ok(format!("GGUF's blocks, mostly {block_type}"));
        }
        // A model that is stored quantized may have left its first layers in floats, so those are not typical of it.
        let quantized = self.model.specs().find(|spec| spec.stored.scheme().is_some());
        let projection = self.model.specs().find(|spec| spec.is_projection());
        let typical = quantized.or(projection).unwrap_or(self.model.groups[0].spec);
        Ok(storage.format_of(typical).to_string())
    }

    /// The number of layers that the backward pass goes through.
    pub fn backward_layers(&self) -> usize {
        backward_layers(self.job, self.model, self.adapters)
    }

    /// The tensors that the optimizer updates, by size.
    pub fn trained_tensors(&self) -> Vec<TrainedTensors> {
        let mut tensors = Vec::new();
        if self.job.trains_weights() {
            for group in &self.model.groups {
                tensors.push(TrainedTensors { len: group.spec.parameters(), count: group.count });
            }
            return tensors;
        }
        for group in &self.adapters.groups {
            let spec = self.model.groups[group.tensor_group].spec;
            let rank = group.rank(self.job.rank);
            // An adapter is B [outputs, rank] and A [rank, inputs].
            for side in spec.adapter_sides.into_iter().flatten().filter(|&side| side > 0) {
                tensors.push(TrainedTensors { len: side.saturating_mul(rank), count: group.count });
            }
            // DoRA adds the magnitudes [outputs].
            if self.job.method == Method::Dora && !spec.slot.is_table() {
                let (outputs, _) = spec.matrix_shape();
                tensors.push(TrainedTensors { len: outputs, count: group.count });
            }
        }
        tensors
    }

    /// The number of values that the optimizer updates. It is a float because it may be absurdly large.
    pub fn trained_values(&self) -> f64 {
        self.trained_tensors().iter().map(|tensors| tensors.len as f64 * tensors.count as f64).sum()
    }

    /// The number of activations in a pass through a model that is only a list of linear layers.
    ///
    /// A trained layer keeps its input for the backward pass, and an adapter also keeps the output of its `A`. One more
    /// input is in use while a layer runs.
    pub fn linear_activations(&self) -> f64 {
        let input_widths: Vec<_> = self.model.specs().map(|spec| spec.matrix_shape().1 as f64).collect();
        let kept_per_token = if self.job.trains_weights() {
            self.model.sum(&input_widths, |spec| spec.layer().is_some())
        } else {
            self.adapters.layers.iter().map(|layer| (layer.inputs + layer.ranks(self.job.rank)) as f64).sum()
        };
        self.shape.tokens as f64 * (kept_per_token + self.model.largest_layer(&input_widths))
    }
}

/// The number of layers that the backward pass goes through. It stops at the first layer that has anything to train.
pub(crate) fn backward_layers(job: &Job, model: &ModelSummary<'_>, adapters: &AdapterLayout) -> usize {
    if job.trains_weights() { model.outline.layers().len() } else { adapters.layers.len() }
}
