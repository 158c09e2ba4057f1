//! How a base is quantized, as the user states it.

use std::fmt;

use serde::{Deserialize, Serialize};
use tightfit_model::Outline;
use tightfit_quant_core::{Code, Format, Grouping, Scheme, Symmetry};

use crate::error::{refuse, refuse_if_set};
use crate::{Error, Quant, Runtime, Setting, message};

/// The number of weights that share a scale in MLX, unless `block_size` gives another.
const MLX_GROUP_SIZE: usize = 64;

/// How the base is to be quantized. A field that is unset takes the default of the chosen code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Quantization {
    /// The code of the quantized weights. If it is unset, the method chooses one.
    pub quant: Option<Quant>,
    /// Which weights share a scale.
    pub block_size: Option<Grouping>,
    /// Where an integer code's levels sit.
    pub symmetry: Option<Symmetry>,
    /// Keeps the scales of blocks as f32. Otherwise they are quantized too, unless they are affine.
    pub no_double_quant: bool,
    /// The bits in a code, for MLX only. If it is unset, there are 4 or 8, as `quant` says.
    pub bits: Option<usize>,
}

/// The format of MLX's quantized weights, which are always affine.
pub(crate) struct MlxFormat {
    /// The bits in a code.
    pub bits: usize,
    /// The number of weights that share a scale and an offset.
    pub group_size: usize,
}

impl fmt::Display for MlxFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bits, affine, in groups of {}", self.bits, self.group_size)
    }
}

impl Quantization {
    /// The scheme that these settings give with `quant` as the code, or `None` for [`Quant::None`] and
    /// [`Quant::Gguf`].
    ///
    /// # Errors
    ///
    /// Returns [`Error::Format`] if the code cannot have this block size or this symmetry.
    pub fn scheme(&self, quant: Quant) -> Result<Option<Scheme>, Error> {
        let usual = match quant {
            Quant::None | Quant::Gguf => return Ok(None),
            Quant::Nf4 => Scheme::new(Code::Nf4),
            Quant::Fp4 => Scheme::new(Code::Fp4),
            Quant::Int4 => Scheme::new(Code::Int4).with_symmetry(Symmetry::Affine),
            Quant::Int8 => Scheme::new(Code::Int8),
        };
        let grouping = self.block_size.unwrap_or(usual.grouping());
        let symmetry = self.symmetry.unwrap_or(usual.symmetry());
        let can_quantize_scales = matches!(grouping, Grouping::Block(_)) && symmetry != Symmetry::Affine;
        let double_quant = can_quantize_scales && !self.no_double_quant;
        let scheme = usual.with_grouping(grouping).with_symmetry(symmetry).with_double_quant(double_quant);
        // Only a valid scheme has a footprint.
        Format::from(scheme).footprint(&[])?;
        Ok(Some(scheme))
    }

    /// The scheme that loading `model` quantizes its weights with.
    ///
    /// A model that is stored quantized is loaded as it is. The result is then `None`, and settings that ask for
    /// another scheme than the stored one are refused.
    pub(crate) fn scheme_for_loading(&self, model: &Outline, quant: Quant) -> Result<Option<Scheme>, Error> {
        let is_plain = self.block_size.is_none() && self.symmetry.is_none() && !self.no_double_quant;
        let (stored, agrees) = match model.quantization() {
            Some(stored) => {
                let agrees = quant == stored.code().into()
                    && self.block_size.is_none_or(|grouping| grouping == stored.grouping())
                    && self.symmetry.is_none_or(|symmetry| symmetry == stored.symmetry())
                    && !(self.no_double_quant && stored.double_quant());
                (Format::from(stored).to_string(), agrees)
            }
            None if model.is_quantized() => ("GGUF's blocks".into(), quant == Quant::Gguf && is_plain),
            None => return self.scheme(quant),
        };
        if agrees {
            return Ok(None);
        }
        let problem = format!("and its options cannot change a model that is stored as {stored}");
        refuse("quant", format!("{problem}. Leave them out, or use the unquantized model"))
    }

    /// Refuses a format that the runtime does not have.
    pub(crate) fn check_runtime(&self, runtime: Runtime, quant: Quant) -> Result<(), Error> {
        if quant == Quant::Gguf {
            return refuse("quant", "gguf applies only to a model that is a quantized GGUF file");
        }
        let Some(scheme) = self.scheme(quant)? else { return Ok(()) };
        if self.bits.is_some() && runtime != Runtime::Mlx {
            return refuse("bits", message!("applies only to {}", Setting::with_value("runtime", Runtime::Mlx)));
        }
        match runtime {
            Runtime::Tightfit => Ok(()),
            Runtime::Pytorch if quant == Quant::Int4 => refuse("quant", "int4 is not in bitsandbytes; use nf4 or fp4"),
            Runtime::Pytorch => {
                let usual = Scheme::new(scheme.code());
                let unusual = [
                    ("block_size", scheme.grouping() != usual.grouping()),
                    ("symmetry", scheme.symmetry() != usual.symmetry()),
                ];
                refuse_if_set(&unusual, "cannot be chosen in transformers' BitsAndBytesConfig")
            }
            Runtime::Mlx if !matches!(quant, Quant::Int4 | Quant::Int8) => {
                refuse("quant", message!("{quant} is not in MLX; use int4, int8 or {}", Setting::named("bits")))
            }
            Runtime::Mlx => {
                let unsupported = [
                    ("block_size", !matches!(self.block_size, None | Some(Grouping::Block(_)))),
                    ("symmetry", !matches!(self.symmetry, None | Some(Symmetry::Affine))),
                ];
                refuse_if_set(&unsupported, "has a value that MLX lacks: its weights are affine, in groups")
            }
        }
    }

    /// Refuses the settings that would have no effect, given that the base is not quantized.
    pub(crate) fn check_unused(&self) -> Result<(), Error> {
        let options = [
            ("block_size", self.block_size.is_some()),
            ("symmetry", self.symmetry.is_some()),
            ("no_double_quant", self.no_double_quant),
            ("bits", self.bits.is_some()),
        ];
        refuse_if_set(
            &options,
            message!("applies only to a quantized base; choose one with {}", Setting::named("quant")),
        )
    }

    /// The format that these settings give in MLX.
    pub(crate) fn mlx_format(&self) -> MlxFormat {
        let bits_of_code = if self.quant == Some(Quant::Int8) { 8 } else { 4 };
        let group_size = match self.block_size {
            Some(Grouping::Block(size)) => size,
            _ => MLX_GROUP_SIZE,
        };
        MlxFormat { bits: self.bits.unwrap_or(bits_of_code), group_size }
    }
}
