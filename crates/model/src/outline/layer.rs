//! The tensors and widths of one layer.
//!
//! This covers every family that can be planned. A tensor that the decoder cannot run gets the slot `Other`.

use serde_json::Value;

use super::{Builder, MAX_COUNT, MAX_WIDTH};
use crate::family::{Attention, Experts, Mlp, QueryNorms, SharedExperts, Windows};
use crate::spec::Role;
use crate::{Dimensions, Error, ExpertSizes, LayerSlot, Projection};

const MAX_EXPERTS: usize = 1 << 14;
/// The most experts in a model that is run, each of which has tensors of its own.
const MAX_EXPERTS_IN_ALL: usize = 1 << 16;

/// The slots of the weight and the bias of each norm, in a layer with a norm before attention and one before the MLP.
const TWO_NORMS: [(LayerSlot, LayerSlot); 2] =
    [(LayerSlot::AttentionNorm, LayerSlot::AttentionNormBias), (LayerSlot::MlpNorm, LayerSlot::MlpNormBias)];

/// The same where they stand after attention and after the MLP.
const FOLLOWING_NORMS: [(LayerSlot, LayerSlot); 2] =
    [(LayerSlot::AttentionOutputNorm, LayerSlot::Other), (LayerSlot::MlpOutputNorm, LayerSlot::Other)];

/// The same in a layer that also has a norm after each.
const FOUR_NORMS: [(LayerSlot, LayerSlot); 4] = [
    (LayerSlot::AttentionNorm, LayerSlot::Other),
    (LayerSlot::AttentionOutputNorm, LayerSlot::Other),
    (LayerSlot::MlpNorm, LayerSlot::Other),
    (LayerSlot::MlpOutputNorm, LayerSlot::Other),
];

