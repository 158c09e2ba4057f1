//! PyTorch and MLX: the tensors that their autograd keeps.
//!
//! A step has three moments that can be the peak: the loss, the backward pass through one layer, and the update.

use tightfit_model::{LayerShape, TensorSpec};
use tightfit_quant_core::Part;

use super::attention::Attention;
use super::{Case, Entry, F32, Ledger, is_table, total};
use crate::census::Widths;
use crate::{Error, Format, Method, Optimizer, Phase, Runtime, Sharding, Task};

/// What the CUDA context and its libraries take outside the allocator.
const CONTEXT_BYTES: f64 = 500e6;
/// The allocator keeps blocks that it cannot reuse: this share of what comes and goes within a step.
const FRAGMENTATION: f64 = 1.0 / 3.0;
/// Added to each phase after loading on PyTorch, so that no peak measured on a GPU is above its plan. It stands for cuBLAS's
/// workspaces, rotary tables, the allocator's rounding, and what differs between versions of transformers.
const MARGIN: f64 = 0.01;
/// The same on several GPUs, where measured peaks scatter more.
const MARGIN_ON_SEVERAL_GPUS: f64 = 0.05;
/// FSDP fetches a layer's weights while the one before it runs.
const THIS_LAYER_AND_THE_NEXT: f64 = 2.0;
/// The components that stay from one step to the next.
const AT_REST: [&str; 6] = ["weights", "embeddings", "head", "adapters", "optimizer", "kv_cache"];

/// A case, with the widths of its types in bytes.
struct Framework<'a> {
    case: Case<'a>,
    is_mlx: bool,
    attention: Attention,
    /// Of float weights and most activations.
    float: f64,
    /// Of the residual stream and the weights that are not quantized: f32 after PEFT's upcast.
    stream: f64,
    tokens: f64,
    hidden: f64,
    /// The bytes of each kind of weight, and of the scales among them.
    weights: Vec<f64>,
    scales: Vec<f64>,
}

impl Case<'_> {
    pub(super) fn framework(&self) -> Result<Ledger, Error> {
        let framework = Framework::new(*self)?;
        let mut phases = if self.job.task == Task::Train { framework.training() } else { framework.forward_only() };
        let (_, last) = phases.last().expect("every job has phases");
        let at_rest: Vec<Entry> = last.iter().copied().filter(|(name, _)| AT_REST.contains(name)).collect();
        let peak = phases.iter().map(|(_, entries)| total(entries)).fold(0.0, f64::max);
        let fragmentation = FRAGMENTATION * (peak - total(&at_rest));
        if framework.is_mlx {
            return Ok(Ledger { phases, at_rest, reserve: fragmentation });
        }
        let margin = if self.job.gpus > 1 { MARGIN_ON_SEVERAL_GPUS } else { MARGIN };
        for (_, entries) in phases.iter_mut().filter(|(phase, _)| *phase != Phase::Load) {
            entries.push(("margin", margin * total(entries)));
        }
        Ok(Ledger { phases, at_rest, reserve: CONTEXT_BYTES + fragmentation })
    }

    /// Whether FSDP shards the weights, which it does from ZeRO's stage 2 on.
    pub(super) fn uses_fsdp(&self) -> bool {
        self.job.gpus > 1 && !matches!(self.job.sharding, Sharding::Ddp | Sharding::Zero1)
    }

    /// Whether FSDP keeps every layer's input, and that input's gradient, to the end of the backward pass.
    ///
    /// To learn when to shard a layer's frozen weights again, it hooks the layer's input, and holds the hook until the
    /// pass is over. When reentrant checkpointing runs the layer again, that input is a leaf, which the hook keeps
    /// alive along with its `.grad`.
    pub(super) fn fsdp_keeps_inputs(&self) -> bool {
        self.uses_fsdp() && self.job.checkpointing && self.job.has_adapters()
    }

    pub(super) fn upcasts(&self) -> bool {
        let job = self.job;
        job.runtime == Runtime::Pytorch && job.task == Task::Train && job.is_quantized() && !job.no_upcast
    }

    pub(super) fn float_format(&self) -> Format {
        let mut stored = self.census.kinds.iter().map(|kind| kind.spec.stored);
        match self.job.dtype.or_else(|| stored.find(|format| format.scheme().is_none())).unwrap_or(Format::Bf16) {
            Format::Bf16 if self.predates_ampere => Format::F16,
            format => format,
        }
    }
}

