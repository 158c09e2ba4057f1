//! A job as the user states it.

mod base;
mod precision;
mod tables;
mod validate;

use serde::{Deserialize, Serialize};
use tightfit_model::Outline;
use tightfit_model::internal::Storage;

use crate::{
    Error, Format, MemoryKind, Method, Objective, Optimizer, Precision, Quant, Quantization, Runtime, Sharding,
    Streaming, Task,
};

/// The target that stands for every linear layer but the head.
pub(crate) const ALL_LINEAR: &str = "all-linear";
/// The most rows in a batch.
pub(crate) const MOST_ROWS: usize = 1 << 20;
/// The most tokens in a row.
pub(crate) const MOST_TOKENS: usize = 1 << 24;
const DEFAULT_RANK: usize = 16;

/// The settings that decide a run's memory. Start from `Job::default()`.
///
/// When a stored job is read, a field that it lacks takes its default, so a job stays readable when settings are added.
/// A field that this version does not know is refused, because ignoring it would give another run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Job {
    /// The software that runs the job.
    pub runtime: Runtime,
    /// Whether tightfit runs it on a GPU, whose memory [`Planner::with_gpu`](crate::Planner::with_gpu) gives.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_gpu: bool,
    /// What the job does. Unless that is training, the settings of the adapters and the optimizer play no part.
    pub task: Task,
    /// What is trained, and on what base.
    pub method: Method,
    /// What training minimises. With pairs, a row is a prompt with both its answers, and `seq_len` is the length of one side.
    #[serde(skip_serializing_if = "Objective::is_supervised")]
    pub objective: Objective,
    /// How the base is quantized.
    pub quantization: Quantization,
    /// The format of the float matrices. If it is unset, tightfit keeps them as they are stored, and the other runtimes
    /// take bf16. A card without bf16 takes f16, or f32 for weights that are trained.
    pub dtype: Option<Format>,
    /// The arithmetic of tightfit's large products. The default is f32.
    pub precision: Precision,
    /// The arithmetic in which a job that trains evaluates. The default is f32, so that its figures match PEFT's.
    pub eval_precision: Precision,
    /// The adapters' rank.
    pub rank: usize,
    /// An adapter's output is scaled by alpha over its rank. If it is unset, alpha is twice the rank.
    pub alpha: Option<f64>,
    /// The modules whose adapters have another rank, named as in `targets`. The first match counts.
    pub rank_pattern: Vec<(String, usize)>,
    /// The modules whose adapters have another alpha, named in the same way.
    pub alpha_pattern: Vec<(String, f64)>,
    /// Uses rsLoRA, which divides alpha by the square root of the rank. The default alpha is then 8, which gives the
    /// usual scale at rank 16.
    pub rslora: bool,
    /// The share of an adapter's inputs that is dropped in training.
    pub dropout: f64,
    /// Uses LoftQ, in which the adapters start as a correction of the error that quantizing gave the base.
    pub loftq: bool,
    /// The modules that get adapters. Each is the end of a module's path, a regular expression for one, or
    /// `all-linear`.
    pub targets: Vec<String>,
    /// If it is set, only this many of the last layers get adapters.
    pub layers: Option<usize>,
    /// The tables that are trained whole beside the adapters: the embedding or the head, by the ends of their paths.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub modules_to_save: Vec<String>,
    /// The ids of the tokens whose rows of the embedding and the head are trained beside the adapters.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub trained_tokens: Vec<u32>,
    /// The optimizer. See [`optimizer`](Self::optimizer()) for the default.
    pub optimizer: Option<Optimizer>,
    /// The number of rows in an update, on each GPU, or of answers that are generated at once. See
    /// [`batch_size`](Self::batch_size()) for the default.
    pub batch_size: Option<usize>,
    /// The number of rows in a pass. If it is unset, tightfit takes as many of the longest row as fit in 512 tokens or
    /// in `seq_len`, whichever is less, and the other runtimes take the whole batch.
    pub micro_batch: Option<usize>,
    /// The most tokens in a row. For inference, it is the length of the context.
    pub seq_len: usize,
    /// Keeps only each layer's input, and runs the layer again in the backward pass. Without it, tightfit does so for
    /// as many layers as the ceiling requires.
    pub checkpointing: bool,
    /// Whether tightfit leaves frozen weights on disk.
    pub streaming: Streaming,
    /// Keeps float weights as they are when generating in int8, as naming a `dtype` does. They are otherwise rounded to
    /// bytes as they are loaded.
    pub keep_floats: bool,
    /// Leaves out the f32 upcast of `prepare_model_for_kbit_training`. It applies to PyTorch on a quantized base.
    pub no_upcast: bool,
    /// How many GPUs train together in PyTorch. The plan is for one of them.
    pub gpus: usize,
    /// What those GPUs divide among themselves.
    pub sharding: Sharding,
    /// The number of worker threads. By default there is one for each core.
    pub threads: usize,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            runtime: Runtime::Tightfit,
            on_gpu: false,
            task: Task::Train,
            method: Method::Auto,
            objective: Objective::Sft,
            quantization: Quantization::default(),
            dtype: None,
            precision: Precision::F32,
            eval_precision: Precision::F32,
            rank: DEFAULT_RANK,
            alpha: None,
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            rslora: false,
            dropout: 0.0,
            loftq: false,
            targets: vec![ALL_LINEAR.into()],
            layers: None,
            modules_to_save: Vec::new(),
            trained_tokens: Vec::new(),
            optimizer: None,
            batch_size: None,
            micro_batch: None,
            seq_len: 512,
            checkpointing: false,
            streaming: Streaming::Auto,
            keep_floats: false,
            no_upcast: false,
            gpus: 1,
            sharding: Sharding::Ddp,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

