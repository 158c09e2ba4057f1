//! Changes that lower a job's peak, each planned afresh.

use crate::{Format, Job, Method, Optimizer, Plan, Planner, Quant, Remedy, Verdict};

struct Change {
    description: &'static str,
    flags: String,
    apply: Box<dyn Fn(&mut Job)>,
}

/// Least harmful first. `job` has its choices filled in.
fn changes(job: &Job, model_layers: usize) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut add =
        |description, flags: String, apply: Box<dyn Fn(&mut Job)>| changes.push(Change { description, flags, apply });
    add("one row at a time: the same updates", "--micro-batch 1".into(), Box::new(|job| job.micro_batch = Some(1)));
    add(
        "recompute activations: the same updates, slower",
        "--checkpointing".into(),
        Box::new(|job| job.checkpointing = true),
    );
    add("4-bit moments", "--optimizer adamw4".into(), Box::new(|job| job.optimizer = Optimizer::Adamw4));
    add("weights in bf16", "--dtype bf16".into(), Box::new(|job| job.dtype = Some(Format::Bf16)));
    add("adapters, not every weight", "--method lora".into(), Box::new(|job| job.method = Method::Lora));
    for (description, quant) in [("an 8-bit base", Quant::Int8), ("a 4-bit base", Quant::Nf4)] {
        let apply = move |job: &mut Job| (job.method, job.quantization.quant) = (Method::Qlora, Some(quant));
        add(description, format!("--method qlora --quant {quant}"), Box::new(apply));
    }
    let (layers, rank, seq_len) = (job.layers.unwrap_or(model_layers) / 2, job.rank / 2, job.seq_len / 2);
    add("adapt half the layers", format!("--layers {layers}"), Box::new(move |job| job.layers = Some(layers)));
    add("half the rank", format!("--rank {rank}"), Box::new(move |job| job.rank = rank));
    add(
        "shorter rows: longer ones are cut",
        format!("--seq-len {seq_len}"),
        Box::new(move |job| job.seq_len = seq_len),
    );
    changes
}

/// Each change that helps. If none is enough alone, also the first several together that are.
pub(crate) fn find(planner: &Planner<'_>, job: &Job, plan: &Plan) -> Vec<Remedy> {
    let remedy = |description: &str, flags, plan: &Plan| Remedy {
        description: description.into(),
        flags,
        peak_bytes: plan.peak_bytes(),
        verdict: plan.verdict,
    };
    // A change that makes the job invalid, such as halving a rank of 1, is no remedy.
    let changed = |job: &Job, change: &Change| {
        let mut job = job.clone();
        (change.apply)(&mut job);
        planner.choose(&job).ok().map(|plan| (job, plan))
    };
    let (mut remedies, mut together, mut flags) = (Vec::new(), (job.clone(), plan.clone()), Vec::<String>::new());
    for change in changes(&plan.recipe.job, planner.architecture.dimensions().layers) {
        let Some((_, alone)) = changed(job, &change).filter(|(_, alone)| alone.peak_bytes() < plan.peak_bytes()) else {
            continue;
        };
        remedies.push(remedy(change.description, change.flags.clone(), &alone));
        if let Some(better) = changed(&together.0, &change).filter(|_| together.1.verdict == Verdict::WontFit) {
            together = better;
            flags.retain(|earlier| earlier.split(' ').next() != change.flags.split(' ').next());
            flags.push(change.flags);
        }
    }
    if flags.len() > 1 && remedies.iter().all(|remedy| remedy.verdict == Verdict::WontFit) {
        remedies.push(remedy("several together", flags.join(" "), &together.1));
    }
    remedies
}
