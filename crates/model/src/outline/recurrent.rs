//! The tensors of the mixers that carry a state from token to token.

use serde_json::json;

use super::{Builder, MAX_COUNT};
use crate::{DeltaSizes, Error, LARGEST_DELTA_HEAD, LayerSlot, MOST_TAPS, Projection, Recurrence};

impl Builder<'_> {
    /// Whether the config's `layer_types`, if it has those, gives this layer `layer_type` and not full attention.
    pub fn is_of_type(&self, layer_type: &str) -> Result<Option<bool>, Error> {
        let Some(types) = self.config.get("layer_types") else { return Ok(None) };
        match types[self.layer_index()].as_str() {
            Some("full_attention") => Ok(Some(false)),
            Some(own) if own == layer_type => Ok(Some(true)),
            _ => Err(self
                .config
                .error("layer_types", format!("must have full_attention or {layer_type} for every layer"))),
        }
    }

    /// Adds LFM2's gated convolution.
    pub fn short_convolution(&mut self) -> Result<(), Error> {
        self.config.only("conv_bias", json!(false))?;
        let hidden = self.sizes.hidden;
        let taps = self.config.required_count("conv_L_cache", MOST_TAPS)?;
        self.add(self.slot(LayerSlot::Convolution), "conv.conv.weight", &[hidden, 1, taps]);
        self.unbiased(Projection::QueryKeyValue, "conv.in_proj", [3 * hidden, hidden]);
        self.unbiased(Projection::Output, "conv.out_proj", [hidden, hidden]);
        self.mark_recurrent(Recurrence::ShortConvolution { taps }, 6 * hidden, hidden * taps);
        Ok(())
    }

    /// Adds Gated DeltaNet.
    pub fn delta_net(&mut self) -> Result<(), Error> {
        let config = self.config;
        config.only("hidden_act", json!("silu"))?;
        let sizes = DeltaSizes {
            key_heads: config.required_count("linear_num_key_heads", MAX_COUNT)?,
            value_heads: config.required_count("linear_num_value_heads", MAX_COUNT)?,
            key_size: config.required_count("linear_key_head_dim", LARGEST_DELTA_HEAD)?,
            value_size: config.required_count("linear_value_head_dim", LARGEST_DELTA_HEAD)?,
            taps: config.required_count("linear_conv_kernel_dim", MOST_TAPS)?,
        };
        let DeltaSizes { value_heads, key_size, value_size, taps, .. } = sizes;
        if !value_heads.is_multiple_of(sizes.key_heads) {
            return Err(config.error("linear_num_key_heads", format!("must divide the {value_heads} value heads")));
        }
        let (hidden, channels, values) = (self.sizes.hidden, sizes.channels(), sizes.value_width());
        self.add(self.slot(LayerSlot::DecayBias), "linear_attn.dt_bias", &[value_heads]);
        self.add(self.slot(LayerSlot::LogRates), "linear_attn.A_log", &[value_heads]);
        self.add(self.slot(LayerSlot::Convolution), "linear_attn.conv1d.weight", &[channels, 1, taps]);
        self.inner_norm(LayerSlot::ResultNorm, "linear_attn.norm", value_size, values);
        self.unbiased(Projection::QueryKeyValue, "linear_attn.in_proj_qkv", [channels, hidden]);
        self.unbiased(Projection::OutputGate, "linear_attn.in_proj_z", [values, hidden]);
        self.unbiased(Projection::Strength, "linear_attn.in_proj_b", [value_heads, hidden]);
        self.unbiased(Projection::Decay, "linear_attn.in_proj_a", [value_heads, hidden]);
        self.unbiased(Projection::Output, "linear_attn.out_proj", [hidden, values]);
        self.mark_recurrent(
            Recurrence::DeltaNet(sizes),
            3 * channels + 4 * values,
            values * key_size + channels * taps,
        );
        Ok(())
    }

    /// Adds a projection that has no bias.
    pub fn unbiased(&mut self, projection: Projection, module: &str, shape: [usize; 2]) {
        self.linear_in_slots(LayerSlot::Weight(projection), LayerSlot::Bias(projection), module, shape, false);
    }

    /// Other runtimes keep about `activations` values of each token in this mixer, and `state` of each sequence.
    fn mark_recurrent(&mut self, recurrence: Recurrence, activations: usize, state: usize) {
        self.sizes.recurrence = Some(recurrence);
        self.sizes.recurrent_layers.insert(self.layer_index());
        let shape = self.layer_shape();
        shape.normed += activations;
        shape.state = state;
        self.note("Plans for PyTorch and MLX count the activations of the layers without attention only roughly.");
    }
}
