//! Changes to a job, and their spelling as a plan's `flags`.

use crate::{Format, Job, Method, Optimizer, Quant, Setting, Sharding, Streaming};

/// A new value for one setting, as a remedy or another [`Alternative`](crate::Alternative) proposes it.
#[derive(Clone, Debug, PartialEq, Eq, strum::EnumDiscriminants)]
// Each variant is named after the setting that it changes.
#[strum_discriminants(name(ChangedSetting), vis(pub(self)), derive(strum::EnumString, strum::IntoStaticStr))]
#[strum_discriminants(strum(serialize_all = "snake_case"))]
#[non_exhaustive]
pub enum Change {
    /// Sets [`Job::micro_batch`].
    MicroBatch(usize),
    /// Sets [`Job::batch_size`](field@Job::batch_size).
    BatchSize(usize),
    /// Sets [`Job::streaming`].
    Streaming(Streaming),
    /// Turns on [`Job::checkpointing`].
    Checkpointing,
    /// Sets [`Job::sharding`].
    Sharding(Sharding),
    /// Sets [`Job::optimizer`](field@Job::optimizer).
    Optimizer(Optimizer),
    /// Turns on [`Job::no_upcast`].
    NoUpcast,
    /// Sets [`Job::dtype`].
    Dtype(Format),
    /// Sets [`Job::method`].
    Method(Method),
    /// Sets [`Quantization::quant`](crate::Quantization::quant).
    Quant(Quant),
    /// Sets [`Job::layers`].
    Layers(usize),
    /// Sets [`Job::rank`].
    Rank(usize),
    /// Sets [`Job::seq_len`].
    SeqLen(usize),
    /// Takes the model with this Hugging Face id instead.
    Model(String),
}

impl Change {
    /// Makes the change. A job does not name its model, so [`Change::Model`] leaves it as it is.
    pub fn apply(&self, job: &mut Job) {
        match *self {
            Self::MicroBatch(rows) => job.micro_batch = Some(rows),
            Self::BatchSize(rows) => job.batch_size = Some(rows),
            Self::Streaming(streaming) => job.streaming = streaming,
            Self::Checkpointing => job.checkpointing = true,
            Self::Sharding(sharding) => job.sharding = sharding,
            Self::Optimizer(optimizer) => job.optimizer = Some(optimizer),
            Self::NoUpcast => job.no_upcast = true,
            Self::Dtype(format) => job.dtype = Some(format),
            Self::Method(method) => job.method = method,
            Self::Quant(quant) => job.quantization.quant = Some(quant),
            Self::Layers(layers) => job.layers = Some(layers),
            Self::Rank(rank) => job.rank = rank,
            Self::SeqLen(tokens) => job.seq_len = tokens,
            Self::Model(_) => {}
        }
    }

    /// The setting that changes, with its new value. A switch that is turned on has no value.
    pub(crate) fn setting(&self) -> Setting {
        let name = ChangedSetting::from(self).into();
        match self {
            Self::Checkpointing | Self::NoUpcast => Setting::named(name),
            Self::MicroBatch(count)
            | Self::BatchSize(count)
            | Self::Layers(count)
            | Self::Rank(count)
            | Self::SeqLen(count) => Setting::with_value(name, count),
            Self::Streaming(streaming) => Setting::with_value(name, streaming),
            Self::Sharding(sharding) => Setting::with_value(name, sharding),
            Self::Optimizer(optimizer) => Setting::with_value(name, optimizer),
            Self::Dtype(format) => Setting::with_value(name, format),
            Self::Method(method) => Setting::with_value(name, method),
            Self::Quant(quant) => Setting::with_value(name, quant),
            Self::Model(id) => Setting::with_value(name, id),
        }
    }

    /// The reverse of [`Self::setting`]. The value of a switch is empty.
    fn from_setting(name: &str, value: &str) -> Option<Self> {
        Some(match name.parse().ok()? {
            ChangedSetting::MicroBatch => Self::MicroBatch(value.parse().ok()?),
            ChangedSetting::BatchSize => Self::BatchSize(value.parse().ok()?),
            ChangedSetting::Streaming => Self::Streaming(value.parse().ok()?),
            ChangedSetting::Checkpointing => Self::Checkpointing,
            ChangedSetting::Sharding => Self::Sharding(value.parse().ok()?),
            ChangedSetting::Optimizer => Self::Optimizer(value.parse().ok()?),
            ChangedSetting::NoUpcast => Self::NoUpcast,
            ChangedSetting::Dtype => Self::Dtype(serde_json::from_value(value.into()).ok()?),
            ChangedSetting::Method => Self::Method(value.parse().ok()?),
            ChangedSetting::Quant => Self::Quant(value.parse().ok()?),
            ChangedSetting::Layers => Self::Layers(value.parse().ok()?),
            ChangedSetting::Rank => Self::Rank(value.parse().ok()?),
            ChangedSetting::SeqLen => Self::SeqLen(value.parse().ok()?),
            ChangedSetting::Model => Self::Model(value.into()),
        })
    }
}

impl Job {
    /// A copy of the job with `changes` made in order.
    pub(crate) fn with_changes(&self, changes: &[Change]) -> Self {
        let mut job = self.clone();
        for change in changes {
            change.apply(&mut job);
        }
        job
    }
}

/// Spells changes as the command's flags, as in `--checkpointing --seq-len 64`.
pub(crate) fn to_flags(changes: &[Change]) -> String {
    let mut words = Vec::new();
    for change in changes {
        let setting = change.setting();
        words.push(format!("--{}", setting.name.replace('_', "-")));
        if let Some(value) = setting.value {
            words.push(value);
        }
    }
    words.join(" ")
}

/// Reads what [`to_flags`] wrote, as that is all that a serialized plan holds of its changes.
pub(crate) fn from_flags(flags: &str) -> Option<Vec<Change>> {
    let mut changes = Vec::new();
    let mut words = flags.split_whitespace().peekable();
    while let Some(flag) = words.next() {
        let name = flag.strip_prefix("--")?.replace('-', "_");
        let value = words.next_if(|word| !word.starts_with("--")).unwrap_or_default();
        changes.push(Change::from_setting(&name, value)?);
    }
    Some(changes)
}

#[test]
fn every_change_is_read_back_from_its_flag() {
    let changes = [
        Change::MicroBatch(1),
        Change::BatchSize(2),
        Change::Streaming(Streaming::On),
        Change::Checkpointing,
        Change::Sharding(Sharding::Fsdp),
        Change::Optimizer(Optimizer::Adamw8),
        Change::NoUpcast,
        Change::Dtype(Format::Bf16),
        Change::Method(Method::Qlora),
        Change::Quant(Quant::Nf4),
        Change::Layers(3),
        Change::Rank(4),
        Change::SeqLen(5),
        Change::Model("meta-llama/Llama-3.2-1B".into()),
    ];
    let flags = "--micro-batch 1 --batch-size 2 --streaming on --checkpointing --sharding fsdp --optimizer adamw8 \
                 --no-upcast --dtype bf16 --method qlora --quant nf4 --layers 3 --rank 4 --seq-len 5 \
                 --model meta-llama/Llama-3.2-1B";
    assert_eq!(to_flags(&changes), flags);
    assert_eq!(from_flags(flags).unwrap(), changes);
    assert_eq!(from_flags("--rank many"), None);
}
