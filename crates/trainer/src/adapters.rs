//! A model's adapters: new ones, and those of a PEFT folder.

use std::path::Path;

use tightfit_lora::{Adapter, PeftAdapter};
use tightfit_model::{Architecture, Checkpoint, Slot, TensorSpec, WeightSource};
use tightfit_planner::{Job, Method, Recipe};
use tightfit_quant_core::{Matrix, Random, Scratch};
use tightfit_transformer::Adapters;

use crate::Error;

/// Reads a PEFT folder. It must have matrices for exactly the layers that its settings name, in this model's shapes.
pub fn load_adapters(folder: &Path, architecture: &Architecture) -> Result<Adapters, Error> {
    let peft = PeftAdapter::open(folder)?;
    let refuse = |problem: String| {
        let advice = match peft.base_model() {
            Some(base) => format!("It was trained on {base}"),
            None => "Check which model it was trained on".into(),
        };
        Err(Error::content(folder, format!("{problem}. {advice}")))
    };
    let projections = || architecture.tensors().iter().filter(|spec| spec.is_projection());
    let mut adapters = Adapters::new(architecture);
    for module in peft.modules() {
        let (name, shape) = (&module.name, [module.outputs, module.inputs]);
        match projections().find(|spec| spec.module() == name) {
            None => {
                return refuse(format!("the adapter has `{name}`, which is not a projection in this model's layers"));
            }
            Some(spec) if spec.shape != shape => {
                return refuse(format!(
                    "the adapter's `{name}` is for a weight of {shape:?}, but this model's is {:?}",
                    spec.shape
                ));
            }
            Some(spec) => adapters.insert(spec.slot, peft.read(name)?),
        }
    }
    match projections().find(|spec| peft.targets(spec.module()) && adapters.get(spec.slot).is_none()) {
        Some(spec) => refuse(format!("the adapter targets `{}`, but has no matrices for it", spec.module())),
        None => Ok(adapters),
    }
}

/// Gives a job the targets, ranks, alphas, kind and dropout of the adapters in `folder`, so that it can train them on.
pub fn adopt_adapters(job: &mut Job, folder: &Path, architecture: &Architecture) -> Result<(), Error> {
    let adapters = load_adapters(folder, architecture)?;
    let adapted = || architecture.tensors().iter().filter_map(|spec| Some((spec.module(), adapters.get(spec.slot)?)));
    let (_, first) = adapted().next().ok_or_else(|| Error::content(folder, "the adapter has no matrices"))?;
    job.method = match (job.method, first.magnitudes().is_some()) {
        (Method::Full, _) | (Method::Dora, false) => {
            return Err(Error::Setting {
                option: "method",
                value: job.method.to_string(),
                needed: "the kind that --adapter is",
            });
        }
        (method, true) => {
            job.quantization.quant =
                job.quantization.quant.or((method == Method::Qlora).then_some(tightfit_planner::Quant::Nf4));
            Method::Dora
        }
        (method, false) => method,
    };
    (job.rank, job.alpha, job.rslora, job.dropout) =
        (first.rank(), Some(first.alpha()), first.is_rank_stabilized(), first.dropout());
    let own = |differs: fn(&Adapter, &Adapter) -> bool| adapted().filter(move |(_, other)| differs(other, first));
    job.rank_pattern = own(|a, b| a.rank() != b.rank()).map(|(module, other)| (module.into(), other.rank())).collect();
    job.alpha_pattern =
        own(|a, b| a.alpha() != b.alpha()).map(|(module, other)| (module.into(), other.alpha())).collect();

    // A module's last name stands for it if every module of that name is adapted.
    let last_name = |module: &str| module.rsplit('.').next().unwrap_or_default().to_owned();
    let bare =
        || architecture.tensors().iter().filter(|spec| spec.is_projection() && adapters.get(spec.slot).is_none());
    job.targets.clear();
    for (module, _) in adapted() {
        let name = Some(last_name(module)).filter(|name| bare().all(|spec| last_name(spec.module()) != *name));
        job.targets.extend(Some(name.unwrap_or(module.into())).filter(|name| !job.targets.contains(name)));
    }
    Ok(())
}

fn weight_of<'w>(weights: &'w mut dyn WeightSource, spec: &TensorSpec) -> Result<Matrix<'w>, Error> {
    let missing = || tightfit_model::Error::NotLoaded(spec.name.clone());
    let Slot::Layer(layer, slot) = spec.slot else { return Err(missing().into()) };
    Ok(weights.layer(layer, None)?.get(slot).ok_or_else(missing)?.matrix())
}

/// The recipe's adapters: new, or those in the folder `start`.
pub(crate) fn starting_adapters(
    checkpoint: &Checkpoint,
    recipe: &Recipe<'_>,
    seed: u64,
    weights: &mut dyn WeightSource,
    start: Option<&Path>,
) -> Result<Adapters, Error> {
    let (job, mut adapters, start) =
        (&recipe.job, Adapters::new(checkpoint.architecture()), start.map(PeftAdapter::open).transpose()?);
    let mut scratch = (start.is_none() && (job.loftq || job.method == Method::Dora)).then(|| Scratch::new(job.threads));
    for &(spec, rank, alpha) in &recipe.adapted {
        let mut adapter = match &start {
            Some(start) => start.read(spec.module())?,
            None => Adapter::new(spec.shape[1], spec.shape[0], rank, alpha, Random::new(seed).named(spec.module()))?
                .with_rank_stabilized(job.rslora),
        };
        tightfit_quant_core::Error::check_shape("the rank of a starting adapter", &[adapter.rank()], &[rank])?;
        if let Some(scratch) = &mut scratch {
            let base = weight_of(weights, spec)?;
            if job.loftq {
                adapter = adapter.into_loftq(checkpoint.read_packed(spec, spec.stored)?.matrix(), base, scratch)?;
            }
            if job.method == Method::Dora {
                adapter = adapter.into_dora(base, scratch)?;
            }
        }
        adapters.insert(spec.slot, adapter.with_dropout(job.dropout)?);
    }
    Ok(adapters)
}

/// Works out once what DoRA would otherwise work out for every token. It takes 4 bytes for each magnitude.
pub fn prepare_for_generation(
    architecture: &Architecture,
    weights: &mut dyn WeightSource,
    adapters: &mut Adapters,
) -> Result<(), Error> {
    let mut scratch = None;
    for spec in architecture.tensors() {
        if let Some(adapter) = adapters.get_mut(spec.slot).filter(|adapter| adapter.magnitudes().is_some()) {
            adapter.cache_lengths(weight_of(weights, spec)?, scratch.get_or_insert_with(Scratch::default))?;
        }
    }
    Ok(())
}
