//! The tensors and widths of one layer.

use super::{Builder, MAX_COUNT, MAX_WIDTH};
use crate::family::{Attention, Experts, Mlp, QueryNorms, Shared, When, Windows};
use crate::spec::Role;
use crate::{Dimensions, Error, LayerSlot, Projection};

impl Builder<'_> {
    pub fn decoder_layer(&mut self) -> Result<(), Error> {
        self.norms();
        self.attention()?;
        match self.family.experts {
            Some(experts) if self.is_sparse()? => self.experts(experts),
            _ => self.mlp(),
        }
    }

    pub fn norms(&mut self) {
        use LayerSlot::{
            AttentionNorm, AttentionNormBias, AttentionOutputNorm, MlpNorm, MlpNormBias, MlpOutputNorm, Other,
        };
        let slots: &[_] = match self.sizes.has_output_norms {
            true => &[[AttentionNorm, Other], [AttentionOutputNorm, Other], [MlpNorm, Other], [MlpOutputNorm, Other]],
            false => &[[AttentionNorm, AttentionNormBias], [MlpNorm, MlpNormBias]],
        };
        for (module, slots) in self.family.norms.iter().zip(slots) {
            self.norm(slots.map(|slot| self.slot(slot)), module, self.sizes.hidden);
            self.shape().normed += self.sizes.hidden;
        }
    }

    /// A norm inside attention, with `weights` values, over `width` values of each token.
    fn inner_norm(&mut self, slot: LayerSlot, module: &str, weights: usize, width: usize) {
        self.norm([slot, LayerSlot::Other].map(|slot| self.slot(slot)), module, weights);
        self.shape().normed += width;
    }

    fn projection(&mut self, projection: Projection, module: &str, has_bias: bool) {
        let slots = [LayerSlot::Weight(projection), LayerSlot::Bias(projection)];
        self.linear_in(slots, module, self.sizes.shape_of(projection), has_bias);
    }

    pub fn attention(&mut self) -> Result<(), Error> {
        let Dimensions { heads, kv_heads, head_size, .. } = self.sizes;
        let (queries, keys) = (heads * head_size, kv_heads * head_size);
        let (input_bias, output_bias) =
            (self.family.biases[0].holds(self.config)?, self.family.biases[1].holds(self.config)?);
        match self.family.attention {
            Attention::Latent => return self.latent_attention(input_bias),
            Attention::Separate(modules) => {
                let projections = [Projection::Query, Projection::Key, Projection::Value, Projection::Output];
                for (projection, module) in projections.into_iter().zip(modules) {
                    let has_bias = if projection == Projection::Output { output_bias } else { input_bias };
                    self.projection(projection, module, has_bias);
                }
            }
            Attention::Fused([input, output]) => {
                self.projection(Projection::QueryKeyValue, input, input_bias);
                self.projection(Projection::Output, output, output_bias);
            }
        }
        for (slot, module, width) in
            [(LayerSlot::QueryNorm, "self_attn.q_norm", queries), (LayerSlot::KeyNorm, "self_attn.k_norm", keys)]
        {
            match self.family.query_norms {
                QueryNorms::None => {}
                QueryNorms::EachHead => self.inner_norm(slot, module, head_size, width),
                QueryNorms::AllHeads => self.inner_norm(slot, module, width, width),
            }
        }
        let (window, shape) = (self.window()?, self.shape());
        (shape.heads, shape.queries, shape.attended, shape.window) = (heads, queries, queries, window);
        (shape.keys, shape.values, shape.cached) = (keys, keys, 2 * keys);
        Ok(())
    }

    fn latent_attention(&mut self, has_bias: bool) -> Result<(), Error> {
        let (config, Dimensions { hidden, heads, .. }) = (self.config, self.sizes);
        let size = |field| config.size(field, MAX_COUNT);
        let (plain, rotary, value) = (size("qk_nope_head_dim")?, size("qk_rope_head_dim")?, size("v_head_dim")?);
        let (latent, queries) = (config.size("kv_lora_rank", MAX_WIDTH)?, heads * (plain + rotary));
        if let Some(rank) = config.count("q_lora_rank", MAX_WIDTH)? {
            self.linear("self_attn.q_a_proj", [rank, hidden], has_bias);
            self.inner_norm(LayerSlot::Other, "self_attn.q_a_layernorm", rank, rank);
            self.linear("self_attn.q_b_proj", [queries, rank], false);
        } else {
            self.linear("self_attn.q_proj", [queries, hidden], false);
        }
        self.linear("self_attn.kv_a_proj_with_mqa", [latent + rotary, hidden], has_bias);
        self.inner_norm(LayerSlot::Other, "self_attn.kv_a_layernorm", latent, latent);
        self.linear("self_attn.kv_b_proj", [heads * (plain + value), latent], false);
        self.linear("self_attn.o_proj", [hidden, heads * value], has_bias);
        (self.sizes.kv_heads, self.sizes.head_size) = (heads, plain + rotary);
        let shape = self.shape();
        (shape.heads, shape.queries, shape.keys) = (heads, queries, queries);
        (shape.values, shape.attended, shape.cached) = (heads * value, heads * value, latent + rotary);
        Ok(())
    }

    fn window(&self) -> Result<Option<usize>, Error> {
        let (config, index) = (self.config, self.index());
        let slides = match (self.family.windows, config.get("layer_types").and_then(|types| types.get(index))) {
            (Windows::None, _) => false,
            (Windows::Later, _) if !When::Flag("use_sliding_window").holds(config)? => false,
            (_, Some(listed)) => listed == "sliding_attention",
            (Windows::All, _) => true,
            (Windows::Pattern, _) => !(index + 1).is_multiple_of(config.size("sliding_window_pattern", MAX_COUNT)?),
            (Windows::Later, _) => index >= config.index("max_window_layers")?,
        };
        if slides { config.count("sliding_window", usize::MAX) } else { Ok(None) }
    }

    pub fn mlp(&mut self) -> Result<(), Error> {
        let (has_bias, Dimensions { hidden, intermediate, .. }) =
            (self.family.biases[2].holds(self.config)?, self.sizes);
        let down = match self.family.mlp {
            Mlp::Gated([gate, up, down]) => {
                self.projection(Projection::Gate, gate, has_bias);
                self.projection(Projection::Up, up, has_bias);
                down
            }
            Mlp::FusedGate([both, down]) => {
                self.linear(both, [2 * intermediate, hidden], has_bias);
                down
            }
            Mlp::Plain([up, down]) => {
                self.projection(Projection::Up, up, has_bias);
                down
            }
        };
        self.projection(Projection::Down, down, has_bias);
        (self.shape().mlp, self.shape().is_gated) = (intermediate, self.sizes.is_gated);
        Ok(())
    }

    /// Whether this layer has experts, in a family whose layers may.
    fn is_sparse(&self) -> Result<bool, Error> {
        let (config, index) = (self.config, self.index());
        let dense = config.get("mlp_only_layers").and_then(|layers| layers.as_array());
        Ok(index >= config.index("first_k_dense_replace")?
            && (index + 1).is_multiple_of(config.count("decoder_sparse_step", MAX_COUNT)?.unwrap_or(1))
            && !dense.is_some_and(|layers| layers.contains(&index.into())))
    }

    fn experts(&mut self, experts: Experts) -> Result<(), Error> {
        const MAX_EXPERTS: usize = 1 << 14;
        let (config, hidden) = (self.config, self.sizes.hidden);
        // transformers 5 saves every family's count under this name.
        let field = Some("num_local_experts").filter(|field| config.get(field).is_some()).unwrap_or(experts.count);
        let (count, width) = (config.size(field, MAX_EXPERTS)?, config.size(experts.width, MAX_WIDTH)?);
        let active = config.size("num_experts_per_tok", count)?;

        self.linear("mlp.gate", [count, hidden], experts.has_biases);
        let router = self.last_matrix();
        (router.role, router.adapter_sides) = (Role::Other, router.adapter_sides.filter(|_| experts.is_adapted));
        // PEFT gives the fused gate and up matrix twice the rank, so each half pays for both halves' outputs.
        let matrices =
            [("gate_proj", width, hidden, 2), ("up_proj", width, hidden, 2), ("down_proj", hidden, width, 1)];
        for (module, outputs, inputs, fused) in matrices {
            self.linear(&format!("mlp.experts.{module}"), [count * outputs, inputs], experts.has_biases);
            let stack = self.last_matrix();
            stack.role = Role::Experts { count, active };
            stack.adapter_sides = experts.is_adapted.then_some([count * fused * outputs, count * inputs]);
        }

        let (module, shared) = match experts.shared {
            Shared::None => ("", 0),
            Shared::Count(field) => ("mlp.shared_experts", width * config.index(field)?),
            Shared::GatedWidth(field) => {
                self.linear("mlp.shared_expert_gate", [1, hidden], false);
                ("mlp.shared_expert", config.size(field, MAX_WIDTH)?)
            }
        };
        if shared > 0 {
            self.linear(&format!("{module}.gate_proj"), [shared, hidden], false);
            self.linear(&format!("{module}.up_proj"), [shared, hidden], false);
            self.linear(&format!("{module}.down_proj"), [hidden, shared], false);
        }
        let shape = self.shape();
        (shape.mlp, shape.is_gated, shape.routed) = (active * width + shared, true, active);
        Ok(())
    }
}
