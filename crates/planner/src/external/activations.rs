//! The activations that another runtime's autograd saves, and those that it needs only while a layer runs.

use tightfit_model::internal::LayerShape;

use super::setup::Setup;
use crate::Method;
use crate::ledger::F32_BYTES;
use crate::model::LayerAdapters;

/// The bytes that the forward pass saves for the backward pass.
pub(super) struct Saved {
    /// What all layers hold at the end of the forward pass. With checkpointing, that is only their inputs.
    pub all_layers: f64,
    /// What the largest layer holds while the backward pass is in it.
    pub largest_layer: f64,
}

pub(super) fn saved(setup: &Setup<'_>) -> Saved {
    let scenario = setup.scenario;
    if setup.model.outline.dimensions().is_none() {
        return Saved { all_layers: setup.float_bytes() * scenario.linear_activations(), largest_layer: 0.0 };
    }
    let layers = setup.model.outline.layers();
    // Checkpointing makes the embeddings' output need a gradient, and so takes the backward pass through every layer.
    let depth = if setup.job.checkpointing { layers.len() } else { scenario.backward_layers() };

    // Both lists end at the model's last layer, and the adapters' list may be the shorter.
    let mut adapters = scenario.adapters.layers.iter().rev().copied();
    let mut sum_per_token = 0.0;
    let mut largest_per_token = 0.0f64;
    for layer in layers.iter().rev().take(depth) {
        let per_token = saved_per_token(setup, layer, adapters.next().unwrap_or_default());
        sum_per_token += per_token;
        largest_per_token = largest_per_token.max(per_token);
    }
    if setup.job.checkpointing {
        // A token's inputs to the layers are [depth, hidden].
        sum_per_token = depth as f64 * setup.hidden() * setup.residual_bytes();
    }
    Saved { all_layers: setup.tokens() * sum_per_token, largest_layer: setup.tokens() * largest_per_token }
}

/// The bytes that one layer saves for each token.
fn saved_per_token(setup: &Setup<'_>, layer: &LayerShape, adapters: LayerAdapters) -> f64 {
    // A linear layer saves its input only if its weight is trained.
    let linear_inputs = if setup.job.trains_weights() { 1.0 } else { 0.0 };

    // The outputs of the layer's two norms, each [hidden], are the inputs of attention and of the MLP.
    let norm_outputs = linear_inputs * setup.float_bytes() * 2.0 * setup.hidden();
    let norms = norm_bytes_per_value(setup) * layer.normed as f64 + norm_outputs;
    let row_len = setup.scenario.shape.longest_row;
    let attention = setup.attention.saved_bytes_per_token(layer, setup.float_bytes(), row_len);
    // A gated MLP saves the gate, its activation and the up projection, each [mlp]. A plain one saves one such tensor.
    let mlp_tensors = if layer.is_gated { 3.0 } else { 1.0 };
    let mlp_values = (mlp_tensors + linear_inputs) * layer.mlp as f64;
    // Each expert that the token is sent to saves its output [hidden].
    let expert_values = (1.0 + linear_inputs) * setup.hidden() * layer.routed as f64;
    let feed_forward = setup.residual_bytes() * (mlp_values + expert_values);
    norms + attention + feed_forward + saved_by_adapters(setup, adapters)
}

/// The bytes that one layer's adapters save for each token.
fn saved_by_adapters(setup: &Setup<'_>, adapters: LayerAdapters) -> f64 {
    let job = setup.job;
    // PEFT copies each adapter's input to f32, except under the autocast that goes with a quantized base.
    let input_bytes = if setup.is_mlx() || job.is_quantized() { setup.float_bytes() } else { F32_BYTES };
    let mut bytes = input_bytes * adapters.inputs as f64 + F32_BYTES * adapters.ranks(job.rank) as f64;
    if job.method == Method::Dora {
        // DoRA scales the base's output and the adapter's, and saves both.
        bytes += (setup.residual_bytes() + F32_BYTES) * adapters.outputs as f64;
    }
    bytes
}

/// The bytes that the norm before the head saves, with its output.
pub(super) fn final_norm_bytes(setup: &Setup<'_>) -> f64 {
    setup.tokens() * setup.hidden() * (norm_bytes_per_value(setup) + setup.float_bytes())
}

/// PyTorch's norm saves an f32 copy of its input and, if its weight is trained, the normalized values too.
fn norm_bytes_per_value(setup: &Setup<'_>) -> f64 {
    if setup.is_mlx() {
        setup.float_bytes()
    } else if setup.job.trains_weights() {
        F32_BYTES + setup.float_bytes()
    } else {
        F32_BYTES
    }
}

/// The bytes that a layer needs only while it runs.
///
/// They are three tensors as wide as the MLP or else attention's scores, and a few as wide as the residual stream.
pub(super) fn temporary_bytes(setup: &Setup<'_>) -> f64 {
    let layers = setup.model.outline.layers();
    let mlp = setup.residual_bytes() * 3.0 * widest_mlp(setup);
    let heads = layers.iter().map(|layer| layer.heads).max().unwrap_or(0);
    let scores = setup.attention.temporary_bytes_per_token(heads, setup.scenario.shape.longest_row);
    // Picking an expert's tokens gives a gradient as large as the whole stream, which is added to that of the others.
    let has_experts = layers.iter().any(|layer| layer.routed > 0);
    let stream_tensors = if has_experts { 4.0 } else { 2.0 };
    let stream = setup.residual_bytes() * stream_tensors * setup.hidden();
    setup.tokens() * (mlp.max(scores) + stream)
}

/// The most values inside an MLP that exist at once, for each token.
fn widest_mlp(setup: &Setup<'_>) -> f64 {
    let experts = setup.model.specs().map(|spec| spec.experts().0).max().unwrap_or(1);
    let mut widest = 0.0f64;
    for layer in setup.model.outline.layers() {
        let mut width = layer.mlp as f64;
        // Quantized experts run one after another.
        if layer.routed > 0 && setup.job.is_quantized() {
            width /= experts as f64;
        }
        widest = widest.max(width);
    }
    widest
}

/// The number of logits for `tokens` tokens, which are [tokens, vocabulary] if the model has a head.
pub(super) fn logit_count(setup: &Setup<'_>, tokens: f64) -> f64 {
    let outline = setup.model.outline;
    match outline.dimensions() {
        Some(dimensions) if outline.has_head() => tokens * dimensions.vocabulary as f64,
        _ => 0.0,
    }
}
