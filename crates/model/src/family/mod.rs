//! Model families as data: what each `model_type` is made of, and what it calls its parts.

mod constants;
mod gemma4;
mod parts;
mod table;
mod wrappers;

use serde_json::{Map, Value};

use crate::config::Fields;
use crate::outline::Builder;
use crate::{Error, Maths};
use table::FAMILIES;
use wrappers::WRAPPERS;
pub(crate) use wrappers::Wrapper;

/// When a model of some family has an optional part, such as a bias.
#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    Never,
    Always,
    /// When this field of its config is true.
    Flag(&'static str),
}

impl When {
    pub fn holds(self, config: Fields<'_>) -> Result<bool, Error> {
        match self {
            Self::Never => Ok(false),
            Self::Always => Ok(true),
            Self::Flag(field) => config.is_true(field),
        }
    }
}

/// Which linear layers have a bias.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Biases {
    /// Those that give the queries, keys and values.
    pub qkv: When,
    /// Attention's output projection.
    pub output: When,
    /// Those of the MLP.
    pub mlp: When,
}

impl Biases {
    const fn everywhere(when: When) -> Self {
        Self { qkv: when, output: when, mlp: when }
    }
}

/// A table of learned position vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Positions {
    pub module: &'static str,
    /// The rows that it has beyond the length of the longest sequence.
    pub spare_rows: usize,
}

/// The kind of attention, with the names of its modules.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Attention {
    /// The query, key, value and output projections.
    Separate([&'static str; 4]),
    /// One projection for the queries, keys and values, and the output projection.
    Fused([&'static str; 2]),
    /// DeepSeek's, in which the keys and values, and perhaps the queries, pass through a narrow vector.
    Latent,
}

/// Whether the queries and keys have norms, what each norm spans, and the names of their modules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QueryNorms {
    None,
    EachHead([&'static str; 2]),
    AllHeads([&'static str; 2]),
}

/// The kind of MLP, with the names of its modules.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mlp {
    /// The gate, up and down projections.
    Gated([&'static str; 3]),
    /// One projection for gate and up, and the down projection.
    FusedGate([&'static str; 2]),
    /// The up and down projections.
    Plain([&'static str; 2]),
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    /// The config's field for the number of experts.
    pub count: &'static str,
    /// The config's field for the width inside one expert.
    pub width: &'static str,
    /// The module that holds them and their router in a checkpoint.
    pub module: &'static str,
    /// The names that each one's gate, up and down projections have there.
    pub projections: [&'static str; 3],
    pub shared: SharedExperts,
    pub has_biases: bool,
    /// Whether PEFT's `all-linear` reaches the experts and the router.
    pub is_adapted: bool,
}

/// The MLP that every token goes through, beside the experts that it is sent to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SharedExperts {
    None,
    /// This field of the config gives its width as a number of experts.
    Count(&'static str),
    /// This field gives its width, and it has a gate of its own.
    GatedWidth(&'static str),
}

/// Which layers see only `sliding_window` tokens. A config's `layer_types` takes the place of the rule.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Windows {
    None,
    All,
    /// All but the last of every `sliding_window_pattern` layers.
    Pattern,
    /// If `use_sliding_window` is true, the layers from `max_window_layers` on.
    Later,
    /// If `use_sliding_window` is true, all.
    IfAsked,
    /// If `use_sliding_window` is true, the layers that have no rotary positions.
    Unrotated,
}

/// What a family assumes of its rotary positions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotary {
    /// The base of the frequencies, where a config gives none.
    pub base: f64,
    /// The same for the layers with a sliding window, if those have settings of their own.
    pub window_base: Option<f64>,
    /// The share of a head that is turned where a config gives none, if the family lets a config give one.
    pub share: Option<f64>,
    /// Whether `yarn` and `su` are older names for `longrope`, as they are in Phi-3.
    pub has_only_longrope: bool,
    /// Whether `no_rope_layers` may leave layers without positions.
    pub skips_layers: bool,
}

/// The kind of norms, positions and constants in a family that tightfit's decoder runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    /// RMS norms and rotary positions.
    Llama,
    /// RMS norms that add one to their weight, a scaled embedding, and rotary positions.
    Gemma,
    /// Layer norms and learned positions. Its files have the layers' matrices transposed.
    Gpt2,
}

/// What sets one `model_type` apart. The names of modules and fields are those of transformers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// How tightfit's decoder runs it. A family without a style can only be planned.
    pub style: Option<Style>,
    /// A JSON object of what transformers assumes for the fields that a config leaves out.
    pub defaults: &'static str,
    /// Pairs of Llama's name for a field of the config, and this family's.
    pub spellings: &'static [(&'static str, &'static str)],
    /// The start of every tensor's name but the head's.
    pub prefix: &'static str,
    /// The module of the token vectors.
    pub embedding: &'static str,
    /// Its learned positions. A family without them has rotary positions.
    pub positions: Option<Positions>,
    /// The module that holds the list of layers.
    pub layers: &'static str,
    /// The modules of a layer's norms on the residual stream, in the order of the forward pass. Two names are taken for
    /// the norms before attention and before the MLP, and four add one after each.
    pub norms: &'static [&'static str],
    /// Whether its two norms stand after attention and after the MLP instead.
    pub norms_follow: bool,
    /// The module of the norm before the head.
    pub final_norm: Option<&'static str>,
    pub norms_have_biases: bool,
    /// Whether it ends in logits over the vocabulary.
    pub has_head: bool,
    pub attention: Attention,
    /// When all query heads share one key head and one value head.
    pub multi_query: When,
    pub query_norms: QueryNorms,
    /// Whether the projection for the queries also gives a gate on attention's result.
    pub has_attention_gate: bool,
    pub rotary: Rotary,
    pub biases: Biases,
    pub mlp: Mlp,
    pub experts: Option<Experts>,
    pub windows: Windows,
    /// Changes the family for one config, in ways that the fields above cannot express.
    pub variant: fn(Family, Fields<'_>) -> Result<Family, Error>,
    /// The width inside the MLP, from the one that a config states.
    pub mlp_width: fn(usize, Fields<'_>) -> Result<usize, Error>,
    /// Reads the constants that only this family has.
    pub constants: fn(&mut Maths, Fields<'_>) -> Result<(), Error>,
    /// Adds the tensors of one layer.
    pub layer: fn(&mut Builder<'_>) -> Result<(), Error>,
    /// Adds the tensors outside the layers that no field above names.
    pub extra: fn(&mut Builder<'_>) -> Result<(), Error>,
}

impl Family {
    pub fn find(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }

    /// Every known `model_type`.
    pub fn model_types() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().map(|family| family.model_type).chain(WRAPPERS.iter().map(|wrapper| wrapper.model_type))
    }

    /// Whether tightfit's decoder runs this `model_type`.
    pub fn runs(model_type: &str) -> bool {
        Self::find(model_type).is_some_and(|family| family.style.is_some()) || Wrapper::find(model_type).is_some()
    }

    pub fn default_fields(&self) -> Map<String, Value> {
        serde_json::from_str(self.defaults).expect("the table is tested")
    }

    /// This family's name for one of Llama's fields.
    pub fn spell(&self, field: &'static str) -> &'static str {
        match self.spellings.iter().find(|(llama, _)| *llama == field) {
            Some((_, own)) => own,
            None => field,
        }
    }
}