impl Job {
    /// The optimizer. The default is 4-bit AdamW on tightfit, and plain AdamW on the other runtimes.
    pub fn optimizer(&self) -> Optimizer {
        let default = if self.runtime == Runtime::Tightfit { Optimizer::Adamw4 } else { Optimizer::Adamw32 };
        self.optimizer.unwrap_or(default)
    }

    /// The number of rows in an update. The default is 4, or 1 for inference, but never less than the micro-batch.
    pub fn batch_size(&self) -> usize {
        let usual = if self.task == Task::Inference { 1 } else { 4 };
        self.batch_size.unwrap_or(self.micro_batch.unwrap_or(1).max(usual))
    }

    /// The adapters' alpha. The default scales an adapter's output by 2; with rsLoRA, it does so at rank 16.
    pub fn alpha(&self) -> f64 {
        let divisor = if self.rslora { (DEFAULT_RANK as f64).sqrt() } else { self.rank as f64 };
        self.alpha.unwrap_or(2.0 * divisor)
    }

    /// The kind of memory that the ceiling limits, and that a plan's peak and phases are of.
    pub fn limited_memory(&self) -> MemoryKind {
        match self.runtime {
            Runtime::Tightfit => MemoryKind::Ram,
            Runtime::Pytorch | Runtime::Mlx => MemoryKind::Device,
        }
    }

    /// The formats that tightfit gives the weights of `model`. The job must be that of a [`Plan`](crate::Plan), whose
    /// base has been chosen.
    ///
    /// # Errors
    ///
    /// Fails if the quantization settings give no valid format, or contradict the one that the model is stored in.
    #[doc(hidden)]
    pub fn storage(&self, model: &impl AsRef<Outline>) -> Result<Storage, Error> {
        let quant = self.quantization.quant.unwrap_or(Quant::None);
        let scheme = self.quantization.scheme_for_loading(model.as_ref(), quant)?;
        let storage = Storage::new(scheme, self.dtype);
        if self.holds_floats_as_bytes() {
            return Ok(storage.with_floats_as_bytes(model.as_ref()));
        }
        Ok(storage)
    }

    /// Whether weights that would be floats are rounded to bytes as they are loaded. Generation reads every weight for
    /// each token, so that is faster than rounding them in each product, as the other tasks do.
    fn holds_floats_as_bytes(&self) -> bool {
        self.task == Task::Inference && self.precision == Precision::Int8 && self.dtype.is_none() && !self.keep_floats
    }

    /// Whether the job trains adapters.
    pub(crate) fn has_adapters(&self) -> bool {
        self.task == Task::Train && self.method != Method::Full
    }

    /// Whether the job trains the model's own weights.
    pub(crate) fn trains_weights(&self) -> bool {
        self.task == Task::Train && self.method == Method::Full
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.quantization.quant.is_some_and(|quant| quant != Quant::None)
    }

    /// The usual 4-bit code of the runtime.
    pub(crate) fn four_bit_quant(&self) -> Quant {
        if self.runtime == Runtime::Mlx { Quant::Int4 } else { Quant::Nf4 }
    }

    /// The shortest row that is of any use. To be trained or evaluated, a language model needs a token to predict.
    pub(crate) fn shortest_row(&self, outline: &Outline) -> usize {
        if outline.has_head() && self.task != Task::Inference { 2 } else { 1 }
    }
}
