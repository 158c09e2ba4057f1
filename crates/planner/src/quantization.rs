//! How a base is quantized, as the user states it.

use serde::{Deserialize, Serialize};
use tightfit_model::Outline;
use tightfit_quant_core::{Code, Format, Grouping, Scheme, Symmetry};

use crate::error::{refuse, refuse_given};
use crate::{Error, Quant, Runtime};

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
    /// For MLX, the bits in a code; unset, 4 or 8, as `quant` says.
    pub bits: Option<usize>,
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
    pub(crate) fn applied_to(&self, model: &impl AsRef<Outline>, quant: Quant) -> Result<Option<Scheme>, Error> {
        let Some(stored) = model.as_ref().quantization() else { return self.scheme(quant) };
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

    /// Refuses a format that the runtime does not have.
    pub(crate) fn check_runtime(&self, runtime: Runtime, quant: Quant) -> Result<(), Error> {
        let Some(scheme) = self.scheme(quant)? else { return Ok(()) };
        refuse_given([("bits", self.bits.is_some() && runtime != Runtime::Mlx)], "applies to --runtime mlx")?;
        match runtime {
            Runtime::Tightfit => Ok(()),
            Runtime::Pytorch if quant == Quant::Int4 => refuse("quant", "int4 is not in bitsandbytes; use nf4 or fp4"),
            Runtime::Pytorch => {
                let usual = Scheme::new(scheme.code());
                let given = [
                    ("block-size", scheme.grouping() != usual.grouping()),
                    ("symmetry", scheme.symmetry() != usual.symmetry()),
                ];
                refuse_given(given, "cannot be chosen in transformers' BitsAndBytesConfig")
            }
            Runtime::Mlx if !matches!(quant, Quant::Int4 | Quant::Int8) => {
                refuse("quant", format!("{quant} is not in MLX; use int4, int8 or --bits"))
            }
            Runtime::Mlx => {
                let given = [
                    ("block-size", !matches!(self.block_size, None | Some(Grouping::Block(_)))),
                    ("symmetry", !matches!(self.symmetry, None | Some(Symmetry::Affine))),
                ];
                refuse_given(given, "has a value that MLX lacks: its weights are affine, in groups")
            }
        }
    }

    /// MLX's bits in a code, and weights in a group.
    pub(crate) fn affine(&self) -> (usize, usize) {
        let group = if let Some(Grouping::Block(group)) = self.block_size { group } else { 64 };
        (self.bits.unwrap_or(if self.quant == Some(Quant::Int8) { 8 } else { 4 }), group)
    }

    /// Refuses settings that would have no effect on a base that is not being quantized.
    pub(crate) fn check_unused(&self) -> Result<(), Error> {
        let given = [
            ("block-size", self.block_size.is_some()),
            ("symmetry", self.symmetry.is_some()),
            ("no-double-quant", self.no_double_quant),
            ("bits", self.bits.is_some()),
        ];
        refuse_given(given, "applies to a quantized base; choose one with --quant")
    }
}
