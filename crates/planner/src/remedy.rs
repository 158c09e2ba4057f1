//! Finding the changes that lower a job's peak. Each is planned afresh.

use tightfit_model::Outline;

use crate::gpu::Amounts;
use crate::{
    Alternative, Change, Format, Job, Method, Optimizer, Plan, Planner, Quant, Runtime, Sharding, Streaming, Task,
    Verdict,
};

/// Built-in models that tightfit runs, from the largest down.
const SMALLER_MODELS: [&str; 6] = [
    "meta-llama/Llama-3.3-70B-Instruct",
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.2-3B",
    "meta-llama/Llama-3.2-1B",
    "HuggingFaceTB/SmolLM2-360M",
    "HuggingFaceTB/SmolLM2-135M",
];

/// One way to save memory, such as a lower rank.
struct Technique {
    description: &'static str,
    /// The changes that apply it at each strength, from the mildest. There is at least one level.
    levels: Vec<Vec<Change>>,
}

impl Technique {
    fn strongest(&self) -> &[Change] {
        &self.levels[self.levels.len() - 1]
    }
}

/// The techniques that apply to a job, least harmful first.
///
/// `requested` is the job as the user gave it, while the job of `plan` has its choices filled in.
fn techniques(requested: &Job, plan: &Plan, outline: &Outline) -> Vec<Technique> {
    let job = &plan.job;
    // An export holds one tensor at a time, and any technique would change what it writes.
    if job.task == Task::Export {
        return Vec::new();
    }
    let trains = job.task == Task::Train;
    let rows = job.micro_batch.unwrap_or(1);
    let model_layers = outline.layers().len();

    let mut techniques = Vec::new();
    let mut add = |description, levels: Vec<Vec<Change>>| {
        if !levels.is_empty() {
            techniques.push(Technique { description, levels });
        }
    };
    let one_level = |change| vec![vec![change]];
    if trains {
        add("fewer rows at a time: the same updates", halvings(rows, 20, Change::MicroBatch));
    }
    if job.task == Task::Inference {
        add("fewer sequences at a time", halvings(rows, 20, Change::BatchSize));
    }
    if job.runtime == Runtime::Tightfit && requested.streaming != Streaming::On {
        add("read weights from disk as needed: the same results", one_level(Change::Streaming(Streaming::On)));
    }
    if trains && !job.checkpointing {
        add("recompute activations: the same updates, slower", one_level(Change::Checkpointing));
    }
    if job.gpus > 1 {
        add("share the weights out among the GPUs", one_level(Change::Sharding(Sharding::Fsdp)));
    }
    if trains && job.runtime != Runtime::Mlx {
        add("low-bit moments", smaller_optimizers(job));
    }
    if trains && job.runtime == Runtime::Pytorch && !job.no_upcast {
        add("leave a quantized model's floats in 16 bits", one_level(Change::NoUpcast));
    }
    if !matches!(job.dtype, Some(Format::Bf16 | Format::F16)) {
        let format = if plan.ceiling.predates_ampere { Format::F16 } else { Format::Bf16 };
        add("float weights in 16 bits", one_level(Change::Dtype(format)));
    }
    if trains && matches!(job.method, Method::Full | Method::Dora) {
        add("plain adapters", one_level(Change::Method(Method::Lora)));
    }
    add("a quantized base", smaller_bases(job));
    if trains && model_layers > 0 {
        add("adapt fewer layers", halvings(job.layers.unwrap_or(model_layers), 2, Change::Layers));
    }
    if trains {
        add("a lower rank", halvings(job.rank, 2, Change::Rank));
        add("shorter rows: longer ones are cut", shorter_rows(job, outline));
    } else {
        add("a shorter context", shorter_rows(job, outline));
    }
    techniques
}

/// A level for each of up to `times` halvings of `value` that leave more than 0.
fn halvings(value: usize, times: u32, change: fn(usize) -> Change) -> Vec<Vec<Change>> {
    let halves = (1..=times).map(|halvings| value >> halvings);
    halves.filter(|&half| half > 0).map(|half| vec![change(half)]).collect()
}

fn smaller_optimizers(job: &Job) -> Vec<Vec<Change>> {
    let smaller = match job.optimizer() {
        Optimizer::Adamw32 => vec![Optimizer::Adamw8, Optimizer::Adamw4],
        Optimizer::Adamw8 => vec![Optimizer::Adamw4],
        Optimizer::Adamw4 => vec![],
    };
    smaller.into_iter().map(|optimizer| vec![Change::Optimizer(optimizer)]).collect()
}

fn smaller_bases(job: &Job) -> Vec<Vec<Change>> {
    let smaller = match job.quantization.quant {
        None | Some(Quant::None) => vec![Quant::Int8, job.four_bit_quant()],
        Some(Quant::Int8) => vec![job.four_bit_quant()],
        Some(Quant::Nf4 | Quant::Fp4 | Quant::Int4 | Quant::Gguf) => vec![],
    };
    let method = if job.method == Method::Dora { Method::Dora } else { Method::Qlora };
    let level = |quant| match job.task {
        Task::Train => vec![Change::Method(method), Change::Quant(quant)],
        _ => vec![Change::Quant(quant)],
    };
    smaller.into_iter().map(level).collect()
}

/// Rows are halved down to 64 tokens, or to a quarter if that is less, as long as they are of any use.
fn shorter_rows(job: &Job, outline: &Outline) -> Vec<Vec<Change>> {
    let wanted_divisor = (job.seq_len / 64).max(4);
    let largest_divisor = (job.seq_len / job.shortest_row(outline)).max(1);
    halvings(job.seq_len, wanted_divisor.min(largest_divisor).ilog2(), Change::SeqLen)
}

