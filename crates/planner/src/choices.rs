//! The options that take one of a few names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tightfit_optim4bit::Precision;
use tightfit_quant_core::Code;

/// An enum whose variants have one name for flags, JSON and display.
macro_rules! choices {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)*
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl FromStr for $name {
            type Err = String;
            fn from_str(text: &str) -> Result<Self, String> {
                match text.to_ascii_lowercase().as_str() {
                    $($text => Ok(Self::$variant),)*
                    _ => Err(format!("choose one of {}", [$($text),*].join(", "))),
                }
            }
        }
    };
}

choices! {
    /// What is trained, on what base.
    Method {
        /// LoRA on the float base if it fits, else on an INT8 base, else on an NF4 base.
        Auto = "auto",
        /// Adapters on a float base.
        Lora = "lora",
        /// Adapters on a quantized base, by default NF4.
        Qlora = "qlora",
        /// Adapters that also learn each row's length, on a float base unless a code is asked for.
        Dora = "dora",
        /// Every weight; on tightfit, in f32 unless bf16 is asked for.
        Full = "full",
    }
}

choices! {
    /// The code of a quantized base.
    Quant {
        /// Floats.
        None = "none",
        /// NormalFloat4, in blocks of 64.
        Nf4 = "nf4",
        /// bitsandbytes' 4-bit float, in blocks of 64.
        Fp4 = "fp4",
        /// 4-bit integers, affine, in blocks of 64.
        Int4 = "int4",
        /// 8-bit integers, symmetric, with a scale for each row.
        Int8 = "int8",
    }
}

choices! {
    /// AdamW, by the width of its moments.
    Optimizer {
        /// About 1.1 bytes a weight.
        Adamw4 = "adamw4",
        /// About 2.1 bytes a weight.
        Adamw8 = "adamw8",
        /// 8 bytes a weight.
        Adamw32 = "adamw32",
    }
}

choices! {
    /// The software that runs the job.
    Runtime {
        /// This project's trainer, on the CPU.
        Tightfit = "tightfit",
        /// transformers, PEFT and bitsandbytes on a GPU.
        Pytorch = "pytorch",
        /// mlx-lm on a Mac. Nobody has checked these plans against a run.
        Mlx = "mlx",
    }
}

choices! {
    /// What the job does.
    Task {
        /// Fine-tuning.
        Train = "train",
        /// The loss on held-out data.
        Evaluate = "evaluate",
        /// Generation, with a cache of keys and values.
        Inference = "inference",
        /// Writing a merged model, a tensor at a time.
        Export = "export",
    }
}

choices! {
    /// Whether frozen weights stay on disk until a pass needs them.
    Streaming {
        /// As many as the ceiling requires.
        Auto = "auto",
        /// All of them.
        On = "on",
        /// None.
        Off = "off",
    }
}

choices! {
    /// What several GPUs share out.
    Sharding {
        /// Nothing: each has a copy of everything.
        Ddp = "ddp",
        /// The moments.
        Zero1 = "zero1",
        /// The gradients too.
        Zero2 = "zero2",
        /// The weights too.
        Zero3 = "zero3",
        /// The same as `Zero3`.
        Fsdp = "fsdp",
    }
}

impl From<Code> for Quant {
    fn from(code: Code) -> Self {
        code.to_string().parse().expect("every code is a choice")
    }
}

impl Optimizer {
    /// The formats of its moments.
    pub fn precision(self) -> Precision {
        match self {
            Self::Adamw4 => Precision::BITS_4,
            Self::Adamw8 => Precision::BITS_8,
            Self::Adamw32 => Precision::BITS_32,
        }
    }
}
