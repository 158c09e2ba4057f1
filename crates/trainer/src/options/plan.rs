//! The options of planning.

use tightfit_planner::internal::message;
use tightfit_planner::{Runtime, Setting, Sharding};

use super::JobOptions;
use super::checks::{check_model, check_threads};
use super::named::{Field, NamedOptions};
use crate::Error;

/// Which run to plan, and for what machine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct PlanOptions {
    /// A Hugging Face id, a built-in name, a folder, a `config.json` or a `.safetensors` file; or a size (`7B`), a count
    /// (`params:1.7M`), or linear layers as outputs by inputs with an optional count (`8x4096x1024,512x4096`).
    pub model: String,
    /// Plans generation instead of training, with the job's `seq_len` as the context.
    pub inference: bool,
    /// The software that runs the job. The default is tightfit, or PyTorch if `device` is a catalogued card.
    pub runtime: Option<Runtime>,
    /// A device to plan for instead of this machine, such as `rtx3060-12gb` or `mac-16gb`; or one of this
    /// machine's, named as a [`Device`](super::Device) is.
    pub device: Option<String>,
    /// For PyTorch, how many GPUs train together. The plan and the batch size are for one of them.
    pub gpus: usize,
    /// What several GPUs share out. The default is nothing.
    pub sharding: Sharding,
    /// For PyTorch, leaves out the f32 upcast of `prepare_model_for_kbit_training`.
    pub no_upcast: bool,
    /// For MLX, the bits in a quantized weight. The block size is then MLX's group size.
    pub bits: Option<usize>,
    /// The branch, tag or commit of a Hugging Face id. The default is `main`.
    pub revision: Option<String>,
    /// The options that decide the memory.
    pub job: JobOptions,
}

impl Default for PlanOptions {
    fn default() -> Self {
        Self {
            model: String::new(),
            inference: false,
            runtime: None,
            device: None,
            gpus: 1,
            sharding: Sharding::Ddp,
            no_upcast: false,
            bits: None,
            revision: None,
            job: JobOptions::default(),
        }
    }
}

impl PlanOptions {
    /// Plans the training of `model` on this machine.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model)?;
        self.job.loss.validate()?;
        check_threads(self.job.resources.threads)
    }

    /// Checks options that are to be planned on every built-in model.
    pub(crate) fn validate_without_model(&self) -> Result<(), Error> {
        let refuse = |name| {
            let setting = Setting::named(name);
            Err(Error::Usage(message!("{} is for the plan of one model, and not for the list of all", setting)))
        };
        if !self.model.is_empty() {
            return refuse("model");
        }
        if self.revision.is_some() {
            return refuse("revision");
        }
        if self.job.jobs().nth(1).is_some() {
            return Err(Error::Usage("name a model to compare lists of ranks, lengths or micro-batches".into()));
        }
        check_threads(self.job.resources.threads)
    }
}

impl NamedOptions for PlanOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("model", &mut self.model),
            Field::new("inference", &mut self.inference),
            Field::new("runtime", &mut self.runtime),
            Field::new("device", &mut self.device),
            Field::new("gpus", &mut self.gpus),
            Field::new("sharding", &mut self.sharding),
            Field::new("no_upcast", &mut self.no_upcast),
            Field::new("bits", &mut self.bits),
            Field::new("revision", &mut self.revision),
        ];
        fields.extend(self.job.named_fields());
        fields
    }
}
