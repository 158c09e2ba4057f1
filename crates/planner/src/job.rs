//! A job as the user states it.

use serde::{Deserialize, Serialize};
use tightfit_model::{Outline, Storage};

use crate::error::{refuse, refuse_given};
use crate::targets::Targets;
use crate::{Ceiling, Error, Format, Method, Optimizer, Quant, Quantization, Runtime, Sharding, Streaming, Task};

pub(crate) const ALL_LINEAR: &str = "all-linear";
const RANK: usize = 16;
pub(crate) const MOST_ROWS: usize = 1 << 20;
pub(crate) const MOST_TOKENS: usize = 1 << 24;

/// The settings that decide a run's memory. Start from `Job::default()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Job {
    /// The software that runs it.
    pub runtime: Runtime,
    /// What it does. Unless that is training, the settings of adapters and the optimizer play no part.
    pub task: Task,
    /// What is trained, on what base.
    pub method: Method,
    /// How the base is quantized.
    pub quantization: Quantization,
    /// The format of float matrices; unset, as stored on tightfit, and bf16 on the other runtimes. A
    /// card without bf16 takes f16, or f32 for weights that are trained.
    pub dtype: Option<Format>,
    /// The adapters' rank.
    pub rank: usize,
    /// The update is scaled by this over the rank; unset, twice the rank.
    pub alpha: Option<f64>,
    /// Modules, named as in `targets`, that have another rank. The first match counts.
    pub rank_pattern: Vec<(String, usize)>,
    /// Modules that have another alpha.
    pub alpha_pattern: Vec<(String, f64)>,
    /// rsLoRA: alpha is divided by the square root of the rank. Unset, alpha then gives the usual scale at rank 16.
    pub rslora: bool,
    /// The share of an adapter's inputs that is dropped in training.
    pub dropout: f64,
    /// LoftQ: adapters start as a correction of what quantizing did to the base.
    pub loftq: bool,
    /// The ends of the module paths that get adapters, as names or regular expressions, or `all-linear`.
    pub targets: Vec<String>,
    /// Adapts only the last this many layers.
    pub layers: Option<usize>,
    /// The optimizer; see [`optimizer`](Self::optimizer()) for the default.
    pub optimizer: Option<Optimizer>,
    /// Rows in an update, on each GPU; see [`batch_size`](Self::batch_size()) for the default.
    pub batch_size: Option<usize>,
    /// Rows in a pass. Unset, tightfit takes as many of the longest row as fit in 512 tokens or `seq_len`, whichever
    /// is less, and the other runtimes take the whole batch.
    pub micro_batch: Option<usize>,
    /// The most tokens in a row; for inference, the context.
    pub seq_len: usize,
    /// Keeps only each layer's input, and runs the layer again in the backward pass. Without it, tightfit does so for
    /// as many layers as the ceiling requires.
    pub checkpointing: bool,
    /// Whether tightfit leaves frozen weights on disk.
    pub streaming: Streaming,
    /// For PyTorch on a quantized base: leaves out the f32 upcast of `prepare_model_for_kbit_training`.
    pub no_upcast: bool,
    /// For PyTorch: how many GPUs train together. The plan is for one of them.
    pub gpus: usize,
    /// What those share out.
    pub sharding: Sharding,
    /// Worker threads.
    pub threads: usize,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            runtime: Runtime::Tightfit,
            task: Task::Train,
            method: Method::Auto,
            quantization: Quantization::default(),
            dtype: None,
            rank: RANK,
            alpha: None,
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            rslora: false,
            dropout: 0.0,
            loftq: false,
            targets: vec![ALL_LINEAR.into()],
            layers: None,
            optimizer: None,
            batch_size: None,
            micro_batch: None,
            seq_len: 512,
            checkpointing: false,
            streaming: Streaming::Auto,
            no_upcast: false,
            gpus: 1,
            sharding: Sharding::Ddp,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

impl Job {
    /// The optimizer: by default 4-bit AdamW on tightfit, and the plain one elsewhere.
    pub fn optimizer(&self) -> Optimizer {
        self.optimizer.unwrap_or(if self.runtime == Runtime::Tightfit { Optimizer::Adamw4 } else { Optimizer::Adamw32 })
    }

    /// Rows in an update: by default 4, or 1 for inference, and at least a micro-batch.
    pub fn batch_size(&self) -> usize {
        let usual = if self.task == Task::Inference { 1 } else { 4 };
        self.batch_size.unwrap_or(self.micro_batch.unwrap_or(1).max(usual))
    }