impl<'a> Framework<'a> {
    fn new(case: Case<'a>) -> Result<Self, Error> {
        let (job, outline) = (case.job, case.census.outline);
        let (is_mlx, float) = (job.runtime == Runtime::Mlx, if case.float_format() == Format::F32 { F32 } else { 2.0 });
        let (stream, storage) = (if case.upcasts() { F32 } else { float }, job.storage(outline)?);
        let (mut weights, mut scales) = (Vec::new(), Vec::new());
        for spec in case.census.kinds.iter().map(|kind| kind.spec) {
            let (format, values) = (storage.format_of(spec), spec.parameters() as f64);
            let (all, codes) = if is_mlx && storage.quantization.is_some() && (spec.is_projection() || is_table(spec)) {
                let (bits, group) = job.quantization.affine();
                let codes = values * bits as f64 / 8.0;
                (codes + 2.0 * float * (values / group as f64).ceil(), codes)
            } else if format.scheme().is_some() {
                (storage.footprint(spec)? as f64, format.part_bytes(&spec.shape, Part::Codes)? as f64)
            } else {
                (values * stream, values * stream)
            };
            weights.push(all);
            scales.push(all - codes);
        }
        let hidden = outline.dimensions().map_or(0.0, |sizes| sizes.hidden as f64);
        Ok(Self {
            case,
            is_mlx,
            attention: case.attention(),
            float,
            stream,
            tokens: case.shape.tokens as f64,
            hidden,
            weights,
            scales,
        })
    }

    /// The share that one GPU holds of what this stage of ZeRO, and each later one, shards.
    fn share(&self, from_stage: usize) -> f64 {
        let stage = match self.case.job.sharding {
            Sharding::Ddp => 0,
            Sharding::Zero1 => 1,
            Sharding::Zero2 => 2,
            Sharding::Zero3 | Sharding::Fsdp => 3,
        };
        if stage >= from_stage { 1.0 / self.case.job.gpus as f64 } else { 1.0 }
    }

    /// The weights at rest. FSDP shards them from stage 2 on, but not bitsandbytes' scales.
    fn base(&self) -> Vec<Entry> {
        let own = |(all, scales): (&f64, &f64)| (all - scales) * self.share(2) + scales;
        self.case.weights(&self.weights.iter().zip(&self.scales).map(own).collect::<Vec<_>>()).into()
    }

    /// What FSDP gathers for a pass: what is outside the layers, and this many of them or, in stage 2, them all.
    fn gathered(&self, layers: f64) -> Entry {
        let census = self.case.census;
        let bytes = match (self.share(2) < 1.0, self.share(3) < 1.0) {
            (false, _) => 0.0,
            (true, false) => census.sum(&self.weights, |_| true),
            (true, true) => {
                census.sum(&self.weights, |spec| spec.layer().is_none()) + layers * census.largest_layer(&self.weights)
            }
        };
        ("communication", bytes)
    }

    /// The values in the largest matrix that `has`. Experts count one at a time.
    fn largest(&self, has: impl Fn(&TensorSpec) -> bool) -> f64 {
        let specs = self.case.census.kinds.iter().map(|kind| kind.spec).filter(|spec| has(spec));
        specs.map(|spec| (spec.parameters() / spec.experts().0) as f64).fold(0.0, f64::max)
    }

    /// bitsandbytes decodes a whole matrix for each product.
    fn decoded(&self) -> f64 {
        if self.case.job.is_quantized() && !self.is_mlx {
            self.float * self.largest(TensorSpec::is_projection)
        } else {
            0.0
        }
    }

    fn logits(&self, tokens: f64) -> f64 {
        let outline = self.case.census.outline;
        tokens * outline.dimensions().filter(|_| outline.has_head()).map_or(0.0, |sizes| sizes.vocabulary as f64)
    }

    /// What a norm keeps for each value: PyTorch's works on an f32 copy, and a trained one also keeps its result.
    fn norm(&self) -> f64 {
        if self.is_mlx { self.float } else { F32 + if self.case.job.trains_weights() { self.float } else { 0.0 } }
    }

