//! The phases of a job in another runtime.
//!
//! A training step has three moments that can be its peak: the loss, the backward pass through one layer, and the
//! update. Each is a phase.

use super::activations::{self, Saved};
use super::setup::{Setup, ZeroStage};
use super::weights::Weights;
use crate::ledger::{Entry, F32_BYTES, total};
use crate::{Component, Method, Optimizer, Phase, Task};

/// FSDP fetches a layer's weights while the layer before it runs.
const THIS_LAYER_AND_THE_NEXT: usize = 2;
/// The 8-bit and 4-bit optimizers keep f32 moments for tensors with fewer values than this.
const SMALLEST_PACKED_TENSOR: usize = 4096;

/// The phases of training.
pub(super) fn training(setup: &Setup<'_>, weights: &Weights<'_>) -> Vec<(Phase, Vec<Entry>)> {
    let step = Step::new(setup, weights);
    vec![
        (Phase::Load, load(setup, weights)),
        (Phase::Loss, step.loss()),
        (Phase::Backward, step.backward()),
        (Phase::Update, step.update()),
    ]
}

/// The phases of a job that has no backward pass.
pub(super) fn forward_only(setup: &Setup<'_>, weights: &Weights<'_>) -> Vec<(Phase, Vec<Entry>)> {
    let job = setup.job;
    let generates = job.task == Task::Inference;
    let cached_values = if generates { setup.model.cached_values(job.batch_size(), job.seq_len) } else { 0.0 };
    let activation_bytes = match setup.model.outline.dimensions() {
        Some(_) => activations::temporary_bytes(setup) + setup.tokens() * setup.hidden() * setup.float_bytes(),
        None => setup.float_bytes() * setup.scenario.linear_activations(),
    };
    // Generation needs logits only for the last token of each sequence.
    let tokens_with_logits = if generates { job.batch_size() as f64 } else { setup.tokens() };
    let logits = activations::logit_count(setup, tokens_with_logits);

    let mut entries = Vec::from(weights.sharded());
    entries.extend([
        (Component::KvCache, setup.float_bytes() * cached_values),
        (Component::Activations, activation_bytes),
        // The model's logits are copied to f32, and their softmax is taken there.
        (Component::Logits, (setup.float_bytes() + 2.0 * F32_BYTES) * logits),
        (Component::Scratch, weights.dequantized_bytes()),
        weights.gathered(THIS_LAYER_AND_THE_NEXT),
    ]);
    let phase = if generates { Phase::Generate } else { Phase::Evaluate };
    vec![(Phase::Load, load(setup, weights)), (phase, entries)]
}

fn load(setup: &Setup<'_>, weights: &Weights<'_>) -> Vec<Entry> {
    // bitsandbytes quantizes on the GPU, so each GPU holds the whole model before it is sharded.
    let mut entries = Vec::from(if setup.job.is_quantized() { weights.unsharded() } else { weights.sharded() });
    // A tensor exists twice while it is quantized or upcast.
    let upcast_bytes = if setup.upcasts() { weights.vocabulary_matrix_bytes() } else { 0.0 };
    entries.push((Component::Scratch, weights.dequantized_bytes().max(upcast_bytes)));
    entries
}

/// What the three phases of a training step have in common.
struct Step<'a> {
    setup: &'a Setup<'a>,
    weights: &'a Weights<'a>,
    /// What is in memory throughout the step.
    held: Vec<Entry>,
    saved: Saved,
    /// This GPU's share of the gradients.
    gradient_bytes: f64,
    /// This GPU's share of the optimizer's moments.
    moment_bytes: f64,
}

impl<'a> Step<'a> {
    fn new(setup: &'a Setup<'a>, weights: &'a Weights<'a>) -> Self {
        let job = setup.job;
        // Adapters are f32 on any base. A gradient has the type of its weight.
        let value_bytes = if job.trains_weights() { setup.float_bytes() } else { F32_BYTES };
        let trained_bytes = value_bytes * setup.scenario.trained_values();
        let shard_bytes = trained_bytes * setup.share_from(ZeroStage::Two);
        let moment_bytes = all_moment_bytes(setup, value_bytes) * setup.share_from(ZeroStage::One);
        // DDP copies the gradients into buckets, to sum them among the GPUs.
        let bucket_bytes = if job.gpus > 1 && !setup.uses_fsdp() { trained_bytes } else { 0.0 };

        let mut held = Vec::from(weights.sharded());
        held.extend([
            (Component::Adapters, if job.trains_weights() { 0.0 } else { shard_bytes }),
            (Component::Optimizer, moment_bytes),
            (Component::Communication, bucket_bytes),
        ]);
        Self { setup, weights, held, saved: activations::saved(setup), gradient_bytes: shard_bytes, moment_bytes }
    }

    fn with_held(&self, entries: &[Entry]) -> Vec<Entry> {
        [&self.held, entries].concat()
    }

    /// The gradients that a pass finds from earlier passes. An update sets them to `None`, so there are some only if it
    /// takes several passes.
    fn accumulated_gradient_bytes(&self) -> f64 {
        let job = self.setup.job;
        if job.batch_size() > job.micro_batch.unwrap_or(1) { self.gradient_bytes } else { 0.0 }
    }

