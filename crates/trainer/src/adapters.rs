//! A model's adapters: new ones, and those of a PEFT folder.

use std::path::Path;

use tightfit_lora::internal::AdapterShape;
use tightfit_lora::{Adapter, PeftAdapter};
use tightfit_model::internal::{Slot, Slots, TensorSpec, WeightSource};
use tightfit_model::{Architecture, Checkpoint};
use tightfit_planner::internal::Recipe;
use tightfit_planner::{Job, Method, Quant};
use tightfit_quant_core::{Error as TensorError, Matrix, Random, Scratch};
use tightfit_transformer::internal::{AdapterStore, Adapters};

use crate::Error;

/// Reads the adapters in a PEFT folder.
///
/// # Errors
/// If the folder cannot be read, or does not have matrices for exactly the layers that its settings name, in this
/// model's shapes.
pub fn load_adapters(folder: &Path, architecture: &Architecture) -> Result<Adapters, Error> {
    read_each(folder, architecture, |adapter| adapter)
}

/// Reads one adapter after another, and holds only what `keep` makes of each.
fn read_each<T>(folder: &Path, architecture: &Architecture, keep: fn(Adapter) -> T) -> Result<Slots<T>, Error> {
    let peft = PeftAdapter::open(folder)?;
    let mismatch = |problem: String| {
        let advice = match peft.base_model() {
            Some(base) => format!("It was trained on {base}"),
            None => "Check which model it was trained on".into(),
        };
        Error::content(folder, format!("{problem}. {advice}"))
    };
    let mut adapters = Slots::new(architecture);
    for module in peft.modules() {
        let name = &module.name;
        let Some(spec) = projections(architecture).find(|spec| spec.module() == name) else {
            return Err(mismatch(format!(
                "the adapter has `{name}`, which is not a projection in this model's layers"
            )));
        };
        let shape = [module.outputs, module.inputs];
        if spec.shape != shape {
            let ours = &spec.shape;
            let problem = format!("the adapter's `{name}` is for a weight of {shape:?}, but this model's is {ours:?}");
            return Err(mismatch(problem));
        }
        adapters.insert(spec.slot, keep(peft.read(name)?));
    }
    for spec in projections(architecture) {
        if peft.targets(spec.module()) && adapters.get(spec.slot).is_none() {
            return Err(mismatch(format!("the adapter targets `{}`, but has no matrices for it", spec.module())));
        }
    }
    Ok(adapters)
}

fn projections(architecture: &Architecture) -> impl Iterator<Item = &TensorSpec> {
    architecture.tensors().iter().filter(|spec| spec.is_projection())
}

/// Gives a job the targets, ranks, alphas, kind and dropout of the adapters in `folder`, so that it can train them
/// further.
///
/// # Errors
/// If the adapters cannot be read, do not fit the model, or are of another kind than the job's method.
pub fn adopt_adapters(job: &mut Job, folder: &Path, architecture: &Architecture) -> Result<(), Error> {
    let adapters = read_each(folder, architecture, |adapter| AdapterShape::from(&adapter))?;
    let mut adapted = Vec::new();
    let mut unadapted = Vec::new();
    for spec in projections(architecture) {
        match adapters.get(spec.slot) {
            Some(adapter) => adapted.push((spec.module(), adapter)),
            None => unadapted.push(spec.module()),
        }
    }
    let Some(&(_, first)) = adapted.first() else {
        return Err(Error::content(folder, "the adapter has no matrices"));
    };
    adopt_method(job, first)?;
    job.rank = first.rank;
    job.alpha = Some(first.alpha);
    job.rslora = first.is_rank_stabilized;
    job.dropout = first.dropout;

    let with_other_rank = adapted.iter().filter(|(_, adapter)| adapter.rank != first.rank);
    job.rank_pattern = with_other_rank.map(|&(module, adapter)| (module.into(), adapter.rank)).collect();
    let with_other_alpha = adapted.iter().filter(|(_, adapter)| adapter.alpha != first.alpha);
    job.alpha_pattern = with_other_alpha.map(|&(module, adapter)| (module.into(), adapter.alpha)).collect();

    job.targets.clear();
    for &(module, _) in &adapted {
        // A short name, such as `q_proj`, stands for a module only if every module of that name is adapted.
        let is_ambiguous = unadapted.iter().any(|other| short_name(other) == short_name(module));
        let target = if is_ambiguous { module } else { short_name(module) };
        if !job.targets.iter().any(|known| known == target) {
            job.targets.push(target.into());
        }
    }
    Ok(())
}

