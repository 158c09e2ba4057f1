//! The job that trains an existing adapter further.

use std::collections::HashSet;
use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{TableAdapter, TensorSpec};
use tightfit_planner::{Job, Method, Quant};

use super::stored::StoredAdapters;
use crate::Error;

/// Gives a job the targets, ranks, alphas, kind and dropout of the adapters in `folder`, so that it can train them
/// further.
///
/// # Errors
/// If the adapters cannot be read, do not fit the model, or are of another kind than the job's method.
pub fn adopt_adapters(job: &mut Job, folder: &Path, architecture: &Architecture) -> Result<(), Error> {
    let adapters = StoredAdapters::open(folder, architecture)?.read_each(|adapter| AdapterShape::from(&adapter))?;
    let mut adapted = Vec::new();
    let mut unadapted_names = HashSet::new();
    for spec in architecture.tensors().iter().filter(|spec| spec.adapter_sides.is_some()) {
        match (architecture.as_ref().table_adapter(spec.slot), adapters.get(spec.slot)) {
            (Some(TableAdapter::Rows(tokens)), _) => job.trained_tokens = tokens.to_vec(),
            (Some(TableAdapter::Whole), _) => job.modules_to_save.push(short_name(spec.module()).into()),
            (_, Some(adapter)) => adapted.push((spec, adapter)),
            (_, None) => drop(unadapted_names.insert(short_name(spec.module()))),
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
    job.rank_pattern = Vec::from_iter(IndexMap::<_, _>::from_iter(
        with_other_rank.map(|(spec, adapter)| (full_name(spec), adapter.rank)),
    ));
    let with_other_alpha = adapted.iter().filter(|(_, adapter)| adapter.alpha != first.alpha);
    job.alpha_pattern = Vec::from_iter(IndexMap::<_, _>::from_iter(
        with_other_alpha.map(|(spec, adapter)| (full_name(spec), adapter.alpha)),
    ));

    // A short name, such as `q_proj`, stands for a module only if every module of that name is adapted.
    let target = |spec: &TensorSpec| match short_name(spec.module()) {
        name if unadapted_names.contains(name) => full_name(spec),
        name => name.into(),
    };
    job.targets = Vec::from_iter(IndexSet::<_>::from_iter(adapted.iter().map(|(spec, _)| target(spec))));
    Ok(())
}

/// A module's path. An expert's is a pattern for the same projection of all experts of its layer.
fn full_name(spec: &TensorSpec) -> String {
    let path = spec.module();
    spec.slot.expert().map_or(path.into(), |(expert, _)| path.replace(&format!(".experts.{expert}."), r".experts.\d+."))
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
