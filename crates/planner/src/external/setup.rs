//! How another runtime would be set up for a job: its float types, its attention kernel and its sharding.

use super::attention::Attention;
use crate::ledger::F32_BYTES;
use crate::model::ModelSummary;
use crate::scenario::Scenario;
use crate::{Format, Job, Runtime, Sharding, Task};

/// The bytes of one f16 or bf16.
const HALF_BYTES: f64 = 2.0;

/// The stages of ZeRO. Each shards what the one before it does, and more.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ZeroStage {
    /// Every GPU has a copy of everything.
    Unsharded,
    /// The optimizer's moments are sharded.
    One,
    /// The gradients are sharded too. FSDP also shards the weights, but gathers all of them for a pass.
    Two,
    /// The weights stay sharded during a pass, apart from the layers that are in use.
    Three,
}

/// A scenario, with the choices that PyTorch or MLX would make for it.
pub(super) struct Setup<'a> {
    pub scenario: &'a Scenario<'a>,
    pub job: &'a Job,
    pub model: &'a ModelSummary<'a>,
    /// The format of the float weights and of most activations.
    pub float_format: Format,
    pub attention: Attention,
}

impl<'a> Setup<'a> {
    pub fn new(scenario: &'a Scenario<'a>) -> Self {
        let float_format = float_format(scenario);
        let attention = Attention::choose(scenario, float_format);
        Self { scenario, job: scenario.job, model: scenario.model, float_format, attention }
    }

    pub fn is_mlx(&self) -> bool {
        self.job.runtime == Runtime::Mlx
    }

    /// The bytes of one value in [`float_format`](Self::float_format).
    pub fn float_bytes(&self) -> f64 {
        if self.float_format == Format::F32 { F32_BYTES } else { HALF_BYTES }
    }

    /// The bytes of one value in the residual stream, and in the weights that are not quantized.
    pub fn residual_bytes(&self) -> f64 {
        if self.upcasts() { F32_BYTES } else { self.float_bytes() }
    }

    /// Whether PEFT's `prepare_model_for_kbit_training` converts to f32 all that is not quantized.
    pub fn upcasts(&self) -> bool {
        let job = self.job;
        job.runtime == Runtime::Pytorch && job.task == Task::Train && job.is_quantized() && !job.no_upcast
    }

    /// The number of tokens in the largest pass.
    pub fn tokens(&self) -> f64 {
        self.scenario.shape.tokens as f64
    }

    /// The width of the residual stream, or 0 for a model that is not a transformer.
    pub fn hidden(&self) -> f64 {
        self.model.outline.dimensions().map_or(0.0, |dimensions| dimensions.hidden as f64)
    }

    /// The stage of ZeRO that is in effect. A single GPU shards nothing, whatever the job asks for.
    pub fn zero_stage(&self) -> ZeroStage {
        if self.job.gpus == 1 {
            return ZeroStage::Unsharded;
        }
        match self.job.sharding {
            Sharding::Ddp => ZeroStage::Unsharded,
            Sharding::Zero1 => ZeroStage::One,
            Sharding::Zero2 => ZeroStage::Two,
            Sharding::Zero3 | Sharding::Fsdp => ZeroStage::Three,
        }
    }

    /// The share that one GPU holds of something that is sharded from `stage` on.
    pub fn share_from(&self, stage: ZeroStage) -> f64 {
        if self.zero_stage() >= stage { 1.0 / self.job.gpus as f64 } else { 1.0 }
    }

    /// Whether the model is wrapped in FSDP, which is how PyTorch provides ZeRO's stages 2 and 3.
    pub fn uses_fsdp(&self) -> bool {
        self.zero_stage() >= ZeroStage::Two
    }

    /// Whether FSDP keeps every layer's input, and that input's gradient, to the end of the backward pass.
    ///
    /// To learn when to shard a layer's frozen weights again, FSDP hooks the layer's input, and holds the hook until
    /// the pass is over. When reentrant checkpointing runs the layer again, that input is a leaf, which the hook keeps
    /// alive along with its `.grad`.
    pub fn fsdp_keeps_inputs(&self) -> bool {
        self.uses_fsdp() && self.job.checkpointing && self.job.has_adapters()
    }
}

/// The job's `dtype` or else the format that the model is stored in, with f16 in place of bf16 on a card that lacks it.
fn float_format(scenario: &Scenario<'_>) -> Format {
    let stored = scenario.model.specs().map(|spec| spec.stored).find(|format| format.scheme().is_none());
    match scenario.job.dtype.or(stored).unwrap_or(Format::Bf16) {
        Format::Bf16 if scenario.predates_ampere => Format::F16,
        format => format,
    }
}
