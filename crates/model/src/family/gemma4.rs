//! The tensors of Gemma 4, whose layers differ in their heads, in their MLPs and in whether they have keys of their own.

use serde_json::Value;

use crate::config::Fields;
use crate::outline::{Builder, MAX_COUNT, MAX_WIDTH};
use crate::{Error, LayerSlot, LayerVariety, Projection, Slot};

const OVERRIDES_FIELD: &str = "per_layer_config";

/// The number of key heads and the width of one, in the layer with this index, which has full attention.
fn full_heads(builder: &Builder<'_>, layer: usize, usual: [usize; 2]) -> Result<[usize; 2], Error> {
    let config = builder.config;
    let heads = builder.sizes.heads;
    let Some(overrides) = config.object(OVERRIDES_FIELD)? else {
        let kv_heads = config.count("num_global_key_value_heads", heads)?.filter(|_| values_are_keys(config));
        return Ok([kv_heads.unwrap_or(usual[0]), config.required_count("global_head_dim", MAX_COUNT)?]);
    };
    // The keys may have zeros in front.
    let own = overrides.map.iter().find(|(key, _)| key.parse() == Ok(layer)).and_then(|(_, own)| own.as_object());
    let Some(own) = own.map(|map| Fields { map, ..overrides }) else { return Ok(usual) };
    if let Some(other) = own.map.keys().find(|key| !["num_key_value_heads", "head_dim"].contains(&key.as_str())) {
        return Err(own.error(other, "cannot be set for one layer"));
    }
    Ok([
        own.count("num_key_value_heads", heads)?.unwrap_or(usual[0]),
        own.count("head_dim", MAX_COUNT)?.unwrap_or(usual[1]),
    ])
}

fn values_are_keys(config: Fields<'_>) -> bool {
    config.get("attention_k_eq_v") == Some(&Value::Bool(true))
}

/// Works out how the layers differ. The builder's own sizes then are those of the layers with full attention.
fn read_variety(builder: &mut Builder<'_>) -> Result<(), Error> {
    let config = builder.config;
    config.only("enable_moe_block", false.into())?;
    let layers = builder.sizes.layers;
    let usual = [builder.sizes.kv_heads, builder.sizes.head_size];
    let [kv_heads, head_size] = full_heads(builder, layers - 1, usual)?;
    for layer in 0..layers {
        // The last layer has full attention, whatever the config says.
        let has_window = builder.has_window(layer)? && layer + 1 < layers;
        let has_own_sizes = !has_window || config.get(OVERRIDES_FIELD).is_some();
        if has_own_sizes && full_heads(builder, layer, usual)? != if has_window { usual } else { [kv_heads, head_size] }
        {
            return Err(
                config.error(OVERRIDES_FIELD, "must be the same for all layers with full attention, and set no others")
            );
        }
        if has_window {
            builder.sizes.layers_with_windows.insert(layer);
        }
    }
    if !builder.sizes.heads.is_multiple_of(kv_heads) {
        return Err(config.error("num_global_key_value_heads", "must divide the number of attention heads"));
    }
    let sizes = &mut builder.sizes;
    let first_borrower = layers.saturating_sub(config.count_or_zero("num_kv_shared_layers")?);
    sizes.variety = Some(LayerVariety {
        window_kv_heads: usual[0],
        window_head_size: usual[1],
        first_borrower,
        early_intermediate: sizes.intermediate,
        layer_input: config.count_or_zero("hidden_size_per_layer_input")?,
    });
    (sizes.kv_heads, sizes.head_size) = (kv_heads, head_size);
    if (first_borrower..layers).any(|layer| sizes.lender_of(layer).is_none()) {
        return Err(
            config.error("num_kv_shared_layers", "leaves a layer with no earlier one of its type to share with")
        );
    }
    Ok(())
}

/// Adds one layer.
pub(super) fn layer(builder: &mut Builder<'_>) -> Result<(), Error> {
    let index = builder.layer_index();
    if index == 0 {
        read_variety(builder)?;
    }
    let of_model = builder.sizes;
    let has_window = of_model.layers_with_windows.contains(index);
    let borrows = of_model.lender_of(index).is_some();
    if has_window {
        builder.sizes = of_model.in_windowed_layers();
    }
    if borrows && builder.config.is_true("use_double_wide_mlp")? {
        builder.sizes.intermediate *= 2;
    }
    builder.decoder_layer()?;
    builder.sizes = of_model;

    if !has_window {
        builder.layer_shape().window = None;
    }
    let is_of = |slot, projection| slot == LayerSlot::Weight(projection) || slot == LayerSlot::Bias(projection);
    if borrows {
        builder.layer_shape().cached = 0;
        builder.remove(|slot| is_of(slot, Projection::Key) || slot == LayerSlot::KeyNorm);
    }
    if borrows || !has_window && values_are_keys(builder.config) {
        builder.remove(|slot| is_of(slot, Projection::Value));
    }

    let (hidden, width) = (of_model.hidden, of_model.layer_input());
    if width > 0 {
        builder.unbiased(Projection::InputGate, "per_layer_input_gate", [width, hidden]);
        builder.unbiased(Projection::InputOutput, "per_layer_projection", [hidden, width]);
        builder.inner_norm(LayerSlot::InputNorm, "post_per_layer_input_norm", hidden, hidden + 3 * width);
    }
    builder.add(builder.slot(LayerSlot::OutputScale), "layer_scalar", &[1]);
    Ok(())
}

/// Adds the tensors that make the layers' own inputs.
pub(super) fn layer_inputs(builder: &mut Builder<'_>) -> Result<(), Error> {
    let sizes = builder.sizes;
    let all_widths = sizes.layers * sizes.layer_input();
    if all_widths == 0 {
        return Ok(());
    }
    if all_widths > MAX_WIDTH {
        return Err(builder.config.error("hidden_size_per_layer_input", "is too wide"));
    }
    builder.config.only("vocab_size_per_layer_input", sizes.vocabulary.into())?;
    let prefix = builder.family.prefix;
    builder.add(Slot::LayerInputs, &format!("{prefix}embed_tokens_per_layer.weight"), &[sizes.vocabulary, all_widths]);
    builder.add(
        Slot::LayerInputProjection,
        &format!("{prefix}per_layer_model_projection.weight"),
        &[all_widths, sizes.hidden],
    );
    builder.last_matrix().adapter_sides = Some([all_widths, sizes.hidden]);
    builder.add(Slot::LayerInputNorm, &format!("{prefix}per_layer_projection_norm.weight"), &[sizes.layer_input()]);
    Ok(())
}
