//! The parts that only one family has. The table of families points to these functions.

use serde_json::Value;

use super::{Family, When};
use crate::Error;
use crate::config::Fields;
use crate::outline::{Builder, MAX_COUNT, MAX_WIDTH};

/// The attention modules of OPT, of LFM2 and of the SigLIP image encoder.
pub(super) const OPT_ATTENTION: [&str; 4] =
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"];

/// Falcon's config chooses its norms, and whether it has multi-query attention.
pub(super) fn falcon(mut family: Family, config: Fields<'_>) -> Result<Family, Error> {
    let is_new = config.is_true("new_decoder_architecture")?;
    let parallel_norms = config.count("num_ln_in_parallel_attn", 2)?.unwrap_or(if is_new { 2 } else { 1 });
    if config.is_true("parallel_attn")? {
        family.norms = if parallel_norms == 2 { &["ln_attn", "ln_mlp"] } else { &["input_layernorm"] };
    }
    family.multi_query = if is_new { When::Never } else { When::Flag("multi_query") };
    Ok(family)
}

/// OPT's config may leave out the final norm.
pub(super) fn opt(mut family: Family, config: Fields<'_>) -> Result<Family, Error> {
    if !config.is_true("do_layer_norm_before")? || config.is_true("_remove_final_layer_norm")? {
        family.final_norm = None;
    }
    Ok(family)
}

/// Adds OPT's projections from and to embeddings that are narrower than its layers.
pub(super) fn embedding_projections(builder: &mut Builder<'_>) -> Result<(), Error> {
    let hidden = builder.sizes.hidden;
    let width = builder.embedding_width()?;
    if width != hidden {
        builder.linear("model.decoder.project_in", [hidden, width], false);
        builder.linear("model.decoder.project_out", [width, hidden], false);
    }
    Ok(())
}

/// Adds the bias that Phi has on its logits.
pub(super) fn head_bias(builder: &mut Builder<'_>) -> Result<(), Error> {
    builder.plain("lm_head.bias", &[builder.sizes.vocabulary]);
    Ok(())
}

/// Adds BERT's token types and its pooler.
pub(super) fn bert_pooler(builder: &mut Builder<'_>) -> Result<(), Error> {
    let types = builder.config.required_count("type_vocab_size", MAX_WIDTH)?;
    let hidden = builder.sizes.hidden;
    builder.plain("embeddings.token_type_embeddings.weight", &[types, hidden]);
    builder.linear("pooler.dense", [hidden, hidden], true);
    builder.note("It is planned as a bare encoder: a task's head and its logits are left out.");
    Ok(())
}

/// LFM2's config states a width from which that of its MLP is worked out.
pub(super) fn lfm2_mlp_width(stated: usize, config: Fields<'_>) -> Result<usize, Error> {
    let stated = config.count("block_ff_dim", MAX_WIDTH)?.unwrap_or(stated);
    if !config.is_true("block_auto_adjust_ff_dim")? {
        return Ok(stated);
    }
    let mut width = 2 * stated / 3;
    if let Some(multiplier) = config.positive("block_ffn_dim_multiplier")? {
        let multiplied = ((multiplier * width as f64) as usize).min(MAX_WIDTH);
        width = multiplied.next_multiple_of(config.required_count("block_multiple_of", MAX_WIDTH)?);
    }
    if (1..MAX_WIDTH).contains(&width) {
        Ok(width)
    } else {
        Err(config.error("block_ff_dim", format!("comes to {width}")))
    }
}

/// Adds one of LFM2's layers, which has attention or a short convolution.
pub(super) fn lfm2_layer(builder: &mut Builder<'_>) -> Result<(), Error> {
    let listed = builder.config.get("full_attn_idxs").and_then(Value::as_array);
    let has_attention = listed.is_none_or(|layers| layers.contains(&builder.layer_index().into()));
    builder.norms();
    if builder.is_of_type("conv")?.unwrap_or(!has_attention) {
        builder.short_convolution()?
    } else {
        builder.attention()?
    }
    builder.mlp()
}

/// Adds one of Qwen3.5's layers, which has attention or Gated DeltaNet.
pub(super) fn qwen3_5_layer(builder: &mut Builder<'_>) -> Result<(), Error> {
    let interval = builder.config.required_count("full_attention_interval", MAX_COUNT)?;
    let has_attention = (builder.layer_index() + 1).is_multiple_of(interval);
    builder.norms();
    if builder.is_of_type("linear_attention")?.unwrap_or(!has_attention) {
        builder.delta_net()?
    } else {
        builder.attention()?
    }
    builder.mlp()
}

/// Adds one of gpt-oss's layers, which has an attention sink for each head.
pub(super) fn layer_with_sinks(builder: &mut Builder<'_>) -> Result<(), Error> {
    builder.plain("self_attn.sinks", &[builder.sizes.heads]);
    builder.decoder_layer()
}

