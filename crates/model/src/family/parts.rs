//! The parts that only one family has.

use super::{Family, When};
use crate::Error;
use crate::config::Fields;
use crate::outline::{Builder, MAX_COUNT, MAX_WIDTH};

pub(super) const OPT_ATTENTION: [&str; 4] =
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"];

pub(super) fn falcon(family: Family, config: Fields<'_>) -> Result<Family, Error> {
    let is_new = When::Flag("new_decoder_architecture").holds(config)?;
    let parallel_norms = config.count("num_ln_in_parallel_attn", 2)?.unwrap_or(if is_new { 2 } else { 1 });
    let norms: &[&str] = match (When::Flag("parallel_attn").holds(config)?, parallel_norms) {
        (false, _) => family.norms,
        (true, 2) => &["ln_attn", "ln_mlp"],
        (true, _) => &["input_layernorm"],
    };
    Ok(Family { norms, multi_query: if is_new { When::Never } else { When::Flag("multi_query") }, ..family })
}

pub(super) fn opt(family: Family, config: Fields<'_>) -> Result<Family, Error> {
    let has_final_norm =
        When::Flag("do_layer_norm_before").holds(config)? && !When::Flag("_remove_final_layer_norm").holds(config)?;
    Ok(Family { final_norm: family.final_norm.filter(|_| has_final_norm), ..family })
}

/// OPT's way in and out of embeddings that are narrower than its layers.
pub(super) fn embedding_projections(builder: &mut Builder<'_>) -> Result<(), Error> {
    let (hidden, width) = (builder.sizes.hidden, builder.embedding_width()?);
    if width != hidden {
        builder.linear("model.decoder.project_in", [hidden, width], false);
        builder.linear("model.decoder.project_out", [width, hidden], false);
    }
    Ok(())
}

pub(super) fn head_bias(builder: &mut Builder<'_>) -> Result<(), Error> {
    builder.plain("lm_head.bias", &[builder.sizes.vocabulary]);
    Ok(())
}

pub(super) fn bert_pooler(builder: &mut Builder<'_>) -> Result<(), Error> {
    let (types, hidden) = (builder.config.size("type_vocab_size", MAX_WIDTH)?, builder.sizes.hidden);
    builder.plain("embeddings.token_type_embeddings.weight", &[types, hidden]);
    builder.linear("pooler.dense", [hidden, hidden], true);
    builder.note("It is planned as a bare encoder: a task's head and its logits are left out.");
    Ok(())
}

pub(super) fn layer_with_sinks(builder: &mut Builder<'_>) -> Result<(), Error> {
    builder.plain("self_attn.sinks", &[builder.sizes.heads]);
    builder.decoder_layer()
}

/// Gemma 3's image encoder.
pub(super) fn siglip_tower(builder: &mut Builder<'_>) -> Result<(), Error> {
    let outer = builder.outer;
    let vision = outer.object("vision_config")?.ok_or_else(|| outer.error("vision_config", "is missing"))?;
    let size = |field, default| vision.count(field, MAX_WIDTH).map(|size| size.unwrap_or(default));
    let (hidden, inner, patch) = (size("hidden_size", 768)?, size("intermediate_size", 3072)?, size("patch_size", 16)?);
    let name = |rest: &str| format!("model.vision_tower.{rest}");
    builder.plain(&name("embeddings.patch_embedding.weight"), &[hidden, size("num_channels", 3)?, patch, patch]);
    builder.plain(&name("embeddings.patch_embedding.bias"), &[hidden]);
    builder.plain(&name("embeddings.position_embedding.weight"), &[(size("image_size", 224)? / patch).pow(2), hidden]);
    for layer in 0..vision.count("num_hidden_layers", MAX_COUNT)?.unwrap_or(12) {
        let name = |rest: &str| name(&format!("encoder.layers.{layer}.{rest}"));
        OPT_ATTENTION.iter().for_each(|module| builder.linear(&name(module), [hidden, hidden], true));
        builder.linear(&name("mlp.fc1"), [inner, hidden], true);
        builder.linear(&name("mlp.fc2"), [hidden, inner], true);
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
        builder.linear(&name("head.mlp.fc1"), [inner, hidden], true);
        builder.linear(&name("head.mlp.fc2"), [hidden, inner], true);
        for vector in ["head.probe", "head.layernorm.weight", "head.layernorm.bias"] {
            builder.plain(&name(vector), &[hidden]);
        }
    }
    builder.plain("model.multi_modal_projector.mm_input_projection_weight", &[hidden, builder.sizes.hidden]);
    builder.plain("model.multi_modal_projector.mm_soft_emb_norm.weight", &[hidden]);
    builder.note("The image encoder's weights are counted, and its activations are not: the plan is for text.");
    Ok(())
}

/// A layer that is attention, an MLP or a Mamba-2 mixer, as the config's pattern says.
pub(super) fn hybrid_layer(builder: &mut Builder<'_>) -> Result<(), Error> {
    const FIELD: &str = "hybrid_override_pattern";
    builder.norms();
    match builder.config.required(FIELD, Fields::text)?.as_bytes().get(builder.index()) {
        Some(b'*') => builder.attention(),
        Some(b'-') => builder.mlp(),
        Some(b'M') => mamba_mixer(builder),
        _ => Err(builder.config.error(FIELD, "must have M, * or - for every layer")),
    }
}

fn mamba_mixer(builder: &mut Builder<'_>) -> Result<(), Error> {
    let (config, hidden) = (builder.config, builder.sizes.hidden);
    let size = |field| config.size(field, MAX_COUNT);
    let (heads, state, kernel) = (size("mamba_num_heads")?, size("ssm_state_size")?, size("conv_kernel")?);
    let inner = heads * size("mamba_head_dim")?;
    let (convolved, has_bias) = (inner + 2 * size("n_groups")? * state, When::Flag("use_bias").holds(config)?);
    ["mixer.dt_bias", "mixer.A_log", "mixer.D"].iter().for_each(|name| builder.plain(name, &[heads]));
    builder.plain("mixer.conv1d.weight", &[convolved, 1, kernel]);
    if When::Flag("use_conv_bias").holds(config)? {
        builder.plain("mixer.conv1d.bias", &[convolved]);
    }
    builder.plain("mixer.norm.weight", &[inner]);
    builder.linear("mixer.in_proj", [inner + convolved + heads, hidden], has_bias);
    builder.linear("mixer.out_proj", [hidden, inner], has_bias);
    // The fused kernel bypasses the module, so PEFT refuses it.
    builder.last_matrix().adapter_sides = None;
    let shape = builder.shape();
    (shape.mlp, shape.is_gated, shape.state) = (convolved, true, inner * state + convolved * kernel);
    builder.note("A Mamba layer's activations are counted as those of a gated MLP of its width.");
    Ok(())
}
