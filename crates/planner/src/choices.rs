//! The settings that take one of a few names.
//!
//! Each has one lower-case name, which it displays and is stored as. Parsing accepts that name in any letter case.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};
use tightfit_model::Outline;
use tightfit_optim4bit::Precision as MomentPrecision;
use tightfit_quant_core::Code;

/// The error for a name that is none of `T`'s.
fn unknown_name<T: VariantNames>(_name: &str) -> String {
    format!("choose one of {}", T::VARIANTS.join(", "))
}

/// What training minimises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Objective {
    /// Supervised training: the cross-entropy of the answers' tokens.
    #[default]
    Sft,
    /// Direct preference optimisation, which makes the chosen answer gain on the rejected one against a reference.
    Dpo,
    /// Odds-ratio preference optimisation: supervised training on the chosen answer, and a penalty on the other's odds.
    Orpo,
    /// Simple preference optimisation, which compares the two answers' mean log-probabilities.
    Simpo,
    /// Kahneman-Tversky optimisation, for single answers that are marked as good or bad.
    Kto,
}

impl Objective {
    /// Whether each row is a prompt with two answers.
    pub fn has_pairs(self) -> bool {
        matches!(self, Self::Dpo | Self::Orpo | Self::Simpo)
    }

    /// Whether it measures an answer against what a reference model makes of it.
    pub fn has_reference(self) -> bool {
        matches!(self, Self::Dpo | Self::Kto)
    }

    /// Whether it is [`Sft`](Self::Sft).
    pub fn is_supervised(&self) -> bool {
        *self == Self::Sft
    }
}

/// What is trained, and on what base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Method {
    /// LoRA on the float base if that fits, else on an INT8 base if that fits, and else on an NF4 base.
    Auto,
    /// Adapters on a float base.
    Lora,
    /// Adapters on a quantized base, which is NF4 by default.
    Qlora,
    /// Adapters that also learn the norm of each row. The base is in floats unless the job asks for a code.
    Dora,
    /// Every weight is trained. tightfit holds them in f32 unless the job asks for bf16.
    Full,
}

/// The code of a quantized base.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Quant {
    /// The base stays in floats.
    None,
    /// NormalFloat4, in blocks of 64.
    Nf4,
    /// bitsandbytes' 4-bit float, in blocks of 64.
    Fp4,
    /// Affine 4-bit integers, in blocks of 64.
    Int4,
    /// Symmetric 8-bit integers, with a scale for each row.
    Int8,
    /// The blocks that a quantized GGUF file has. No other model can be put in those.
    Gguf,
}

/// The optimizer, which is always AdamW. The variants differ in how many bits its moments have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Optimizer {
    /// 4-bit moments, which take about 1.1 bytes for each trained weight.
    Adamw4,
    /// 8-bit moments, which take about 2.1 bytes for each trained weight.
    Adamw8,
    /// f32 moments, which take 8 bytes for each trained weight.
    Adamw32,
}

/// The arithmetic of the large products. How the weights are stored is another choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Precision {
    /// The fastest of the others that has been tried on this kind of CPU, and found to train as well as f32.
    Auto,
    /// All arithmetic is in f32.
    F32,
    /// The products with the weights and those of attention multiply in bf16, and sum in f32.
    Bf16,
    /// The products with the weights multiply in f16, and sum in f32. Only a GPU with cooperative matrices has this.
    F16,
    /// The products with frozen weights multiply bytes.
    Int8,
}

/// The software that runs the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Runtime {
    /// This project's trainer.
    Tightfit,
    /// transformers, PEFT and bitsandbytes, on a GPU.
    Pytorch,
    /// mlx-lm, on a Mac. These plans have not been checked against a run.
    Mlx,
}

/// What the job does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Task {
    /// It fine-tunes the model.
    Train,
    /// It measures the loss on held-out data.
    Evaluate,
    /// It generates text, with a cache of keys and values.
    Inference,
    /// It writes a merged model, one tensor at a time.
    Export,
}

/// Whether frozen weights stay on disk until a pass needs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Streaming {
    /// Only as many weights are streamed as the ceiling requires.
    Auto,
    /// All frozen weights are streamed.
    On,
    /// All weights stay in memory.
    Off,
}

/// What several GPUs divide among themselves, so that each holds only a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = String, parse_err_fn = unknown_name::<Self>)]
#[non_exhaustive]
pub enum Sharding {
    /// Nothing is divided: each GPU has a copy of everything.
    Ddp,
    /// The optimizer's moments are divided.
    Zero1,
    /// The moments and the gradients are divided.
    Zero2,
    /// The moments, the gradients and the weights are divided.
    Zero3,
    /// This is PyTorch's name for [`Zero3`](Self::Zero3).
    Fsdp,
}

impl Quant {
    /// The code in which a model is stored, if it is stored quantized.
    pub(crate) fn stored_in(model: &Outline) -> Option<Self> {
        model.quantization().map(|scheme| scheme.code().into()).or(model.block_type().map(|_| Self::Gguf))
    }
}

impl From<Code> for Quant {
    fn from(code: Code) -> Self {
        code.to_string().parse().expect("every code has a variant of the same name")
    }
}

impl Optimizer {
    /// The formats of the optimizer's two moments.
    pub fn precision(self) -> MomentPrecision {
        match self {
            Self::Adamw4 => MomentPrecision::BITS_4,
            Self::Adamw8 => MomentPrecision::BITS_8,
            Self::Adamw32 => MomentPrecision::BITS_32,
        }
    }
}
