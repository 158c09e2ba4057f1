//! The multiply-adds of a job, and the time that they take.

use tightfit_model::Dimensions;
use tightfit_model::internal::TensorSpec;
use tightfit_planner::{Method, Objective, Outline, Plan};
use tightfit_quant_core::Precision;

use super::products::{ProductRates, Sample};
use crate::Error;

/// The share of a step that goes into its large products, if those are in f32.
const SHARE_IN_PRODUCTS: f64 = 0.85;

/// The mean sizes of training rows, in tokens.
#[derive(Clone, Copy)]
pub struct RowSizes {
    pub tokens: f64,
    pub targets: f64,
    /// The prefix that all rows share.
    pub shared: f64,
}

/// The time that one process computes for each row that it trains on. `sizes` are those of `model`.
pub fn seconds_per_row(
    model: &Outline,
    sizes: &Dimensions,
    plan: &Plan,
    rows: RowSizes,
    rates: &mut ProductRates,
) -> Result<f64, Error> {
    let job = &plan.job;
    // All but two rows of an update take their prefix from the cache.
    let cached_share = (1.0 - 2.0 / job.batch_size() as f64).max(0.0);
    let run_tokens = rows.tokens - rows.shared * cached_share;

    let layers = work_per_token(model, sizes, plan, rows.tokens);
    let with_weights = run_tokens * layers.with_weights + rows.targets * work_per_target(sizes, plan);
    let all = with_weights + run_tokens * layers.other;
    // The rest of a step takes as long at any precision.
    let in_f32 = all / SHARE_IN_PRODUCTS - with_weights;

    let tokens_per_pass = run_tokens as usize * job.micro_batch.unwrap_or(1);
    let mut rate = |precision| rates.of(Sample::of_training(tokens_per_pass, precision));
    Ok(with_weights / rate(job.precision.arithmetic())? + in_f32 / rate(Precision::F32)?)
}

/// How many epochs of plain steps take as long as `epochs` of the plan's objective, whose other passes go only forward.
pub fn epochs_of_work(plan: &Plan, epochs: f64) -> f64 {
    const FORWARD_SHARE: f64 = 0.4;
    let objective = plan.job.objective;
    let (in_each_epoch, for_the_reference) = match objective {
        // Each prompt is also scored with another row's answer.
        Objective::Kto => (1.0, 2.0),
        _ if objective.has_pairs() && !plan.shape.has_whole_pairs => (0.5, 1.0),
        _ => (0.0, 1.0),
    };
    let reference_epochs = if objective.has_reference() { epochs.min(1.0) } else { 0.0 };
    epochs + FORWARD_SHARE * (in_each_epoch * epochs + for_the_reference * reference_epochs)
}

/// The time that generation computes for each token of each answer, when the context is half full.
pub fn seconds_per_generated_token(
    model: &Outline,
    sizes: &Dimensions,
    plan: &Plan,
    rates: &mut ProductRates,
) -> Result<f64, Error> {
    let job = &plan.job;
    let weights = projection_weights(model) + sizes.vocabulary * sizes.hidden;
    let attention = job.seq_len as f64 * (sizes.layers * sizes.heads * sizes.head_size) as f64;
    let projection = model.tensors().iter().find(|spec| spec.is_projection()).expect("a decoder has projections");
    let format = job.storage(model)?.format_of(projection);
    let rate = rates.of(Sample::of_generation(job.batch_size(), weights, format, job.precision.arithmetic()))?;
    Ok((weights as f64 + attention) / SHARE_IN_PRODUCTS / rate)
}

/// The weights in the projections that one token goes through.
fn projection_weights(model: &Outline) -> usize {
    let experts = model.dimensions().and_then(|sizes| sizes.experts);
    let used = |spec: &TensorSpec| match experts.zip(spec.slot.expert()) {
        Some((experts, (index, _))) => index < experts.active,
        None => spec.is_projection(),
    };
    model.tensors().iter().filter(|spec| used(spec)).map(|spec| spec.parameters()).sum()
}

/// Some multiply-adds.
struct Work {
    /// Those with the model's weights, which take the job's precision.
    with_weights: f64,
    /// Those of attention and the adapters.
    other: f64,
}

/// The multiply-adds in the layers for one token of a row of `row_len`.
fn work_per_token(model: &Outline, sizes: &Dimensions, plan: &Plan, row_len: f64) -> Work {
    let attention = row_len * (sizes.heads * sizes.head_size) as f64;

    // Going back through a layer takes one product for its input's gradient, and another if its weights are trained.
    let is_full = plan.job.method == Method::Full;
    let backward = plan.job.layers.unwrap_or(sizes.layers) * if is_full { 2 } else { 1 };
    // Experts always run forward again, and a token meets the adapters of only a few.
    let recomputed =
        if sizes.experts.is_some() { plan.job.layers.unwrap_or(sizes.layers) } else { plan.tactics.recomputed_layers };
    let layer_passes = sizes.layers + backward + recomputed;
    let used_params =
        sizes.experts.map_or(plan.trainable_params, |experts| plan.trainable_params / experts.count * experts.active);
    let adapters = if is_full { 0 } else { 3 * used_params };
    Work {
        with_weights: projection_weights(model) as f64 / sizes.layers as f64 * layer_passes as f64,
        other: attention * layer_passes as f64 + adapters as f64,
    }
}

/// The multiply-adds in the head for one target.
fn work_per_target(sizes: &Dimensions, plan: &Plan) -> f64 {
    let products = if plan.job.method == Method::Full { 4 } else { 2 };
    (products * sizes.vocabulary * sizes.hidden) as f64
}
