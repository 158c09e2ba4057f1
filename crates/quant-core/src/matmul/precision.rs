//! The arithmetic of a product, and the kernel that it runs on.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::simd::Bf16Backend;
use crate::{Error, Isa};

/// The arithmetic of one product. The operands and the result are stored as they are at any precision.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Display, EnumString, VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = Error, parse_err_fn = unknown_name)]
#[non_exhaustive]
pub enum Precision {
    /// Values are multiplied and summed in f32.
    #[default]
    F32,
    /// Both operands are rounded to bf16, and their products are summed in f32. Not every CPU has this.
    Bf16,
    /// Both operands are rounded to bytes, in groups of 64 values along the summed axis. Each group is summed exactly
    /// in integers, and the groups in f32. The left operand's largest value in each group is not rounded.
    ///
    /// A product of up to eight rows has groups of 16 instead. It rounds the left operand to 7 bits, or to twice as many
    /// in a group that is far larger than the rest.
    ///
    /// Magnitudes must lie between about 1e-30 and 1e30. Smaller ones may count as zeros, and larger ones may overflow.
    Int8,
    /// Both operands are rounded to f16, and their products are summed in f32. Only some GPUs have this.
    F16,
}

fn unknown_name(name: &str) -> Error {
    Error::Setting { name: "the precision", value: format!("{name:?}"), needed: "f32, bf16, int8 or f16" }
}

impl Isa {
    /// The precisions that this instruction set has on this CPU. All have f32 and int8.
    pub fn precisions(self) -> impl Iterator<Item = Precision> {
        Precision::VARIANTS.iter().copied().filter(move |&precision| self.has(precision))
    }

    /// Checks that `precision` is one of the [`precisions`](Self::precisions).
    ///
    /// # Errors
    /// [`Error::Precision`], which lists those.
    pub fn require(self, precision: Precision) -> Result<(), Error> {
        if self.has(precision) { Ok(()) } else { Err(Error::Precision { precision, isa: self }) }
    }

    fn has(self, precision: Precision) -> bool {
        match precision {
            Precision::F32 | Precision::Int8 => true,
            Precision::Bf16 => Bf16Backend::of(self).is_some(),
            Precision::F16 => false,
        }
    }

    /// The precisions as a list for a message.
    pub(crate) fn precision_names(self) -> String {
        let names: Vec<String> = self.precisions().map(|precision| precision.to_string()).collect();
        names.join(" and ")
    }
}

/// Evaluates `$body` with `$kernel` bound to the kernel for a [`Precision`] on an [`Isa`], which must have it.
macro_rules! with_kernel {
    ($precision:expr, $isa:expr, |$kernel:ident| $body:expr) => {
        match $precision {
            $crate::Precision::F32 => $crate::with_simd!($isa, |simd| {
                let $kernel = $crate::matmul::f32_kernel::F32Kernel(simd);
                $body
            }),
            $crate::Precision::Bf16 => $crate::with_bf16_dot!($isa, |dot| {
                let $kernel = $crate::matmul::bf16_kernel::Bf16Kernel(dot);
                $body
            }),
            $crate::Precision::Int8 => $crate::with_byte_dot!($isa, |dot| {
                let $kernel = $crate::matmul::int8_kernel::Int8Kernel(dot);
                $body
            }),
            $crate::Precision::F16 => unreachable!("no CPU has f16"),
        }
    };
}
pub(super) use with_kernel;