impl Builder<'_> {
    /// Adds the usual layer: its norms, attention, and an MLP or experts.
    pub fn decoder_layer(&mut self) -> Result<(), Error> {
        self.norms();
        self.attention()?;
        match self.family.experts {
            Some(experts) if self.has_experts()? => self.experts(experts),
            _ => self.mlp(),
        }
    }

    /// Adds the layer's norms on the residual stream.
    pub fn norms(&mut self) {
        let hidden = self.sizes.hidden;
        let slots: &[_] = match (self.family.norms_follow, self.sizes.has_output_norms) {
            (true, _) => &FOLLOWING_NORMS,
            (false, true) => &FOUR_NORMS,
            (false, false) => &TWO_NORMS,
        };
        for (module, &(weight, bias)) in self.family.norms.iter().zip(slots) {
            self.norm(self.slot(weight), self.slot(bias), module, hidden);
            self.layer_shape().normed += hidden;
        }
    }

    /// Adds a norm inside the mixer. Its weight has `weight_len` values, and it normalises `width` values of a token.
    pub fn inner_norm(&mut self, slot: LayerSlot, module: &str, weight_len: usize, width: usize) {
        self.norm(self.slot(slot), self.slot(LayerSlot::Other), module, weight_len);
        self.layer_shape().normed += width;
    }

    /// Adds a linear layer that tightfit's decoder has a slot for.
    fn projection(&mut self, projection: Projection, module: &str, has_bias: bool) {
        let shape = self.sizes.shape_of(projection);
        self.linear_in_slots(LayerSlot::Weight(projection), LayerSlot::Bias(projection), module, shape, has_bias);
    }

    /// Adds the layer's attention.
    pub fn attention(&mut self) -> Result<(), Error> {
        let has_qkv_bias = self.family.biases.qkv.holds(self.config)?;
        let has_output_bias = self.family.biases.output.holds(self.config)?;
        match self.family.attention {
            Attention::Latent => return self.latent_attention(has_qkv_bias),
            Attention::Separate([query, key, value, output]) => {
                self.projection(Projection::Query, query, has_qkv_bias);
                self.projection(Projection::Key, key, has_qkv_bias);
                self.projection(Projection::Value, value, has_qkv_bias);
                self.projection(Projection::Output, output, has_output_bias);
            }
            Attention::Fused([qkv, output]) => {
                self.projection(Projection::QueryKeyValue, qkv, has_qkv_bias);
                self.projection(Projection::Output, output, has_output_bias);
            }
        }

        let Dimensions { heads, kv_heads, head_size, .. } = self.sizes;
        let query_width = heads * head_size;
        let key_width = kv_heads * head_size;
        self.query_norms([query_width, key_width]);

        let window = self.window()?;
        let is_unrotated = self.is_unrotated()?;
        let shape = self.layer_shape();
        shape.heads = heads;
        shape.queries = query_width;
        shape.keys = key_width;
        shape.values = key_width;
        shape.attended = query_width;
        shape.cached = 2 * key_width;
        shape.window = window;
        shape.is_unrotated = is_unrotated;
        Ok(())
    }

    /// Adds the norms on the queries and on the keys, if the family has those. The `widths` are those of all their heads.
    fn query_norms(&mut self, widths: [usize; 2]) {
        let (modules, weight_lens) = match self.family.query_norms {
            QueryNorms::None => return,
            QueryNorms::EachHead(modules) => (modules, [self.sizes.head_size; 2]),
            QueryNorms::AllHeads(modules) => (modules, widths),
        };
        for (index, slot) in [LayerSlot::QueryNorm, LayerSlot::KeyNorm].into_iter().enumerate() {
            self.inner_norm(slot, modules[index], weight_lens[index], widths[index]);
        }
    }

    /// Whether the layer goes without the rotary positions that the others have.
    fn is_unrotated(&self) -> Result<bool, Error> {
        const FIELD: &str = "no_rope_layers";
        if !self.family.rotary.skips_layers {
            return Ok(false);
        }
        let Some(listed) = self.config.get(FIELD) else {
            let interval = self.config.required_count("no_rope_layer_interval", MAX_COUNT)?;
            return Ok((self.layer_index() + 1).is_multiple_of(interval));
        };
        // In spite of its name, the list has a one for each layer that does have positions.
        let entry = &listed[self.layer_index()];
        let is_rotated = entry.as_bool().or(entry.as_u64().map(|number| number != 0));
        Ok(!is_rotated.ok_or_else(|| self.config.error(FIELD, "must have 0 or 1 for every layer"))?)
    }

    /// Adds DeepSeek's multi-head latent attention.
    fn latent_attention(&mut self, has_bias: bool) -> Result<(), Error> {
        let config = self.config;
        let Dimensions { hidden, heads, .. } = self.sizes;
        // A head's query and key have one part without rotary positions, and one with them.
        let unrotated_size = config.required_count("qk_nope_head_dim", MAX_COUNT)?;
        let rotated_size = config.required_count("qk_rope_head_dim", MAX_COUNT)?;
        let value_size = config.required_count("v_head_dim", MAX_COUNT)?;
        let latent = config.required_count("kv_lora_rank", MAX_WIDTH)?;
        let head_size = unrotated_size + rotated_size;
        let query_width = heads * head_size;
        let value_width = heads * value_size;

        if let Some(rank) = config.count("q_lora_rank", MAX_WIDTH)? {
            self.linear("self_attn.q_a_proj", [rank, hidden], has_bias);
            self.inner_norm(LayerSlot::Other, "self_attn.q_a_layernorm", rank, rank);
            self.linear("self_attn.q_b_proj", [query_width, rank], false);
        } else {
            self.linear("self_attn.q_proj", [query_width, hidden], false);
        }
        self.linear("self_attn.kv_a_proj_with_mqa", [latent + rotated_size, hidden], has_bias);
        self.inner_norm(LayerSlot::Other, "self_attn.kv_a_layernorm", latent, latent);
        self.linear("self_attn.kv_b_proj", [heads * (unrotated_size + value_size), latent], false);
        self.linear("self_attn.o_proj", [hidden, value_width], has_bias);

        self.sizes.kv_heads = heads;
        self.sizes.head_size = head_size;
        let shape = self.layer_shape();
        shape.heads = heads;
        shape.queries = query_width;
        shape.keys = query_width;
        shape.values = value_width;
        shape.attended = value_width;
        shape.cached = latent + rotated_size;
        Ok(())
    }

    /// The layer's sliding window, if it has one.
    fn window(&self) -> Result<Option<usize>, Error> {
        if self.has_window(self.layer_index())? { self.config.count("sliding_window", usize::MAX) } else { Ok(None) }
    }

    /// Whether the config gives the layer with this index a sliding window.
    pub fn has_window(&self, index: usize) -> Result<bool, Error> {
        let config = self.config;
        let listed_type = config.get("layer_types").and_then(|types| types.get(index));
        Ok(match (self.family.windows, listed_type) {
            (Windows::None, _) => false,
            (Windows::Later | Windows::Unrotated | Windows::IfAsked, _) if !config.is_true("use_sliding_window")? => {
                false
            }
            (_, Some(layer_type)) => layer_type == "sliding_attention",
            (Windows::All | Windows::IfAsked, None) => true,
            (Windows::Unrotated, None) => self.is_unrotated()?,
            (Windows::Pattern, None) => {
                let period = config.required_count("sliding_window_pattern", MAX_COUNT)?;
                !(index + 1).is_multiple_of(period)
            }
            (Windows::Later, None) => index >= config.count_or_zero("max_window_layers")?,
        })
    }

    /// Adds the layer's dense MLP.
    pub fn mlp(&mut self) -> Result<(), Error> {
        let has_bias = self.family.biases.mlp.holds(self.config)?;
        let Dimensions { intermediate, is_gated, .. } = self.sizes;
        match self.family.mlp {
            Mlp::Gated([gate, up, down]) => {
                self.projection(Projection::Gate, gate, has_bias);
                self.projection(Projection::Up, up, has_bias);
                self.projection(Projection::Down, down, has_bias);
            }
            Mlp::FusedGate([gate_and_up, down]) => {
                self.projection(Projection::GateAndUp, gate_and_up, has_bias);
                self.projection(Projection::Down, down, has_bias);
            }
            Mlp::Plain([up, down]) => {
                self.projection(Projection::Up, up, has_bias);
                self.projection(Projection::Down, down, has_bias);
            }
        }
        let shape = self.layer_shape();
        shape.mlp = intermediate;
        shape.is_gated = is_gated;
        Ok(())
    }

    /// Whether this layer has experts, in a family whose layers may.
    fn has_experts(&self) -> Result<bool, Error> {
        let index = self.layer_index();
        if index < self.config.count_or_zero("first_k_dense_replace")? {
            return Ok(false);
        }
        let period = self.config.count("decoder_sparse_step", MAX_COUNT)?.unwrap_or(1);
        let dense_layers = self.config.get("mlp_only_layers").and_then(Value::as_array);
        let is_listed_as_dense = dense_layers.is_some_and(|layers| layers.contains(&index.into()));
        Ok((index + 1).is_multiple_of(period) && !is_listed_as_dense)
    }

    /// Adds a router, the experts that it chooses from, and any shared experts.
    fn experts(&mut self, experts: Experts) -> Result<(), Error> {
        // transformers 5 saves every family's count under this name.
        const COUNT_FIELD: &str = "num_local_experts";
        let config = self.config;
        let hidden = self.sizes.hidden;
        let count_field = if config.get(COUNT_FIELD).is_some() { COUNT_FIELD } else { experts.count };
        let count = config.required_count(count_field, MAX_EXPERTS)?;
        let width = config.required_count(experts.width, MAX_WIDTH)?;
        let active = config.required_count("num_experts_per_tok", count)?;
        if self.is_native {
            return self.each_expert(experts, ExpertSizes { count, active, width });
        }

        self.linear("mlp.gate", [count, hidden], experts.has_biases);
        let router = self.last_matrix();
        router.role = Role::Other;
        if !experts.is_adapted {
            router.adapter_sides = None;
        }

        let mut add_stack = |module: &str, [outputs, inputs]: [usize; 2], adapter_outputs: usize| {
            self.linear(&format!("mlp.experts.{module}"), [count * outputs, inputs], experts.has_biases);
            let stack = self.last_matrix();
            stack.role = Role::Experts { count, active };
            stack.adapter_sides =
                if experts.is_adapted { Some([count * adapter_outputs, count * inputs]) } else { None };
        };
        // PEFT gives the fused gate and up matrix twice the rank, so each half pays for the outputs of both.
        add_stack("gate_proj", [width, hidden], 2 * width);
        add_stack("up_proj", [width, hidden], 2 * width);
        add_stack("down_proj", [hidden, width], hidden);

        let shared_width = self.shared_experts(experts.shared, width)?;
        let shape = self.layer_shape();
        shape.mlp = active * width + shared_width;
        shape.is_gated = true;
        shape.routed = active;
        Ok(())
    }

    /// Adds a router and each expert's matrices, as a checkpoint has them.
    fn each_expert(&mut self, experts: Experts, sizes: ExpertSizes) -> Result<(), Error> {
        if sizes.count * self.sizes.layers > MAX_EXPERTS_IN_ALL {
            return Err(self
                .config
                .error(experts.count, format!("comes to more than {MAX_EXPERTS_IN_ALL} in all layers")));
        }
        let hidden = self.sizes.hidden;
        self.unbiased(Projection::Router, &format!("{}.gate", experts.module), [sizes.count, hidden]);
        self.last_matrix().role = Role::Other;
        for (projection, name) in Projection::OF_EXPERT.into_iter().zip(experts.projections) {
            let shape = if projection == Projection::Down { [hidden, sizes.width] } else { [sizes.width, hidden] };
            for expert in 0..sizes.count {
                let module = format!("{}.experts.{expert}.{name}", experts.module);
                self.linear_in_slots(LayerSlot::Expert(expert, projection), LayerSlot::Other, &module, shape, false);
            }
        }
        self.sizes.experts = Some(sizes);
        self.sizes.layers_with_experts.insert(self.layer_index());
        Ok(())
    }

    /// Adds the MLP that every token goes through beside its experts, and returns its width.
    fn shared_experts(&mut self, shared: SharedExperts, expert_width: usize) -> Result<usize, Error> {
        let hidden = self.sizes.hidden;
        let (module, width) = match shared {
            SharedExperts::None => return Ok(0),
            SharedExperts::Count(field) => ("mlp.shared_experts", expert_width * self.config.count_or_zero(field)?),
            SharedExperts::GatedWidth(field) => {
                self.linear("mlp.shared_expert_gate", [1, hidden], false);
                ("mlp.shared_expert", self.config.required_count(field, MAX_WIDTH)?)
            }
        };
        if width > 0 {
            self.linear(&format!("{module}.gate_proj"), [width, hidden], false);
            self.linear(&format!("{module}.up_proj"), [width, hidden], false);
            self.linear(&format!("{module}.down_proj"), [hidden, width], false);
        }
        Ok(width)
    }
}
