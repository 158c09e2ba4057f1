//! Model families as data: what each `model_type` is made of, and what it calls its parts.

mod parts;
mod table;

use serde_json::{Map, Value};

use crate::Error;
use crate::config::Fields;
use crate::outline::Builder;
pub(crate) use table::FAMILIES;

/// Whether a model has some part.
#[derive(Clone, Copy, Debug)]
pub(crate) enum When {
    Never,
    Always,
    /// If this field of the config is true.
    Flag(&'static str),
}

impl When {
    pub fn holds(self, config: Fields<'_>) -> Result<bool, Error> {
        match self {
            Self::Never => Ok(false),
            Self::Always => Ok(true),
            Self::Flag(field) => Ok(config.flag(field)? == Some(true)),
        }
    }
}

/// Attention's modules, ending with the output projection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Attention {
    Separate([&'static str; 4]),
    /// Query, key and value in one matrix.
    Fused([&'static str; 2]),
    /// Keys and values, and perhaps queries, pass through a narrow vector.
    Latent,
}

/// Norms on queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QueryNorms {
    None,
    EachHead,
    AllHeads,
}

/// The MLP's modules, ending with the down projection.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mlp {
    Gated([&'static str; 3]),
    /// Gate and up in one matrix.
    FusedGate([&'static str; 2]),
    Plain([&'static str; 2]),
}

/// The config's fields that size a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Experts {
    pub count: &'static str,
    pub width: &'static str,
    pub shared: Shared,
    pub has_biases: bool,
    /// Whether PEFT's `all-linear` reaches the experts and the router.
    pub is_adapted: bool,
}

/// The MLP that every token meets beside its experts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shared {
    None,
    /// As wide as this many experts.
    Count(&'static str),
    /// This wide, behind a gate of its own.
    GatedWidth(&'static str),
}

/// Which layers see only `sliding_window` tokens, unless the config lists `layer_types`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Windows {
    None,
    All,
    /// All but every `sliding_window_pattern`th.
    Pattern,
    /// With `use_sliding_window`, those from `max_window_layers` on.
    Later,
}

/// The norms, positions and constants of a family that tightfit's decoder runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Style {
    Llama,
    Gemma,
    /// Its files also have the layers' matrices transposed.
    Gpt2,
}

/// What sets one `model_type` apart.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    /// How tightfit's decoder runs it. Without one it can only be planned.
    pub style: Option<Style>,
    /// JSON: what transformers assumes for the fields that a config leaves out.
    pub defaults: &'static str,
    /// Llama's name for a field, and this family's.
    pub spellings: &'static [(&'static str, &'static str)],
    /// Goes before every name but the head's.
    pub prefix: &'static str,
    pub embedding: &'static str,
    /// A learned table of positions, with the rows that it has beyond the longest sequence.
    pub positions: Option<(&'static str, usize)>,
    pub layers: &'static str,
    pub norms: &'static [&'static str],
    pub final_norm: Option<&'static str>,
    pub norms_have_biases: bool,
    pub has_head: bool,
    pub attention: Attention,
    /// One key and value head for all queries.
    pub multi_query: When,
    pub query_norms: QueryNorms,
    /// On query, key and value; on attention's output; in the MLP.
    pub biases: [When; 3],
    pub mlp: Mlp,
    pub experts: Option<Experts>,
    pub windows: Windows,
    /// The family as a config changes it, beyond what the fields above can say.
    pub variant: fn(Family, Fields<'_>) -> Result<Family, Error>,
    /// Lists one layer.
    pub layer: fn(&mut Builder<'_>) -> Result<(), Error>,
    /// Lists the tensors outside the layers that no field above names.
    pub extra: fn(&mut Builder<'_>) -> Result<(), Error>,
}

impl Family {
    pub fn find(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|family| family.model_type == model_type)
    }

    /// The `model_type`s that pass `filter`, for a message.
    pub fn names(filter: impl Fn(&Self) -> bool) -> String {
        FAMILIES.iter().filter(|family| filter(family)).map(|family| family.model_type).collect::<Vec<_>>().join(", ")
    }

    pub fn default_fields(&self) -> Map<String, Value> {
        serde_json::from_str(self.defaults).expect("the table is tested")
    }

    /// This family's name for one of Llama's fields.
    pub fn spell(&self, field: &'static str) -> &'static str {
        self.spellings.iter().find(|(llama, _)| *llama == field).map_or(field, |(_, own)| own)
    }
}