/// What [`find`] returns, for the fields of a [`Plan`] with these names.
pub(crate) struct Remedies {
    pub remedies: Vec<Alternative>,
    pub smallest_set: Option<Alternative>,
}

/// Finds the remedies for `job`, whose plan is `plan`, and the smallest set of them that fits.
pub(crate) fn find(planner: &Planner<'_>, job: &Job, plan: &Plan) -> Remedies {
    // A change that makes the job invalid, such as a rank for full fine-tuning, is no remedy.
    let plan_changes = |description: &str, changes: &[Change]| {
        let changed_plan = planner.plan_alone(&job.with_changes(changes)).ok()?;
        Some(Alternative::new(description, changes.to_vec(), &changed_plan))
    };
    let techniques = techniques(job, plan, planner.model.outline);

    let mut remedies = Vec::new();
    for technique in &techniques {
        let levels = technique.levels.iter().filter_map(|changes| plan_changes(technique.description, changes));
        if let Some(remedy) = mildest_improvement(planner, plan, levels) {
            remedies.push(remedy);
        }
    }
    let enough_alone = remedies.iter().find(|remedy| remedy.verdict != Verdict::WontFit).cloned();
    if let Some(remedy) = smaller_model(planner, job, plan) {
        remedies.push(remedy);
    }

    if plan.verdict != Verdict::WontFit {
        return Remedies { remedies, smallest_set: None };
    }
    if enough_alone.is_some() {
        return Remedies { remedies, smallest_set: enough_alone };
    }
    let smallest_set = fewest_changes(planner, job, &techniques)
        .and_then(|changes| plan_changes("the fewest changes that fit", &changes));
    if let Some(remedy) = &smallest_set {
        remedies.push(remedy.clone());
    }
    Remedies { remedies, smallest_set }
}

/// Of `alternatives`, which go from the mildest, the first with a better verdict than `plan`. If there is none, it is
/// the one that needs least, provided that it needs less than `plan`.
fn mildest_improvement(
    planner: &Planner<'_>,
    plan: &Plan,
    alternatives: impl Iterator<Item = Alternative>,
) -> Option<Alternative> {
    let joined = |ram, gpu| Amounts { ram, gpu }.joined(planner.limits());
    let mut best = None;
    let mut least_bytes = joined(plan.needed_bytes(), plan.gpu_bytes);
    for alternative in alternatives {
        let bytes = joined(alternative.needed_bytes(), alternative.gpu_bytes);
        if bytes >= least_bytes {
            continue;
        }
        if alternative.verdict < plan.verdict {
            return Some(alternative);
        }
        least_bytes = bytes;
        best = Some(alternative);
    }
    best
}

/// The changes of the fewest techniques that make the job fit, each as mild as the others allow.
fn fewest_changes(planner: &Planner<'_>, job: &Job, techniques: &[Technique]) -> Option<Vec<Change>> {
    let chosen = fewest_techniques(planner, job, techniques)?;
    let mut levels: Vec<&[Change]> = chosen.iter().map(|technique| technique.strongest()).collect();
    // The most harmful technique is the first to be made milder.
    for (index, technique) in chosen.iter().enumerate().rev() {
        for level in &technique.levels {
            levels[index] = level;
            if planner.fits(&job.with_changes(&levels.concat())) {
                break;
            }
        }
    }
    Some(levels.concat())
}

/// The fewest techniques that make the job fit at full strength. Among as many, the least harmful are taken.
fn fewest_techniques<'t>(planner: &Planner<'_>, job: &Job, techniques: &'t [Technique]) -> Option<Vec<&'t Technique>> {
    // A set of techniques is a bit mask in which the least harmful has the lowest bit.
    let singletons = || (0..techniques.len()).map(|index| 1u32 << index);
    let members = |set: u32| -> Vec<&Technique> {
        let indices = (0..techniques.len()).filter(|index| set & (1 << index) != 0);
        indices.map(|index| &techniques[index]).collect()
    };
    let job_with = |set: u32| {
        let strongest: Vec<&[Change]> = members(set).into_iter().map(Technique::strongest).collect();
        job.with_changes(&strongest.concat())
    };

    // Gathering all techniques that go together bounds the search, and ends it at once if they are not enough.
    let mut compatible = 0;
    for technique in singletons() {
        if planner.is_valid(&job_with(compatible | technique)) {
            compatible |= technique;
        }
    }
    if !planner.fits(&job_with(compatible)) {
        return None;
    }
    let mut essential = 0;
    for technique in singletons() {
        if !planner.fits(&job_with(compatible & !technique)) {
            essential |= technique;
        }
    }

    let all_sets = 1..1u32 << techniques.len();
    let mut sets: Vec<u32> = all_sets.filter(|set| set & essential == essential && set & !compatible == 0).collect();
    sets.sort_by_key(|set| set.count_ones());
    sets.into_iter().find(|&set| planner.fits(&job_with(set))).map(members)
}

fn smaller_model(planner: &Planner<'_>, job: &Job, plan: &Plan) -> Option<Alternative> {
    // Another model has another tokenizer, which would give real data other lengths.
    if planner.model.outline.dimensions().is_none() || planner.data.is_real() {
        return None;
    }
    let plan_model = |id: &str| {
        let outline = Outline::built_in(id)?;
        if outline.parameters() >= plan.params {
            return None;
        }
        let smaller_plan = planner.for_model(&outline).plan_alone(job).ok()?;
        Some(Alternative::new("a smaller model", vec![Change::Model(id.into())], &smaller_plan))
    };
    mildest_improvement(planner, plan, SMALLER_MODELS.into_iter().filter_map(plan_model))
}
