//! A job as the user states it.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tightfit_model::Architecture;
use tightfit_optim4bit::Precision;
use tightfit_quant_core::{Code, Format, Grouping, Scheme, Symmetry};

use crate::Error;
use crate::error::refuse;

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
        /// Every weight, in f32 unless bf16 is asked for.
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

/// How the base is to be quantized. What is unset takes the code's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Quantization {
    /// The code; unset, the method chooses.
    pub quant: Option<Quant>,
    /// Which weights share a scale.
    pub block_size: Option<Grouping>,
    /// Where an integer code's levels sit.
    pub symmetry: Option<Symmetry>,
    /// Keeps the scales of blocks as f32. Otherwise they are quantized too, unless they are affine.
    pub no_double_quant: bool,
}

impl Quantization {
    /// The scheme that these settings give with `quant` as the code.
    pub fn scheme(&self, quant: Quant) -> Result<Option<Scheme>, Error> {
        let scheme = match quant {
            Quant::None => return Ok(None),
            Quant::Nf4 => Scheme::new(Code::Nf4),
            Quant::Fp4 => Scheme::new(Code::Fp4),
            Quant::Int4 => Scheme::new(Code::Int4).with_symmetry(Symmetry::Affine),
            Quant::Int8 => Scheme::new(Code::Int8),
        };
        let (grouping, symmetry) =
            (self.block_size.unwrap_or(scheme.grouping()), self.symmetry.unwrap_or(scheme.symmetry()));
        let nested = !self.no_double_quant && matches!(grouping, Grouping::Block(_)) && symmetry != Symmetry::Affine;
        let scheme = scheme.with_grouping(grouping).with_symmetry(symmetry).with_double_quant(nested);
        Format::from(scheme).footprint(&[])?;
        Ok(Some(scheme))
    }

    /// The scheme to load a model in: none if it is stored quantized, in which case these settings must agree with it.
    pub fn applied_to(&self, architecture: &Architecture, quant: Quant) -> Result<Option<Scheme>, Error> {
        let Some(stored) = architecture.quantization() else { return self.scheme(quant) };
        let agrees = quant == stored.code().into()
            && self.block_size.is_none_or(|grouping| grouping == stored.grouping())
            && self.symmetry.is_none_or(|symmetry| symmetry == stored.symmetry())
            && !(self.no_double_quant && stored.double_quant());
        let problem = format!(
            "and its options cannot change a model that is stored as {}. Leave them out, or use the unquantized model",
            Format::from(stored)
        );
        if agrees { Ok(None) } else { refuse("quant", problem) }
    }

    /// Refuses settings that would have no effect on a base that is not being quantized.
    pub fn check_unused(&self) -> Result<(), Error> {
        let given = [
            ("block-size", self.block_size.is_some()),
            ("symmetry", self.symmetry.is_some()),
            ("no-double-quant", self.no_double_quant),
        ];
        refuse_given(given, "applies to a quantized base; choose one with --quant")
    }
}

fn refuse_given(options: impl IntoIterator<Item = (&'static str, bool)>, problem: &str) -> Result<(), Error> {
    options.into_iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(option, _)| refuse(option, problem))
}

/// The settings that decide a run's memory. Start from `Job::default()`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Job {
    /// What is trained, on what base.
    pub method: Method,
    /// How the base is quantized.
    pub quantization: Quantization,
    /// The format of float matrices; unset, as stored.
    pub dtype: Option<Format>,
    /// The adapters' rank.
    pub rank: usize,
    /// The update is scaled by this over the rank; unset, twice the rank.
    pub alpha: Option<f64>,
    /// The ends of the module paths that get adapters, or `all-linear`.
    pub targets: Vec<String>,
    /// Adapts only the last this many layers.
    pub layers: Option<usize>,
    /// The optimizer.
    pub optimizer: Optimizer,
    /// Rows in an update.
    pub batch_size: usize,
    /// Rows in a pass; unset, as many of the longest row as fit in 512 tokens or `seq_len`, whichever is less.
    pub micro_batch: Option<usize>,
    /// The most tokens in a row.
    pub seq_len: usize,
    /// Keeps only each layer's input, and runs the layer again in the backward pass.
    pub checkpointing: bool,
    /// Worker threads.
    pub threads: usize,
}