    fn loss(&self) -> Vec<Entry> {
        let setup = self.setup;
        // Gemma 2 caps its logits with a tanh, whose result is saved.
        let capped_bytes = if setup.model.outline.family() == "gemma2" { setup.float_bytes() } else { 0.0 };
        // Beside the model's logits, three tensors are in f32: their log-softmax, its gradient, and their gradient.
        let bytes_per_logit = setup.float_bytes() + capped_bytes + 3.0 * F32_BYTES;
        // Autocast keeps a 16-bit copy of a head that was upcast.
        let head_copy_bytes = if setup.upcasts() { self.weights.vocabulary_matrix_bytes() } else { 0.0 };
        self.with_held(&[
            (Component::Gradients, self.accumulated_gradient_bytes()),
            (Component::Activations, self.saved.all_layers + activations::final_norm_bytes(setup)),
            (Component::Logits, bytes_per_logit * activations::logit_count(setup, setup.tokens())),
            (Component::Scratch, head_copy_bytes),
            self.weights.gathered(THIS_LAYER_AND_THE_NEXT),
        ])
    }

    /// The moment of the backward pass that holds the most.
    ///
    /// Activations give way to gradients as the pass goes on, so that is at one of its ends. transformers' `Trainer`
    /// has let go of the logits by then.
    fn backward(&self) -> Vec<Entry> {
        let setup = self.setup;
        let Saved { all_layers, largest_layer } = self.saved;
        let temporary = activations::temporary_bytes(setup);
        let recomputed = if setup.job.checkpointing { largest_layer } else { 0.0 };
        let layer_scratch = self.weights.dequantized_bytes() + dora_temporary_bytes(setup);
        let vocabulary_gradient = if setup.job.trains_weights() { self.weights.vocabulary_matrix_bytes() } else { 0.0 };

        let at_last_layer = self.with_held(&[
            (Component::Gradients, self.accumulated_gradient_bytes().max(vocabulary_gradient)),
            (Component::Activations, all_layers + recomputed + temporary),
            (Component::Scratch, layer_scratch),
            self.weights.gathered(THIS_LAYER_AND_THE_NEXT),
        ]);
        let at_first_layer = self.with_held(&[
            (Component::Gradients, self.gradient_bytes),
            (Component::Activations, largest_layer + temporary),
            (Component::Scratch, layer_scratch),
            self.weights.gathered(THIS_LAYER_AND_THE_NEXT),
        ]);
        let at_embeddings = self.with_held(&[
            (Component::Gradients, self.gradient_bytes),
            (Component::Scratch, vocabulary_gradient),
            self.weights.gathered(THIS_LAYER_AND_THE_NEXT),
        ]);
        let mut moments = vec![at_last_layer, at_first_layer, at_embeddings];
        if setup.fsdp_keeps_inputs() {
            // All inputs and their gradients have piled up at the first layer, after which there is no layer to fetch.
            moments.push(self.with_held(&[
                (Component::Gradients, self.gradient_bytes),
                (Component::Activations, 2.0 * all_layers + largest_layer + temporary),
                (Component::Scratch, layer_scratch),
                self.weights.gathered(1),
            ]));
        }
        moments.into_iter().max_by(|a, b| total(a).total_cmp(&total(b))).expect("the list is not empty")
    }

    fn update(&self) -> Vec<Entry> {
        // torch's AdamW takes the square roots of all second moments at once. The packed optimizers are fused.
        let is_plain_adamw = self.setup.job.optimizer() == Optimizer::Adamw32;
        let root_bytes = if is_plain_adamw { self.moment_bytes / 2.0 } else { 0.0 };
        self.with_held(&[(Component::Gradients, self.gradient_bytes), (Component::Scratch, root_bytes)])
    }
}

/// The bytes of both moments of all trained tensors, if a trained value takes `value_bytes`.
fn all_moment_bytes(setup: &Setup<'_>, value_bytes: f64) -> f64 {
    let mut bytes = 0.0;
    for tensors in setup.scenario.trained_tensors() {
        let bytes_per_value = match setup.job.optimizer() {
            // torch's AdamW gives a moment the type of its weight.
            Optimizer::Adamw32 => value_bytes,
            _ if tensors.len < SMALLEST_PACKED_TENSOR => F32_BYTES,
            // A packed moment has a code for each value, and an f32 scale for each block.
            Optimizer::Adamw8 => 1.0 + F32_BYTES / 256.0,
            Optimizer::Adamw4 => 0.5 + F32_BYTES / 128.0,
        };
        bytes += 2.0 * bytes_per_value * tensors.len as f64 * tensors.count as f64;
    }
    bytes
}

/// To find the norms of an adapted matrix, DoRA builds that matrix in f32 by applying the adapter to an identity
/// matrix.
fn dora_temporary_bytes(setup: &Setup<'_>) -> f64 {
    if setup.job.method != Method::Dora {
        return 0.0;
    }
    let mut most_values = 0.0f64;
    for group in &setup.scenario.adapters.groups {
        let spec = setup.model.groups[group.tensor_group].spec;
        let (rows, inputs) = spec.matrix_shape();
        let (experts, _) = spec.experts();
        // There are four matrices of [outputs, inputs], and the identity of [inputs, inputs].
        let outputs = rows / experts;
        most_values = most_values.max((4.0 * outputs as f64 + inputs as f64) * inputs as f64);
    }
    F32_BYTES * most_values
}
