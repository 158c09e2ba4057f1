//! The options that say how the base model's weights are stored in memory.

use tightfit_planner::{Format, Grouping, Quant, Quantization, Symmetry};

use super::named::{Field, NamedOptions};

/// How the base is quantized. What is unset takes the code's default.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct QuantOptions {
    /// The code of the quantized weights. If it is unset, the command or the method chooses.
    pub quant: Option<Quant>,
    /// Which weights share a scale. The default is blocks of 64, or a channel for INT8.
    pub block_size: Option<Grouping>,
    /// Where the levels of an integer code sit. The default is affine for INT4 and symmetric for INT8.
    pub symmetry: Option<Symmetry>,
    /// Keeps the blocks' scales as f32, instead of quantizing them too.
    pub no_double_quant: bool,
}

impl QuantOptions {
    pub(crate) fn quantization(&self) -> Quantization {
        let mut quantization = Quantization::default();
        quantization.quant = self.quant;
        quantization.block_size = self.block_size;
        quantization.symmetry = self.symmetry;
        quantization.no_double_quant = self.no_double_quant;
        quantization
    }
}

/// The type of the matrices that are not quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    /// The type that each matrix has in the model's files.
    Stored,
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
}

/// How the base is stored in memory.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct BaseOptions {
    /// How its linear layers are quantized.
    pub quant: QuantOptions,
    /// The type of the matrices that stay floats. The default is the stored type, or f32 for full fine-tuning.
    pub dtype: Option<Dtype>,
}

impl BaseOptions {
    pub(crate) fn quantization(&self) -> Quantization {
        self.quant.quantization()
    }

    /// Whether the options ask for floats in so many words.
    pub(crate) fn keeps_floats(&self) -> bool {
        self.dtype.is_some() || self.quant.quant == Some(Quant::None)
    }

    /// The format of float matrices, where `None` means the stored one. If `dtype` is unset, it is `default`.
    pub(crate) fn floats(&self, default: Option<Format>) -> Option<Format> {
        match self.dtype {
            None => default,
            Some(Dtype::Stored) => None,
            Some(Dtype::F32) => Some(Format::F32),
            Some(Dtype::F16) => Some(Format::F16),
            Some(Dtype::Bf16) => Some(Format::Bf16),
        }
    }
}

impl NamedOptions for QuantOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("quant", &mut self.quant),
            Field::new("block_size", &mut self.block_size),
            Field::new("symmetry", &mut self.symmetry),
            Field::new("no_double_quant", &mut self.no_double_quant),
        ]
    }
}

impl NamedOptions for BaseOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![Field::new("dtype", &mut self.dtype)];
        fields.extend(self.quant.named_fields());
        fields
    }
}