pub(crate) const ALL_LINEAR: &str = "all-linear";

impl Default for Job {
    fn default() -> Self {
        Self {
            method: Method::Auto,
            quantization: Quantization::default(),
            dtype: None,
            rank: 16,
            alpha: None,
            targets: vec![ALL_LINEAR.into()],
            layers: None,
            optimizer: Optimizer::Adamw4,
            batch_size: 4,
            micro_batch: None,
            seq_len: 512,
            checkpointing: false,
            threads: std::thread::available_parallelism().map_or(1, usize::from),
        }
    }
}

impl Job {
    /// The bases that the method allows, the most accurate first.
    pub(crate) fn bases(&self, architecture: &Architecture) -> Result<Vec<Quant>, Error> {
        let stored = architecture.quantization().map(|scheme| Quant::from(scheme.code()));
        Ok(match (self.method, self.quantization.quant.or(stored)) {
            (method @ (Method::Lora | Method::Full), _) if stored.is_some() => {
                return refuse(
                    "method",
                    format!("{method} needs a float base, but this model is stored quantized; use --method qlora"),
                );
            }
            (method @ (Method::Lora | Method::Full), Some(quant)) if quant != Quant::None => {
                return refuse("quant", format!("{quant} contradicts --method {method}; use --method qlora"));
            }
            (Method::Qlora, Some(Quant::None)) => {
                return refuse("quant", "none contradicts --method qlora; use --method lora");
            }
            (Method::Qlora, None) => vec![Quant::Nf4],
            (Method::Lora | Method::Full, _) | (_, Some(Quant::None)) => {
                self.quantization.check_unused().map(|()| vec![Quant::None])?
            }
            (_, Some(quant)) => vec![quant],
            (Method::Auto, None) => {
                self.quantization.check_unused().map(|()| vec![Quant::None, Quant::Int8, Quant::Nf4])?
            }
        })
    }

    fn validate_full(&self) -> Result<(), Error> {
        if self.dtype == Some(Format::F16) {
            return refuse("dtype", "f16 has too little range to train in; use f32 or bf16");
        }
        let default = Self::default();
        let given = [
            ("rank", self.rank != default.rank),
            ("alpha", self.alpha.is_some()),
            ("targets", self.targets != default.targets),
            ("layers", self.layers.is_some()),
        ];
        refuse_given(given, "applies to adapters, and --method full has none")
    }

    /// Checks everything that does not depend on the data.
    pub fn validate(&self, architecture: &Architecture) -> Result<(), Error> {
        let ranges = [
            ("rank", self.rank, 1, 1 << 16),
            ("batch-size", self.batch_size, 1, 1 << 20),
            ("micro-batch", self.micro_batch.unwrap_or(1), 1, self.batch_size),
            ("seq-len", self.seq_len, 2, 1 << 24),
            ("layers", self.layers.unwrap_or(1), 1, architecture.dimensions().layers),
            ("threads", self.threads, 1, 1 << 12),
        ];
        for (option, value, least, most) in ranges {
            if !(least..=most).contains(&value) {
                return refuse(option, format!("is {value}, but must be from {least} to {most}"));
            }
        }
        if let Some(alpha) = self.alpha.filter(|&alpha| !(alpha > 0.0 && (alpha as f32).is_finite())) {
            return refuse("alpha", format!("is {alpha}, but must be finite and above 0"));
        }
        if self.dtype.is_some_and(|format| format.scheme().is_some()) {
            return refuse("dtype", "must be a float format");
        }
        if self.method == Method::Full {
            self.validate_full()?;
        }
        self.bases(architecture)?
            .into_iter()
            .try_for_each(|quant| self.quantization.applied_to(architecture, quant).map(drop))?;
        crate::recipe::adapted(self, architecture).map(drop)
    }
}
