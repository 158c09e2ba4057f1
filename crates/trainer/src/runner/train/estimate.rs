//! How long a run will take, from its arithmetic and a moment's measurement of this machine.

use std::time::{Duration, Instant};

use tightfit_model::Architecture;
use tightfit_planner::{Format, Method, Plan};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Output, PackedTensor, Precision, Product, Scratch, matmul};

use crate::{Curriculum, Error};

/// The share of a step that goes into its large products, if those are in f32.
const SHARE_IN_PRODUCTS: f64 = 0.85;
const MEASURING_TIME: Duration = Duration::from_millis(200);

/// The time of a run's steps in one process. Evaluation, loading and waiting for the disk are left out.
pub fn seconds(architecture: &Architecture, plan: &Plan, curriculum: &Curriculum<'_>) -> Result<f64, Error> {
    let job = &plan.job;
    let data = curriculum.data;
    let rows = data.rows() as f64;
    let tokens_per_row = data.tokens() as f64 / rows;
    let targets_per_row = data.target_tokens() as f64 / rows;
    // All but two rows of an update take their prefix from the cache.
    let cached_share = (1.0 - 2.0 / job.batch_size() as f64).max(0.0);
    let run_tokens_per_row = tokens_per_row - plan.shape.cached as f64 * cached_share;

    let layers = work_per_token(architecture, plan, tokens_per_row);
    let with_weights = run_tokens_per_row * layers.with_weights + targets_per_row * work_per_target(architecture, plan);
    let all = with_weights + run_tokens_per_row * layers.other;
    // The rest of a step takes as long at any precision.
    let in_f32 = all / SHARE_IN_PRODUCTS - with_weights;

    let tokens_per_pass = run_tokens_per_row as usize * job.micro_batch.unwrap_or(1);
    let rate = |precision| measure_rate(tokens_per_pass, job.threads, precision);
    let seconds_per_row = with_weights / rate(job.precision.arithmetic())? + in_f32 / rate(Precision::F32)?;
    let epochs = curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64;
    Ok(epochs * rows * seconds_per_row)
}

/// Some multiply-adds.
struct Work {
    /// Those with the model's weights, which take the job's precision.
    with_weights: f64,
    /// Those of attention and the adapters.
    other: f64,
}

/// The multiply-adds in the layers for one token of a row of `row_len`.
fn work_per_token(architecture: &Architecture, plan: &Plan, row_len: f64) -> Work {
    let sizes = architecture.dimensions();
    let projections = architecture.tensors().iter().filter(|spec| spec.is_projection());
    let weights: usize = projections.map(|spec| spec.parameters()).sum();
    let attention = row_len * (sizes.heads * sizes.head_size) as f64;

    // Going back through a layer takes one product for its input's gradient, and another if its weights are trained.
    let is_full = plan.job.method == Method::Full;
    let backward = plan.job.layers.unwrap_or(sizes.layers) * if is_full { 2 } else { 1 };
    let layer_passes = sizes.layers + backward + plan.tactics.recomputed_layers;
    let adapters = if is_full { 0 } else { 3 * plan.trainable_params };
    Work {
        with_weights: weights as f64 / sizes.layers as f64 * layer_passes as f64,
        other: attention * layer_passes as f64 + adapters as f64,
    }
}

/// The multiply-adds in the head for one target.
fn work_per_target(architecture: &Architecture, plan: &Plan) -> f64 {
    let sizes = architecture.dimensions();
    let products = if plan.job.method == Method::Full { 4 } else { 2 };
    (products * sizes.vocabulary * sizes.hidden) as f64
}

/// This machine's multiply-adds a second, in passes of this many tokens.
fn measure_rate(tokens: usize, threads: usize, precision: Precision) -> Result<f64, Error> {
    let rows = tokens.clamp(1, 256);
    let inputs = 512;
    let outputs = 1024 * threads.div_ceil(2);
    let weight = PackedTensor::pack(&Array2::ones((outputs, inputs)), Format::Bf16)?;
    let x = Array2::ones((rows, inputs));
    let mut y = Array2::zeros((rows, outputs));
    let mut scratch = Scratch::new(threads);

    let started = Instant::now();
    let mut products = 0;
    while started.elapsed() < MEASURING_TIME {
        let product = Product::new(x.view(), weight.matrix().t()).with_precision(precision);
        matmul(&[product], Output::Set(y.view_mut()), &mut scratch)?;
        products += 1;
    }
    Ok((products * rows * inputs * outputs) as f64 / started.elapsed().as_secs_f64())
}
