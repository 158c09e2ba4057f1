//! Changes that lower a job's peak, each planned afresh.

use tightfit_model::Outline;

use crate::{
    Alternative, Format, Job, Method, Optimizer, Plan, Planner, Quant, Runtime, Sharding, Streaming, Task, Verdict,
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

#[derive(Clone, Copy)]
enum Change {
    MicroBatch(usize),
    BatchSize(usize),
    Streaming,
    Checkpointing,
    Sharding,
    Optimizer(Optimizer),
    NoUpcast,
    Dtype(Format),
    Lora,
    Quant(Method, Quant),
    Layers(usize),
    Rank(usize),
    SeqLen(usize),
}

impl Change {
    /// Does to a job what its flags do to a command, and returns them.
    fn apply(self, job: &mut Job) -> String {
        fn set<T: Copy + ToString, F: From<T>>(flag: &str, field: &mut F, value: T) -> String {
            *field = value.into();
            format!("--{flag} {}", value.to_string())
        }
        let switch = |flag: &str, field: &mut bool| {
            *field = true;
            format!("--{flag}")
        };
        match self {
            Self::MicroBatch(rows) => set("micro-batch", &mut job.micro_batch, rows),
            Self::BatchSize(rows) => set("batch-size", &mut job.batch_size, rows),
            Self::Streaming => set("streaming", &mut job.streaming, Streaming::On),
            Self::Checkpointing => switch("checkpointing", &mut job.checkpointing),
            Self::Sharding => set("sharding", &mut job.sharding, Sharding::Fsdp),
            Self::Optimizer(optimizer) => set("optimizer", &mut job.optimizer, optimizer),
            Self::NoUpcast => switch("no-upcast", &mut job.no_upcast),
            Self::Dtype(format) => set("dtype", &mut job.dtype, format),
            Self::Lora => set("method", &mut job.method, Method::Lora),
            Self::Quant(_, quant) if job.task != Task::Train => set("quant", &mut job.quantization.quant, quant),
            Self::Quant(method, quant) => {
                [set("method", &mut job.method, method), set("quant", &mut job.quantization.quant, quant)].join(" ")
            }
            Self::Layers(layers) => set("layers", &mut job.layers, layers),
            Self::Rank(rank) => set("rank", &mut job.rank, rank),
            Self::SeqLen(tokens) => set("seq-len", &mut job.seq_len, tokens),
        }
    }
}

/// One kind of change, in strengths from the mildest.
struct Lever {
    description: &'static str,
    changes: Vec<Change>,
}

/// Least harmful first. `asked` is the job as given, and the plan's has its choices filled in.
fn levers(asked: &Job, plan: &Plan, outline: &Outline) -> Vec<Lever> {
    let job = &plan.job;
    let model_layers = outline.layers().len();
    let halves = |value: usize, times: u32, change: fn(usize) -> Change| -> Vec<Change> {
        (1..=times).map(|times| value >> times).filter(|&value| value > 0).map(change).collect()
    };
    let (trains, rows) = (job.task == Task::Train, job.micro_batch.unwrap_or(1));
    let (on_quantized, four) = (if job.method == Method::Dora { Method::Dora } else { Method::Qlora }, job.four_bits());
    let quants =
        [Quant::Int8, four].into_iter().skip(job.is_quantized().into()).map(|quant| Change::Quant(on_quantized, quant));
    let moments = [Optimizer::Adamw8, Optimizer::Adamw4].into_iter().filter(|&other| other != job.optimizer());
    let is_smallest_base = job.is_quantized() && job.quantization.quant != Some(Quant::Int8);
    let (is_pytorch, may_adapt) = (job.runtime == Runtime::Pytorch, trains && model_layers > 0);
    let half = if plan.ceiling.predates_ampere { Format::F16 } else { Format::Bf16 };
    let halvings_of_length = (job.seq_len / 64).max(4).min(job.seq_len / job.shortest_row(outline)).max(1).ilog2();
    let levers = [
        (trains, "fewer rows at a time: the same updates", halves(rows, 20, Change::MicroBatch)),
        (job.task == Task::Inference, "fewer sequences at a time", halves(rows, 20, Change::BatchSize)),
        (
            job.runtime == Runtime::Tightfit && asked.streaming != Streaming::On,
            "read weights from disk as needed: the same results",
            vec![Change::Streaming],
        ),
        (trains && !job.checkpointing, "recompute activations: the same updates, slower", vec![Change::Checkpointing]),
        (job.gpus > 1, "share the weights out among the GPUs", vec![Change::Sharding]),
        (
            trains && job.optimizer() != Optimizer::Adamw4 && job.runtime != Runtime::Mlx,
            "low-bit moments",
            moments.map(Change::Optimizer).collect(),
        ),
        (trains && is_pytorch && !job.no_upcast, "leave a quantized model's floats in 16 bits", vec![Change::NoUpcast]),
        (!matches!(job.dtype, Some(Format::Bf16 | Format::F16)), "float weights in 16 bits", vec![Change::Dtype(half)]),
        (job.trains_weights() || trains && job.method == Method::Dora, "plain adapters", vec![Change::Lora]),
        (!is_smallest_base, "a quantized base", quants.collect()),
        (may_adapt, "adapt fewer layers", halves(job.layers.unwrap_or(model_layers), 2, Change::Layers)),
        (trains, "a lower rank", halves(job.rank, 2, Change::Rank)),
        (
            true,
            if trains { "shorter rows: longer ones are cut" } else { "a shorter context" },
            halves(job.seq_len, halvings_of_length, Change::SeqLen),
        ),
    ];
    // An export holds one tensor, and any of these would change what it writes.
    let useful =
        levers.into_iter().filter(|(applies, _, changes)| *applies && !changes.is_empty() && job.task != Task::Export);
    useful.map(|(_, description, changes)| Lever { description, changes }).collect()
}

fn changed(job: &Job, changes: &[Change]) -> (Job, String) {
    let mut job = job.clone();
    let flags: Vec<_> = changes.iter().map(|change| change.apply(&mut job)).collect();
    (job, flags.join(" "))
}

/// Of `plans`, from the mildest, the first with a better verdict, or else the last that needs less.
fn mildest(than: &Plan, plans: impl Iterator<Item = Alternative>) -> Option<Alternative> {
    let mut best: Option<Alternative> = None;
    for other in plans {
        if other.needed_bytes() < best.as_ref().map_or(than.needed_bytes(), Alternative::needed_bytes)
            && best.insert(other).verdict < than.verdict
        {
            break;
        }
    }
    best
}

/// The remedies, and the smallest set of them that fits.
pub(crate) fn find(planner: &Planner<'_>, job: &Job, plan: &Plan) -> (Vec<Alternative>, Option<Alternative>) {
    // A change that makes the job invalid, such as a rank for full fine-tuning, is no remedy.
    let alternative = |description: &str, changes: &[Change]| {
        let (job, flags) = changed(job, changes);
        Some(Alternative::new(description, flags, &planner.plan_alone(&job).ok()?))
    };
    let levers = levers(job, plan, planner.census.outline);
    let alone = |lever: &Lever| {
        mildest(plan, lever.changes.iter().filter_map(|&change| alternative(lever.description, &[change])))
    };
    let mut remedies: Vec<_> = levers.iter().filter_map(alone).collect();
    let enough = remedies.iter().find(|remedy| remedy.verdict != Verdict::WontFit).cloned();
    remedies.extend(smaller_model(planner, job, plan));
    if plan.verdict != Verdict::WontFit || enough.is_some() {
        return (remedies, enough.filter(|_| plan.verdict == Verdict::WontFit));
    }
    let together = smallest_set(planner, job, &levers).and_then(|set| alternative("the fewest changes that fit", &set));
    remedies.extend(together.clone());
    (remedies, together)
}

/// The fewest levers that fit, the least harmful of those, and each as mild as the others allow.
fn smallest_set(planner: &Planner<'_>, job: &Job, levers: &[Lever]) -> Option<Vec<Change>> {
    let fits = |changes: &[Change]| planner.fits(&changed(job, changes).0);
    let members =
        |set: u32| levers.iter().enumerate().filter(move |(index, _)| set >> index & 1 == 1).map(|(_, lever)| lever);
    let strongest = |set| -> Vec<Change> { members(set).filter_map(|lever| lever.changes.last().copied()).collect() };

    // Gathering levers from the least harmful bounds the search, and ends it at once if nothing is enough.
    let mut all = 0;
    for index in 0..levers.len() {
        all |= u32::from(planner.is_valid(&changed(job, &strongest(all | 1 << index)).0)) << index;
    }
    if !fits(&strongest(all)) {
        return None;
    }
    let needed = (0..levers.len()).map(|index| 1 << index).filter(|lever| !fits(&strongest(all & !lever))).sum::<u32>();
    let mut sets: Vec<u32> = (1..1 << levers.len()).filter(|set| set & needed == needed && set & !all == 0).collect();
    sets.sort_by_key(|set| set.count_ones());
    let set = sets.into_iter().find(|&set| fits(&strongest(set)))?;

    let mut changes = strongest(set);
    for (index, lever) in members(set).enumerate().collect::<Vec<_>>().into_iter().rev() {
        let with = |change| [&changes[..index], &[change], &changes[index + 1..]].concat();
        changes = lever.changes.iter().map(|&change| with(change)).find(|changes| fits(changes))?;
    }
    Some(changes)
}

/// Only for full rows: another model has another tokenizer.
fn smaller_model(planner: &Planner<'_>, job: &Job, plan: &Plan) -> Option<Alternative> {
    planner.census.outline.dimensions().filter(|_| !planner.rows.are_real())?;
    let alternative = |id: &str| {
        let outline = Outline::built_in(id).filter(|outline| outline.parameters() < plan.params)?;
        Some(Alternative::new(
            "a smaller model",
            format!("--model {id}"),
            &planner.for_model(&outline).plan_alone(job).ok()?,
        ))
    };
    mildest(plan, SMALLER_MODELS.into_iter().filter_map(alternative))
}