    /// What a layer keeps for its backward pass, for each token.
    fn kept(&self, layer: &LayerShape, adapted: Widths) -> f64 {
        let (job, trained) = (self.case.job, f64::from(u8::from(self.case.job.trains_weights())));
        let norms = self.norm() * layer.normed as f64 + trained * self.float * 2.0 * self.hidden;
        let attention = self.attention.kept(layer, self.float, self.case.shape.longest_row);
        let mlp = (if layer.is_gated { 3.0 } else { 1.0 } + trained) * layer.mlp as f64;
        let routed = (1.0 + trained) * self.hidden * layer.routed as f64;
        // PEFT copies each adapter's input to f32, except under the autocast that goes with a quantized base.
        let input = if self.is_mlx || job.is_quantized() { self.float } else { F32 };
        // DoRA scales the base's output and the adapter's, and keeps both.
        let dora = if job.method == Method::Dora { (self.stream + F32) * adapted.outputs as f64 } else { 0.0 };
        let adapters = input * adapted.inputs as f64 + F32 * adapted.ranks(job.rank) as f64 + dora;
        norms + attention + self.stream * (mlp + routed) + adapters
    }

    /// What passes through a layer beside what it keeps: three tensors of the MLP's width or attention's scores, and
    /// the stream's own.
    fn passing(&self) -> f64 {
        let census = self.case.census;
        // Quantized experts run one after another.
        let experts =
            census.kinds.iter().map(|kind| kind.spec.experts().0).max().filter(|_| self.case.job.is_quantized());
        let width = |layer: &LayerShape| layer.mlp as f64 / experts.filter(|_| layer.routed > 0).unwrap_or(1) as f64;
        let widest = census.outline.layers().iter().map(width).fold(0.0, f64::max);
        let heads = census.outline.layers().iter().map(|layer| layer.heads).max().unwrap_or(0);
        let scores = self.attention.passing(heads, self.case.shape.longest_row);
        // Picking an expert's tokens gives a gradient of the whole stream's size, which is added to that of the others.
        let streams = if census.outline.layers().iter().any(|layer| layer.routed > 0) { 4.0 } else { 2.0 };
        self.tokens * ((self.stream * 3.0 * widest).max(scores) + self.stream * streams * self.hidden)
    }

    /// What all layers keep at the end of the forward pass, and what the largest does while it runs.
    fn activations(&self) -> (f64, f64) {
        let (case, layers) = (&self.case, self.case.census.outline.layers());
        if case.census.outline.dimensions().is_none() {
            return (self.float * case.linear_activations(), 0.0);
        }
        // Checkpointing makes the embeddings' output need a gradient, and so takes the pass through every layer.
        let depth = if case.job.checkpointing { layers.len() } else { case.census.depth(case.job, case.adapted) };
        let adapted = case.adapted.layers.iter().rev().copied().chain(std::iter::repeat(Widths::default()));
        let kept = layers.iter().rev().take(depth).zip(adapted).map(|(layer, adapted)| self.kept(layer, adapted));
        let (all, most) = kept.fold((0.0, 0.0f64), |(all, most), kept| (all + kept, most.max(kept)));
        let inputs = depth as f64 * self.hidden * self.stream;
        (self.tokens * if case.job.checkpointing { inputs } else { all }, self.tokens * most)
    }

    /// The moments' bytes, and those of the update's temporaries.
    fn optimizer(&self, parameter: f64) -> (f64, f64) {
        const SMALLEST_PACKED: usize = 4096;
        let optimizer = self.case.job.optimizer();
        let of_value = |len: usize| match optimizer {
            Optimizer::Adamw32 => parameter,
            _ if len < SMALLEST_PACKED => F32,
            Optimizer::Adamw8 => 1.0 + F32 / 256.0,
            Optimizer::Adamw4 => 0.5 + F32 / 128.0,
        };
        let tensors = self.case.census.trainable(self.case.job, self.case.adapted);
        let moments: f64 = tensors.iter().map(|&(len, count)| 2.0 * of_value(len) * len as f64 * count as f64).sum();
        // torch's AdamW takes the roots of all second moments at once; the packed ones are fused.
        (moments * self.share(1), if optimizer == Optimizer::Adamw32 { moments / 2.0 * self.share(1) } else { 0.0 })
    }

    /// DoRA builds the adapted matrix, by way of an identity matrix, in f32.
    fn dora_temporaries(&self) -> f64 {
        let adapted = self.case.adapted.counts.keys().map(|&(kind, _)| &self.case.census.kinds[kind]);
        let values = adapted.filter(|_| self.case.job.method == Method::Dora).map(|kind| {
            let (rows, inputs) = kind.spec.matrix_shape();
            (4.0 * (rows / kind.spec.experts().0) as f64 + inputs as f64) * inputs as f64
        });
        F32 * values.fold(0.0, f64::max)
    }

