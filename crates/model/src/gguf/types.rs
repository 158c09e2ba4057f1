//! The types of a GGUF file's tensors, and which of them each tensor takes in an export.

use tightfit_quant_core::{BlockType, Format};

use crate::{Architecture, LayerSlot, Projection, Slot, TensorSpec};

/// The name of each type of tensor, by its number. Those that llama.cpp has dropped are empty.
const TYPE_NAMES: [&str; 41] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4",
];
/// llama.cpp takes a Llama or a Qwen2 with this many layers and shared key heads for one of 70B.
const LAYERS_OF_70B: usize = 80;

fn readable_formats() -> impl Iterator<Item = Format> {
    [Format::F32, Format::F16, Format::Bf16].into_iter().chain(BlockType::ALL.iter().map(|&blocks| blocks.into()))
}

/// The number that GGUF gives a format of floats or of blocks.
pub(super) fn type_id(format: Format) -> u32 {
    let name = format.to_string();
    TYPE_NAMES.iter().position(|known| known.eq_ignore_ascii_case(&name)).expect("GGUF has the format") as u32
}

/// The format with this number. The error continues the sentence "tensor `name` …".
pub(super) fn format_of_id(id: u32) -> Result<Format, String> {
    readable_formats().find(|&format| type_id(format) == id).ok_or_else(|| {
        let known = TYPE_NAMES.get(id as usize).filter(|name| !name.is_empty());
        let name = known.map_or(format!("of type {id}"), |name| name.to_string());
        let readable = Vec::from_iter(readable_formats().map(|format| format.to_string().to_uppercase())).join(", ");
        format!("is {name}, but tightfit reads only {readable}. Choose another file, such as a Q4_K_M or a Q8_0")
    })
}

/// How a GGUF file's matrices are stored. One whose rows are not whole blocks takes the type that llama.cpp would give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "these are llama.cpp's names")]
#[non_exhaustive]
pub enum GgufType {
    /// 32-bit floats.
    F32,
    /// IEEE 16-bit floats.
    F16,
    /// bfloat16.
    Bf16,
    /// 8.5 bits for each weight.
    Q8_0,
    /// 6.6 bits for each weight.
    Q6_K,
    /// 5.5 bits for most weights, and 6.6 for those that matter most.
    Q5_K_M,
    /// 4.5 bits for most weights, and 6.6 for those that matter most.
    Q4_K_M,
    /// 4.5 bits for each weight, in simpler blocks, and 6.6 for the head's.
    Q4_0,
}

/// Whether llama.cpp spends more bits on the tensor with this `index` among `count` of its kind: on the first and the last
/// eighth, and on every third between them.
fn matters_more(index: usize, count: usize) -> bool {
    index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
}

/// `wanted` if rows of this length are whole blocks of it, and otherwise the next best.
fn fitting(wanted: BlockType, columns: usize) -> Format {
    let smaller = match wanted {
        BlockType::Q4_K => BlockType::Q5_0,
        BlockType::Q5_K => BlockType::Q5_1,
        BlockType::Q6_K => BlockType::Q8_0,
        small => small,
    };
    [wanted, smaller]
        .into_iter()
        .find(|blocks| columns.is_multiple_of(blocks.values()))
        .map_or(Format::F16, Format::from)
}

impl GgufType {
    /// Its number as the type of most of a file's tensors.
    pub(super) fn file_type_id(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Q4_K_M => 15,
            Self::Q5_K_M => 17,
            Self::Q6_K => 18,
            Self::Bf16 => 32,
        }
    }

    /// The format of most matrices.
    pub fn usual_format(self) -> Format {
        match self {
            Self::F32 => Format::F32,
            Self::F16 => Format::F16,
            Self::Bf16 => Format::Bf16,
            Self::Q8_0 => BlockType::Q8_0.into(),
            Self::Q6_K => BlockType::Q6_K.into(),
            Self::Q5_K_M => BlockType::Q5_K.into(),
            Self::Q4_K_M => BlockType::Q4_K.into(),
            Self::Q4_0 => BlockType::Q4_0.into(),
        }
    }

    /// The format of an ordinary matrix with this many columns.
    pub(super) fn for_columns(self, columns: usize) -> Format {
        self.usual_format().block_type().map_or(self.usual_format(), |usual| fitting(usual, columns))
    }

    /// The format that llama.cpp's quantizer gives one of a model's tensors.
    pub(super) fn format_of(self, model: &Architecture, spec: &TensorSpec) -> Format {
        // llama.cpp needs vectors, taps, routers and learned positions in f32.
        if spec.is_vector()
            || matches!(spec.slot, Slot::Positions | Slot::Layer(_, LayerSlot::Weight(Projection::Router)))
        {
            return Format::F32;
        }
        match self.usual_format().block_type() {
            None => self.usual_format(),
            Some(_) if spec.slot == Slot::LayerInputProjection => Format::F16,
            Some(usual) => fitting(self.better_blocks(model, spec).unwrap_or(usual), spec.matrix_shape().1),
        }
    }

    fn better_blocks(self, model: &Architecture, spec: &TensorSpec) -> Option<BlockType> {
        let Slot::Layer(layer, LayerSlot::Weight(projection) | LayerSlot::Expert(_, projection)) = spec.slot else {
            let is_like_head = spec.slot == model.head_slot()
                || spec.slot == Slot::LayerInputs && model.head_slot() == Slot::Embedding;
            return (is_like_head && self != Self::Q8_0).then_some(BlockType::Q6_K);
        };
        let sizes = model.dimensions();
        let is_mixed = matches!(self, Self::Q4_K_M | Self::Q5_K_M);
        let has_eight_experts = sizes.experts.is_some_and(|experts| experts.count == 8);
        let gives_values = |spec: &TensorSpec| match spec.slot {
            Slot::Layer(layer, LayerSlot::Weight(Projection::Value | Projection::QueryKeyValue)) => {
                !matches!(model.layers()[layer].mixer, crate::Mixer::ShortConvolution(_))
            }
            _ => false,
        };
        match projection {
            _ if gives_values(spec) => {
                let alike = model.tensors().iter().filter(|other| gives_values(other));
                let index = alike.clone().take_while(|other| other.slot != spec.slot).count();
                if has_eight_experts {
                    Some(BlockType::Q8_0)
                } else if is_mixed && matters_more(index, alike.count()) {
                    Some(BlockType::Q6_K)
                } else {
                    let is_70b = sizes.layers == LAYERS_OF_70B && sizes.kv_heads < sizes.heads;
                    (self == Self::Q4_K_M && is_70b).then_some(BlockType::Q5_K)
                }
            }
            Projection::Key if has_eight_experts => Some(BlockType::Q8_0),
            Projection::Output if has_eight_experts && self == Self::Q4_K_M => Some(BlockType::Q5_K),
            Projection::Down if is_mixed && matters_more(layer, sizes.layers) => Some(BlockType::Q6_K),
            _ => None,
        }
    }
}