/// Makes the job's method that of `adapter`. A DoRA adapter stays on the quantized base that QLoRA asks for.
fn adopt_method(job: &mut Job, adapter: &AdapterShape) -> Result<(), Error> {
    let is_dora = adapter.is_dora;
    if job.method == Method::Full || (job.method == Method::Dora && !is_dora) {
        let value = job.method.to_string();
        return Err(Error::Setting { option: "method", value, needed: "the kind that the starting adapter is" });
    }
    if is_dora {
        if job.method == Method::Qlora {
            job.quantization.quant.get_or_insert(Quant::Nf4);
        }
        job.method = Method::Dora;
    }
    Ok(())
}

/// The last part of a module's path.
fn short_name(module: &str) -> &str {
    module.rsplit_once('.').map_or(module, |(_, name)| name)
}

/// The adapters that a run starts with: those in the folder `start` if there is one, and otherwise new ones. If the
/// recipe streams them, they go into nameless files in `folder` one by one.
pub(crate) fn starting_adapters(
    checkpoint: &Checkpoint,
    recipe: &Recipe<'_>,
    seed: u64,
    weights: &mut dyn WeightSource,
    start: Option<&Path>,
    folder: &Path,
) -> Result<AdapterStore, Error> {
    let architecture = checkpoint.architecture();
    let mut adapters = if recipe.tactics.streamed_adapters {
        AdapterStore::streamed(architecture, folder)
    } else {
        Adapters::new(architecture).into()
    };
    match start {
        Some(start) => add_stored_adapters(&mut adapters, recipe, start)?,
        None => add_new_adapters(&mut adapters, checkpoint, recipe, seed, weights)?,
    }
    Ok(adapters)
}

fn add_stored_adapters(adapters: &mut AdapterStore, recipe: &Recipe<'_>, folder: &Path) -> Result<(), Error> {
    let peft = PeftAdapter::open(folder)?;
    for &(spec, rank, _) in &recipe.adapted {
        let adapter = peft.read(spec.module())?;
        TensorError::check_shape("the rank of a starting adapter", &[adapter.rank()], &[rank])?;
        adapters.push(spec.slot, adapter.with_dropout(recipe.job.dropout)?)?;
    }
    Ok(())
}

fn add_new_adapters(
    adapters: &mut AdapterStore,
    checkpoint: &Checkpoint,
    recipe: &Recipe<'_>,
    seed: u64,
    weights: &mut dyn WeightSource,
) -> Result<(), Error> {
    let job = &recipe.job;
    // Only LoftQ and DoRA start from the weights, and need memory to multiply them.
    let needs_weights = job.loftq || job.method == Method::Dora;
    let mut scratch = if needs_weights { Some(Scratch::new(job.threads)) } else { None };
    for &(spec, rank, alpha) in &recipe.adapted {
        let (outputs, inputs) = spec.matrix_shape();
        let random = Random::new(seed).named(spec.module());
        let mut adapter = Adapter::new(inputs, outputs, rank, alpha, random)?.with_rank_stabilized(job.rslora);
        if let Some(scratch) = &mut scratch {
            let base = weight_of(weights, spec)?;
            if job.loftq {
                let original = checkpoint.read_packed(spec, spec.stored)?;
                adapter = adapter.into_loftq(original.matrix(), base, scratch)?;
            }
            if job.method == Method::Dora {
                adapter = adapter.into_dora(base, scratch)?;
            }
        }
        adapters.push(spec.slot, adapter.with_dropout(job.dropout)?)?;
    }
    Ok(())
}

/// A projection's weight, which is read first if its layer is streamed.
fn weight_of<'w>(weights: &'w mut dyn WeightSource, spec: &TensorSpec) -> Result<Matrix<'w>, Error> {
    let missing = || tightfit_model::Error::NotLoaded(spec.name.clone());
    let Slot::Layer(layer, slot) = spec.slot else { return Err(missing().into()) };
    Ok(weights.layer(layer, None)?.get(slot).ok_or_else(missing)?.matrix())
}