    fn training(&self) -> Vec<(Phase, Vec<Entry>)> {
        let (job, trained) = (self.case.job, self.case.job.trains_weights());
        let parameter = if trained { self.float } else { F32 };
        let (values, (moments, roots)) = (parameter * self.case.trainable_params(), self.optimizer(parameter));
        let (gradients, (all_layers, one_layer)) = (values * self.share(2), self.activations());
        let buckets = ("communication", if job.gpus > 1 && self.share(2) == 1.0 { values } else { 0.0 });
        let held = [("adapters", if trained { 0.0 } else { gradients }), ("optimizer", moments), buckets];
        let with = |own: &[Entry]| [&self.base()[..], &held, own].concat();

        // Gradients are set to None after an update, so a pass finds them only if it is not the update's first.
        let earlier = if job.batch_size() > job.micro_batch.unwrap_or(1) { gradients } else { 0.0 };
        let (logits, tables) = (self.logits(self.tokens), self.float * self.largest(is_table));
        let final_norm = self.tokens * self.hidden * (self.norm() + self.float);
        // Gemma 2 caps its logits with a tanh, whose result is kept.
        let capped = if self.case.census.outline.family() == "gemma2" { self.float } else { 0.0 };
        let loss = with(&[
            ("gradients", earlier),
            ("activations", all_layers + final_norm),
            // The model's own, and in f32 their log-softmax, its gradient and theirs.
            ("logits", (self.float + capped + 3.0 * F32) * logits),
            // Autocast keeps a copy of an upcast head.
            ("scratch", if self.case.upcasts() { tables } else { 0.0 }),
            self.gathered(THIS_LAYER_AND_THE_NEXT),
        ]);

        // Activations give way to gradients, so the most is at the last layer or at the first. `Trainer` has let go
        // of the logits by then.
        let in_layer = |gradients: f64, activations: f64, scratch: f64| {
            let gathered = self.gathered(THIS_LAYER_AND_THE_NEXT);
            with(&[("gradients", gradients), ("activations", activations), ("scratch", scratch), gathered])
        };
        let (scratch, table_gradient) = (self.decoded() + self.dora_temporaries(), if trained { tables } else { 0.0 });
        let rerun = if job.checkpointing { one_layer } else { 0.0 };
        let mut backward = vec![
            in_layer(earlier.max(table_gradient), all_layers + rerun + self.passing(), scratch),
            in_layer(gradients, one_layer + self.passing(), scratch),
            in_layer(gradients, 0.0, table_gradient),
        ];
        if self.case.fsdp_keeps_inputs() {
            // The most has piled up at the first layer, after which there is none to fetch.
            let activations = 2.0 * all_layers + one_layer + self.passing();
            backward.push(with(&[
                ("gradients", gradients),
                ("activations", activations),
                ("scratch", scratch),
                self.gathered(1.0),
            ]));
        }
        let backward = backward.into_iter().max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or_default();
        let update = with(&[("gradients", gradients), ("scratch", roots)]);
        vec![self.load(), (Phase::Loss, loss), (Phase::Backward, backward), (Phase::Update, update)]
    }

    /// A tensor exists twice while it is quantized or upcast.
    fn load(&self) -> (Phase, Vec<Entry>) {
        let twice = self.decoded().max(if self.case.upcasts() { self.float * self.largest(is_table) } else { 0.0 });
        // bitsandbytes quantizes on the GPU, so each holds the whole model before it is sharded.
        let base = if self.case.job.is_quantized() { self.case.weights(&self.weights).into() } else { self.base() };
        (Phase::Load, [base, vec![("scratch", twice)]].concat())
    }

    fn forward_only(&self) -> Vec<(Phase, Vec<Entry>)> {
        let job = self.case.job;
        let activations = match self.case.census.outline.dimensions() {
            Some(_) => self.passing() + self.tokens * self.hidden * self.float,
            None => self.float * self.case.linear_activations(),
        };
        let (phase, cache, logits) = match job.task {
            Task::Inference => (
                Phase::Generate,
                self.case.cached_values(job.batch_size(), job.seq_len),
                self.logits(job.batch_size() as f64),
            ),
            _ => (Phase::Evaluate, 0.0, self.logits(self.tokens)),
        };
        let own = [
            ("kv_cache", self.float * cache),
            ("activations", activations),
            ("logits", (self.float + 2.0 * F32) * logits),
            ("scratch", self.decoded()),
            self.gathered(THIS_LAYER_AND_THE_NEXT),
        ];
        vec![self.load(), (phase, [&self.base()[..], &own].concat())]
    }
}
