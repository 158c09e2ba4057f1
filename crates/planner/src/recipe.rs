//! A job with every choice made: what the plan counts and the trainer builds.

use std::collections::BTreeSet;

use tightfit_model::{Architecture, Slot, Storage, TensorSpec};
use tightfit_transformer::Capacity;

use crate::error::refuse;
use crate::job::ALL_LINEAR;
use crate::workload::training_shape;
use crate::{Error, Format, Job, Method, Quant, Shape, Workload};

/// What a run is built from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// The job, with its method, code, alpha and micro-batch filled in.
    pub job: Job,
    /// The formats of the weights.
    pub storage: Storage,
    /// The weights that get adapters, in the model's order.
    pub adapted: Vec<TensorSpec>,
    /// The weights that are trained themselves.
    pub trained: Vec<TensorSpec>,
    /// The largest training pass.
    pub shape: Shape,
    /// The room that training needs.
    pub training: Capacity,
    /// The room that evaluation needs, if there is any.
    pub evaluation: Option<Capacity>,
}

impl Recipe {
    pub(crate) fn new(
        job: &Job,
        quant: Quant,
        architecture: &Architecture,
        workload: &dyn Workload,
    ) -> Result<Self, Error> {
        let is_full = job.method == Method::Full;
        let adapted: Vec<TensorSpec> = adapted(job, architecture)?.into_iter().filter(|_| !is_full).cloned().collect();
        let trained = if is_full { architecture.tensors().to_vec() } else { Vec::new() };
        let per_layer = adapted.chunk_by(|a, b| layer_of(a) == layer_of(b)).map(<[_]>::len).max().unwrap_or(0);
        let depth = architecture.dimensions().layers - adapted.first().and_then(layer_of).unwrap_or(0);
        let capacity = |shape: Shape| {
            Capacity::new(shape.tokens, shape.longest_row, job.threads).with_adapters(per_layer * job.rank)
        };
        let (micro_batch, shape) = training_shape(job, workload);
        let evaluation =
            workload.evaluation().map(|(longest, total)| Shape::for_evaluation(longest, total, job.seq_len));

        let mut resolved = job.clone();
        resolved.quantization.quant = Some(quant);
        if is_full {
            resolved.dtype = job.dtype.or(Some(Format::F32));
        } else {
            resolved.method = if quant == Quant::None { Method::Lora } else { Method::Qlora };
            resolved.alpha = job.alpha.or(Some(2.0 * job.rank as f64));
        }
        resolved.micro_batch = Some(micro_batch);
        Ok(Self {
            storage: Storage::new(job.quantization.applied_to(architecture, quant)?, resolved.dtype),
            job: resolved,
            adapted,
            trained,
            shape,
            training: capacity(shape).with_backward(depth, if job.checkpointing { depth } else { 0 }),
            evaluation: evaluation.map(capacity),
        })
    }

    /// Rows in a pass.
    pub fn micro_batch(&self) -> usize {
        self.job.micro_batch.unwrap_or(1)
    }

    /// The adapters' alpha.
    pub fn alpha(&self) -> f64 {
        self.job.alpha.unwrap_or_default()
    }

    /// The length of each trainable tensor.
    pub(crate) fn trainable(&self) -> impl Iterator<Item = usize> {
        self.adapted
            .iter()
            .flat_map(|spec| &spec.shape)
            .map(|side| side * self.job.rank)
            .chain(self.trained.iter().map(TensorSpec::parameters))
    }
}

fn layer_of(spec: &TensorSpec) -> Option<usize> {
    if let Slot::Layer(layer, _) = spec.slot { Some(layer) } else { None }
}

/// The weights that the job's targets name. Every target must name one.
pub(crate) fn adapted<'a>(job: &Job, architecture: &'a Architecture) -> Result<Vec<&'a TensorSpec>, Error> {
    let first = architecture.dimensions().layers - job.layers.unwrap_or(architecture.dimensions().layers);
    let candidates = architecture.tensors().iter().filter(|spec| spec.is_projection() && layer_of(spec) >= Some(first));
    let names = |target: &str, spec: &TensorSpec| {
        target == ALL_LINEAR
            || spec.module().strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    let unmatched = job.targets.iter().find(|target| !candidates.clone().any(|spec| names(target, spec)));
    if unmatched.is_some() || job.targets.is_empty() {
        let valid: BTreeSet<_> = candidates.filter_map(|spec| spec.module().rsplit('.').next()).collect();
        let (target, valid) = (unmatched.map_or("", String::as_str), Vec::from_iter(valid).join(", "));
        return refuse(
            "targets",
            format!("has \"{target}\", which matches no layer. Use {ALL_LINEAR} or any of {valid}"),
        );
    }
    Ok(candidates.filter(|spec| job.targets.iter().any(|target| names(target, spec))).collect())
}