/// Adds Gemma 3's image encoder.
pub(super) fn siglip_tower(builder: &mut Builder<'_>) -> Result<(), Error> {
    let top_level = builder.top_level;
    let vision = top_level.object("vision_config")?.ok_or_else(|| top_level.error("vision_config", "is missing"))?;
    let size = |field, default| vision.count(field, MAX_WIDTH).map(|size| size.unwrap_or(default));
    let hidden = size("hidden_size", 768)?;
    let intermediate = size("intermediate_size", 3072)?;
    let patch = size("patch_size", 16)?;
    let channels = size("num_channels", 3)?;
    let patches = (size("image_size", 224)? / patch).pow(2);
    let layers = vision.count("num_hidden_layers", MAX_COUNT)?.unwrap_or(12);
    let name = |rest: &str| format!("model.vision_tower.{rest}");

    builder.plain(&name("embeddings.patch_embedding.weight"), &[hidden, channels, patch, patch]);
    builder.plain(&name("embeddings.patch_embedding.bias"), &[hidden]);
    builder.plain(&name("embeddings.position_embedding.weight"), &[patches, hidden]);
    for layer in 0..layers {
        let name = |rest: &str| name(&format!("encoder.layers.{layer}.{rest}"));
        for module in OPT_ATTENTION {
            builder.linear(&name(module), [hidden, hidden], true);
        }
        builder.linear(&name("mlp.fc1"), [intermediate, hidden], true);
        builder.linear(&name("mlp.fc2"), [hidden, intermediate], true);
        for vector in ["layer_norm1.weight", "layer_norm1.bias", "layer_norm2.weight", "layer_norm2.bias"] {
            builder.plain(&name(vector), &[hidden]);
        }
    }
    builder.plain(&name("post_layernorm.weight"), &[hidden]);
    builder.plain(&name("post_layernorm.bias"), &[hidden]);

    if vision.flag("vision_use_head")? != Some(false) {
        builder.plain(&name("head.attention.in_proj_weight"), &[3 * hidden, hidden]);
        builder.plain(&name("head.attention.in_proj_bias"), &[3 * hidden]);
        builder.linear(&name("head.attention.out_proj"), [hidden, hidden], true);
        builder.linear(&name("head.mlp.fc1"), [intermediate, hidden], true);
        builder.linear(&name("head.mlp.fc2"), [hidden, intermediate], true);
        for vector in ["head.probe", "head.layernorm.weight", "head.layernorm.bias"] {
            builder.plain(&name(vector), &[hidden]);
        }
    }

    builder.plain("model.multi_modal_projector.mm_input_projection_weight", &[hidden, builder.sizes.hidden]);
    builder.plain("model.multi_modal_projector.mm_soft_emb_norm.weight", &[hidden]);
    builder.note("The image encoder's weights are counted, and its activations are not: the plan is for text.");
    Ok(())
}

/// Adds one of Nemotron-H's layers, which is attention, an MLP or a Mamba-2 mixer, as the config's pattern says.
pub(super) fn hybrid_layer(builder: &mut Builder<'_>) -> Result<(), Error> {
    const FIELD: &str = "hybrid_override_pattern";
    builder.norms();
    let pattern = builder.config.required(FIELD, Fields::text)?;
    match pattern.as_bytes().get(builder.layer_index()) {
        Some(b'*') => builder.attention(),
        Some(b'-') => builder.mlp(),
        Some(b'M') => mamba_mixer(builder),
        _ => Err(builder.config.error(FIELD, "must have M, * or - for every layer")),
    }
}

fn mamba_mixer(builder: &mut Builder<'_>) -> Result<(), Error> {
    let config = builder.config;
    let hidden = builder.sizes.hidden;
    let size = |field| config.required_count(field, MAX_COUNT);
    let heads = size("mamba_num_heads")?;
    let state_size = size("ssm_state_size")?;
    let kernel = size("conv_kernel")?;
    let inner = heads * size("mamba_head_dim")?;
    let conv_channels = inner + 2 * size("n_groups")? * state_size;
    let has_bias = config.is_true("use_bias")?;

    for name in ["mixer.dt_bias", "mixer.A_log", "mixer.D"] {
        builder.plain(name, &[heads]);
    }
    builder.plain("mixer.conv1d.weight", &[conv_channels, 1, kernel]);
    if config.is_true("use_conv_bias")? {
        builder.plain("mixer.conv1d.bias", &[conv_channels]);
    }
    builder.plain("mixer.norm.weight", &[inner]);
    builder.linear("mixer.in_proj", [inner + conv_channels + heads, hidden], has_bias);
    builder.linear("mixer.out_proj", [hidden, inner], has_bias);
    // The fused kernel bypasses `out_proj`, so PEFT refuses to adapt it.
    builder.last_matrix().adapter_sides = None;

    let shape = builder.layer_shape();
    shape.mlp = conv_channels;
    shape.is_gated = true;
    shape.state = inner * state_size + conv_channels * kernel;
    builder.note("A Mamba layer's activations are counted as those of a gated MLP of its width.");
    Ok(())
}
