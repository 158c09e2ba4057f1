//! How long a run will take, from its arithmetic and a moment's measurement of this machine.

use std::time::{Duration, Instant};

use anyhow::Result;
use tightfit_model::Architecture;
use tightfit_planner::{Format, Method, Plan};
use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Output, PackedTensor, Product, Scratch, matmul};
use tightfit_trainer::{Curriculum, Dataset};

/// The share of a step that goes into its large products.
const IN_PRODUCTS: f64 = 0.85;

/// Multiply-adds a second, in passes of this many tokens.
fn rate(tokens: usize, threads: usize) -> Result<f64> {
    let (rows, inputs, outputs) = (tokens.clamp(1, 256), 512, 1024 * threads.div_ceil(2));
    let weight = PackedTensor::pack(&Array2::ones((outputs, inputs)), Format::Bf16)?;
    let (x, mut y, scratch) =
        (Array2::ones((rows, inputs)), Array2::zeros((rows, outputs)), &mut Scratch::new(threads));
    let (started, mut products) = (Instant::now(), 0);
    while started.elapsed() < Duration::from_millis(300) {
        matmul(&[Product::new(x.view(), weight.matrix().t())], Output::Set(y.view_mut()), scratch)?;
        products += 1;
    }
    Ok((products * rows * inputs * outputs) as f64 / started.elapsed().as_secs_f64())
}

/// Evaluation, loading and waiting for the disk are left out.
pub fn time(architecture: &Architecture, plan: &Plan, curriculum: &Curriculum<'_>, data: &Dataset) -> Result<Duration> {
    let (sizes, job, rows) = (architecture.dimensions(), &plan.job, data.rows() as f64);
    let (row, targets) = (data.tokens() as f64 / rows, data.target_tokens() as f64 / rows);
    let weights: usize =
        architecture.tensors().iter().filter(|spec| spec.is_projection()).map(|spec| spec.parameters()).sum();
    let layer = weights as f64 / sizes.layers as f64 + row * (sizes.heads * sizes.head_size) as f64;
    let (is_full, depth) = (job.method == Method::Full, job.layers.unwrap_or(sizes.layers));
    let runs = sizes.layers + depth * (1 + usize::from(is_full)) + plan.tactics.recomputed_layers;
    let adapters = if is_full { 0 } else { 3 * plan.trainable_params };
    let head = (sizes.vocabulary * sizes.hidden * (2 + 2 * usize::from(is_full))) as f64;
    // All but two rows of an update take their prefix from the cache.
    let own = row - plan.shape.cached as f64 * (1.0 - 2.0 / job.batch_size() as f64).max(0.0);
    let epoch = rows * (own * (layer * runs as f64 + adapters as f64) + targets * head);
    let work = epoch * curriculum.steps() as f64 / curriculum.steps_per_epoch() as f64;
    Ok(Duration::try_from_secs_f64(
        work / IN_PRODUCTS / rate(own as usize * job.micro_batch.unwrap_or(1), job.threads)?,
    )?)
}