    /// Alpha, with its default.
    pub fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(2.0 * if self.rslora { (RANK as f64).sqrt() } else { self.rank as f64 })
    }

    /// Whether it trains adapters.
    pub(crate) fn has_adapters(&self) -> bool {
        self.task == Task::Train && self.method != Method::Full
    }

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

    /// The formats that tightfit gives the weights, for the job of a [`Plan`](crate::Plan).
    #[doc(hidden)]
    pub fn storage(&self, model: &impl AsRef<Outline>) -> Result<Storage, Error> {
        let scheme = self.quantization.applied_to(model, self.quantization.quant.unwrap_or(Quant::None))?;
        Ok(Storage::new(scheme, self.dtype))
    }

    /// The bases that the method allows, the most accurate first.
    pub(crate) fn bases(&self, stored: Option<Quant>) -> Result<Vec<Quant>, Error> {
        let by_bits = self.quantization.bits.map(|bits| if bits > 4 { Quant::Int8 } else { Quant::Int4 });
        let floats = |bases| self.quantization.check_unused().map(|()| bases);
        match (self.method, self.quantization.quant.or(stored).or(by_bits)) {
            (Method::Full, _) if stored.is_some() => {
                refuse("method", "full needs a float base, but this model is stored quantized; use --method qlora")
            }
            (method @ (Method::Lora | Method::Full), Some(quant)) if quant != Quant::None && stored.is_none() => {
                refuse("quant", format!("{quant} contradicts --method {method}; use --method qlora"))
            }
            (Method::Qlora, Some(Quant::None)) => refuse("quant", "none contradicts --method qlora; use --method lora"),
            (Method::Lora, _) | (_, Some(Quant::None)) if self.loftq => {
                refuse("loftq", "needs a quantized base; use --method qlora")
            }
            _ if self.loftq && stored.is_some() => {
                refuse("loftq", "needs the original weights, but this model is stored quantized")
            }
            (_, None) if self.loftq => Ok(vec![self.four_bit_quant()]),
            (Method::Qlora, None) => Ok(vec![self.four_bit_quant()]),
            (Method::Auto, None) if self.task == Task::Train => {
                floats(vec![Quant::None, Quant::Int8, self.four_bit_quant()])
            }
            (_, None | Some(Quant::None)) => floats(vec![Quant::None]),
            (_, Some(quant)) => Ok(vec![quant]),
        }
    }

    /// The job on one of its bases, with its defaults filled in. Its micro-batch is left to the tactics.
    pub(crate) fn resolved(&self, quant: Quant, outline: &Outline, ceiling: &Ceiling) -> Self {
        let mut job = self.clone();
        (job.quantization.quant, job.batch_size) = (Some(quant), Some(self.batch_size()));
        if !matches!(job.method, Method::Full | Method::Dora) {
            job.method = if quant == Quant::None { Method::Lora } else { Method::Qlora };
        }
        job.optimizer = Some(self.optimizer()).filter(|_| self.task == Task::Train);
        job.alpha = Some(self.alpha()).filter(|_| self.has_adapters());
        job.dtype = self.dtype.or(match self.runtime {
            Runtime::Tightfit => self.trains_weights().then_some(Format::F32),
            _ if outline.dimensions().is_none() => None,
            // PyTorch's loss scaling, which f16 needs, refuses trained weights that are f16 themselves.
            Runtime::Pytorch if ceiling.predates_ampere && self.trains_weights() => Some(Format::F32),
            Runtime::Pytorch if ceiling.predates_ampere => Some(Format::F16),
            _ => Some(Format::Bf16),
        });
        job
    }

    /// Refuses a float format that the card cannot run this job in.
    pub(crate) fn validate_card(&self, ceiling: &Ceiling) -> Result<(), Error> {
        if self.runtime != Runtime::Pytorch || !ceiling.predates_ampere {
            return Ok(());
        }
        match self.dtype {
            Some(Format::Bf16 | Format::F16) if self.trains_weights() => {
                refuse("dtype", "must be f32 to train every weight on a card from before Ampere")
            }
            Some(Format::Bf16) => refuse("dtype", "bf16 needs an Ampere card or a later one; use f16 or f32"),
            _ => Ok(()),
        }
    }

    /// The shortest rows that are of any use: to be trained or evaluated, a language model needs a token to predict.
    pub(crate) fn shortest_row(&self, outline: &Outline) -> usize {
        if outline.has_head() && self.task != Task::Inference { 2 } else { 1 }
    }

    /// Checks everything that does not depend on the data.
    pub fn validate(&self, model: &impl AsRef<Outline>) -> Result<(), Error> {
        let outline = model.as_ref();
        self.validate_options(outline, outline.quantization().map(|scheme| scheme.code().into()))?;
        if self.has_adapters() { Targets::new(self, outline).map(drop) } else { Ok(()) }
    }

    /// All of that but the targets, which take a look at every tensor.
    pub(crate) fn validate_options(&self, outline: &Outline, stored: Option<Quant>) -> Result<(), Error> {
        refuse_given([("layers", self.layers.is_some() && outline.layers().is_empty())], "needs a model with layers")?;
        let ranges = [
            ("rank", self.rank, 1, 1 << 16),
            ("micro-batch", self.micro_batch.unwrap_or(1), 1, self.batch_size().clamp(1, MOST_ROWS)),
            ("batch-size", self.batch_size(), 1, MOST_ROWS),
            ("seq-len", self.seq_len, 1, MOST_TOKENS),
            ("layers", self.layers.unwrap_or(1), 1, outline.layers().len().max(1)),
            ("bits", self.quantization.bits.unwrap_or(1), 1, 16),
            ("gpus", self.gpus, 1, 1 << 16),
            ("threads", self.threads, 1, 1 << 12),
        ];
        let own_ranks = self.rank_pattern.iter().map(|&(_, rank)| ("rank-pattern", rank, 1, 1 << 16));
        for (option, value, least, most) in ranges.into_iter().chain(own_ranks) {
            if !(least..=most).contains(&value) {
                return refuse(option, format!("is {value}, but must be from {least} to {most}"));
            }
        }
        let own_alphas = self.alpha_pattern.iter().map(|&(_, alpha)| ("alpha-pattern", alpha));
        let mut alphas = self.alpha.map(|alpha| ("alpha", alpha)).into_iter().chain(own_alphas);
        if let Some((option, alpha)) = alphas.find(|&(_, alpha)| !(alpha > 0.0 && (alpha as f32).is_finite())) {
            return refuse(option, format!("is {alpha}, but must be finite and above 0"));
        }
        if !(0.0..1.0).contains(&(self.dropout as f32)) {
            return refuse("dropout", format!("is {}, but must be from 0 to below 1", self.dropout));
        }
        refuse_given([("dtype", self.dtype.is_some_and(|dtype| dtype.scheme().is_some()))], "must be a float format")?;
        self.validate_runtime()?;
        if self.trains_weights() {
            self.validate_full()?;
        }
        for quant in self.bases(stored)? {
            match stored {
                Some(_) => self.quantization.applied_to(outline, quant).map(drop)?,
                None => self.quantization.check_runtime(self.runtime, quant)?,
            }
        }
        Ok(())
    }

    fn validate_runtime(&self) -> Result<(), Error> {
        let given =
            [("no-upcast", self.no_upcast), ("gpus", self.gpus > 1), ("sharding", self.sharding != Sharding::Ddp)];
        refuse_given(given.into_iter().filter(|_| self.runtime != Runtime::Pytorch), "applies to --runtime pytorch")?;
        let streams = self.streaming == Streaming::On && self.runtime != Runtime::Tightfit;
        refuse_given([("streaming", streams)], "applies to --runtime tightfit")?;
        let unmodelled = [("dropout", self.dropout > 0.0), ("loftq", self.loftq)];
        refuse_given(
            unmodelled.into_iter().filter(|_| self.runtime != Runtime::Tightfit),
            "is planned only for --runtime tightfit",
        )?;
        let packs = self.runtime == Runtime::Mlx && self.optimizer() != Optimizer::Adamw32;
        refuse_given([("optimizer", packs)], "must be adamw32, as MLX has no packed moments")
    }

    fn validate_full(&self) -> Result<(), Error> {
        if self.dtype == Some(Format::F16) && self.runtime == Runtime::Tightfit {
            return refuse("dtype", "f16 has too little range to train in; use f32 or bf16");
        }
        refuse_given(
            [("streaming", self.streaming == Streaming::On)],
            "needs frozen weights, and --method full has none",
        )?;
        let given = [
            ("rank", self.rank != RANK),
            ("alpha", self.alpha.is_some()),
            ("rank-pattern", !self.rank_pattern.is_empty()),
            ("alpha-pattern", !self.alpha_pattern.is_empty()),
            ("rslora", self.rslora),
            ("dropout", self.dropout != 0.0),
            ("loftq", self.loftq),
            ("targets", self.targets != [ALL_LINEAR]),
            ("layers", self.layers.is_some()),
        ];
        refuse_given(given, "applies to adapters, and --method full has none")
    }
}
