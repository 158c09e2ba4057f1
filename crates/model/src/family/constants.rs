//! The constants that only one family has. The table of families points to these functions.

use crate::config::Fields;
use crate::{Error, Maths, NormKind};

/// Gemma 2 caps its attention's scores and its logits.
pub(super) fn gemma2(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    maths.attention_cap = config.positive("attn_logit_softcapping")?.map(|cap| cap as f32);
    maths.logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(())
}

/// Gemma 3's config still has the fields for those caps. Some of Ollama's files set the second.
pub(super) fn gemma3(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    config.only("attn_logit_softcapping", serde_json::Value::Null)?;
    gemma2(maths, config)
}

pub(super) fn granite(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    let factor = |field| config.positive(field).map(|factor| factor.unwrap_or(1.0) as f32);
    maths.embedding_scale = factor("embedding_multiplier")?;
    maths.attention_scale = factor("attention_multiplier")?;
    maths.residual_scale = factor("residual_multiplier")?;
    maths.logit_scale = factor("logits_scaling")?.recip();
    Ok(())
}

/// Ministral 3 lengthens the queries at late positions.
pub(super) fn ministral3(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    let settings = config.object("rope_scaling")?.or(config.object("rope_parameters")?);
    let settings = settings.ok_or_else(|| config.error("rope_parameters", "is missing"))?;
    if settings.get("llama_4_scaling_beta").is_some_and(|beta| beta.as_f64() == Some(0.0)) {
        return Ok(());
    }
    let beta = settings.required("llama_4_scaling_beta", Fields::positive)?;
    let period = settings.required_count("original_max_position_embeddings", usize::MAX)?;
    maths.query_rope = maths.rope.clone().map(|rope| rope.with_growth(beta, period));
    Ok(())
}

pub(super) fn qwen3_5(maths: &mut Maths, _: Fields<'_>) -> Result<(), Error> {
    maths.norm = NormKind::RmsPlusOne;
    Ok(())
}

pub(super) fn gemma4(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    maths.norm = NormKind::Rms;
    maths.attention_scale = 1.0;
    maths.logit_cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    Ok(())
}

/// Training adds no loss that would keep the experts equally busy, and no noise.
pub(super) fn mixtral(_: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    config.only("output_router_logits", false.into())?;
    config.only("router_jitter_noise", 0.into())
}

pub(super) fn qwen3_moe(maths: &mut Maths, config: Fields<'_>) -> Result<(), Error> {
    maths.normalizes_experts = config.is_true("norm_topk_prob")?;
    mixtral(maths, config)
}
