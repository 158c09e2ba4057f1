//! Adapters on a mixture of experts.
//!
//! A checkpoint has a matrix for each projection of each expert, but transformers 5 stacks a layer's experts into two bare
//! parameters: `gate_up_proj` and `down_proj`. PEFT saves adapters on those. It also loads one adapter for each matrix, which is
//! half the size, so that is the form that is written here.

use std::ops::Range;

use tightfit_quant_core::ndarray::{Array2, ArrayView2, s};
use tightfit_store::internal::TensorFile;

use super::config::Config;
use super::{CONFIG_FILE, PeftModule, TensorKeys};
use crate::Error;

const EXPERTS: &str = ".experts";
/// PEFT wraps the experts once for each parameter, and names the inner wrapper by this.
const INNER: &str = ".base_layer";
/// The parameters in the order in which they are wrapped, each with the projections that it has one below the other.
const PARAMETERS: [(&str, &[&str]); 2] = [("gate_up_proj", &["gate_proj", "up_proj"]), ("down_proj", &["down_proj"])];
/// Mixtral's names in a checkpoint, with those in transformers 5.
const MIXTRAL_MODULE: [&str; 2] = [".block_sparse_moe.", ".mlp."];
const MIXTRAL_DOWN: &str = ".w2";

/// What PEFT's targets call a router, or a projection of all of a layer's experts. It is `None` for any other module.
pub(super) fn name_in_fused_model(module: &str) -> Option<String> {
    let [old, new] = MIXTRAL_MODULE;
    if module.ends_with(".gate") {
        return Some(module.replace(old, new));
    }
    let (start, rest) = module.split_once(".experts.")?;
    let (_, projection) = rest.split_once('.')?;
    Some(format!("{start}{EXPERTS}.{projection}").replace(old, new))
}

/// The path that PEFT's patterns for ranks and alphas see, for a router or an expert's projection.
pub(super) fn parameter_in_fused_model(module: &str) -> Option<String> {
    let name = name_in_fused_model(module)?;
    Some(match name.strip_suffix(MIXTRAL_DOWN) {
        Some(start) => format!("{start}.down_proj"),
        None if name.ends_with(".gate") => name + ".weight",
        None => name,
    })
}

/// Whether the module is an expert's gate or up projection. PEFT gives those the config's own rank and alpha.
pub(super) fn is_fused_with_another(module: &str) -> bool {
    parameter_in_fused_model(module).is_some_and(|name| name.contains(EXPERTS) && !name.ends_with(".down_proj"))
}

/// The path of a layer's experts, if `module` is one of PEFT's wrappers around them.
pub(super) fn wrapped_experts(module: &str) -> Option<&str> {
    Some(module.strip_suffix(INNER).unwrap_or(module)).filter(|path| path.ends_with(EXPERTS))
}

/// One expert's share of an adapter on a stacked parameter.
#[derive(Clone, Debug)]
pub(super) struct Share {
    /// The module whose keys have the adapter.
    pub wrapper: String,
    /// The parameter's path, which decides its alpha.
    pub parameter: String,
    expert: usize,
    experts: usize,
    /// The projection's outputs among the parameter's.
    outputs: Range<usize>,
}

impl Share {
    /// Cuts it out of the whole `[experts · rank, inputs]` A and the `[outputs, rank · experts]` B.
    pub fn matrices(&self, a: ArrayView2<'_, f32>, b: ArrayView2<'_, f32>) -> [Array2<f32>; 2] {
        let rank = a.nrows() / self.experts;
        let own_a = a.slice(s![self.expert * rank..(self.expert + 1) * rank, ..]);
        [own_a.to_owned(), b.slice(s![self.outputs.clone(), self.expert..;self.experts]).to_owned()]
    }
}

/// The adapter in a `wrapper` around the experts at `path`, as one adapter for each projection of each expert.
pub(super) fn shares(
    file: &TensorFile,
    config: &Config,
    wrapper: &str,
    path: &str,
) -> Result<Vec<(PeftModule, Share)>, Error> {
    let keys = TensorKeys::new(wrapper);
    let refuse = |problem: String| Err(file.tensor_error(&keys.a, problem).into());
    let mut outermost_first =
        PARAMETERS.iter().rev().filter(|(name, _)| config.targets_parameter(&format!("{path}.{name}")));
    let Some((name, projections)) = outermost_first.nth(usize::from(wrapper != path)) else {
        return refuse(format!("is not among the targets in {CONFIG_FILE}"));
    };
    let parameter = format!("{path}.{name}");
    let rank = config.rank(&parameter)?;
    let (&[all_ranks, inputs], &[all_outputs, b_ranks]) =
        (file.tensor(&keys.a)?.shape(), file.tensor(&keys.b)?.shape())
    else {
        return refuse("or its partner is not a matrix".into());
    };
    let is_whole =
        inputs > 0 && rank > 0 && all_ranks.is_multiple_of(rank) && all_outputs.is_multiple_of(projections.len());
    if all_ranks != b_ranks || !is_whole || config.is_dora {
        return refuse(format!("and its partner are not LoRA of rank {rank} for each expert, as {CONFIG_FILE} says"));
    }

    let (experts, outputs) = (all_ranks / rank, all_outputs / projections.len());
    let mut shares = Vec::new();
    for (index, projection) in projections.iter().enumerate() {
        for expert in 0..experts {
            let module = PeftModule { name: format!("{path}.{expert}.{projection}"), inputs, outputs, rank };
            let outputs = index * outputs..(index + 1) * outputs;
            shares.push((
                module,
                Share { wrapper: wrapper.into(), parameter: parameter.clone(), expert, experts, outputs },
            ));
        }
    }
    Ok(shares)
}
