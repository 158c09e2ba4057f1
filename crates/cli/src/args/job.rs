//! The options that decide a run's memory.

use clap::{ArgAction, Args, ValueEnum};
use tightfit_planner::{Format, Grouping, Job, Method, Optimizer, Quant, Quantization, Streaming, Symmetry};

#[derive(Args)]
pub struct Threads {
    /// Worker threads [default: one for each core]
    #[arg(long = "threads", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    count: Option<u16>,
}

impl Threads {
    pub fn is_given(&self) -> bool {
        self.count.is_some()
    }

    pub fn count(&self) -> usize {
        self.count.map_or_else(|| Job::default().threads, usize::from)
    }
}

#[derive(Args)]
pub struct QuantOptions {
    /// Quantize the base: none, nf4, fp4, int4 or int8
    #[arg(long, value_name = "CODE")]
    quant: Option<Quant>,
    /// Weights that share a scale: a number, channel or tensor [default: 64; channel for int8]
    #[arg(long, value_name = "N", value_parser = grouping)]
    block_size: Option<Grouping>,
    /// Where the levels of int4 and int8 sit [default: affine for int4, symmetric for int8]
    #[arg(long)]
    symmetry: Option<SymmetryName>,
    /// Keep the blocks' scales as f32
    #[arg(long)]
    no_double_quant: bool,
}

#[derive(Args)]
pub struct BaseOptions {
    #[command(flatten)]
    quant: QuantOptions,
    /// The type of the matrices that stay floats [default: stored; f32 for --method full]
    #[arg(long)]
    dtype: Option<Dtype>,
}

#[derive(Clone, Copy, ValueEnum)]
enum SymmetryName {
    Symmetric,
    ZeroPoint,
    Affine,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Stored,
    F32,
    F16,
    Bf16,
}

fn grouping(text: &str) -> Result<Grouping, &'static str> {
    match text {
        "channel" => Ok(Grouping::Channel),
        "tensor" => Ok(Grouping::Tensor),
        number => number.parse().map(Grouping::Block).map_err(|_| "give a number, channel or tensor"),
    }
}

impl QuantOptions {
    pub fn quantization(&self) -> Quantization {
        let mut quantization = Quantization::default();
        quantization.quant = self.quant;
        quantization.block_size = self.block_size;
        quantization.no_double_quant = self.no_double_quant;
        quantization.symmetry = self.symmetry.map(|name| match name {
            SymmetryName::Symmetric => Symmetry::Symmetric,
            SymmetryName::ZeroPoint => Symmetry::ZeroPoint,
            SymmetryName::Affine => Symmetry::Affine,
        });
        quantization
    }
}

impl BaseOptions {
    pub fn quantization(&self) -> Quantization {
        self.quant.quantization()
    }

    /// The format of float matrices, or `None` for the stored one. Without the option it is `default`.
    pub fn floats(&self, default: Option<Format>) -> Option<Format> {
        self.dtype.map_or(default, |dtype| match dtype {
            Dtype::Stored => None,
            Dtype::F32 => Some(Format::F32),
            Dtype::F16 => Some(Format::F16),
            Dtype::Bf16 => Some(Format::Bf16),
        })
    }
}

#[derive(Args)]
pub struct Resources {
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub budget: Option<usize>,
    /// Leave frozen weights on disk until they are needed: auto (if the memory requires it), on or off
    #[arg(long, value_name = "WHEN", default_value_t = Job::default().streaming, num_args = 0..=1, default_missing_value = "on")]
    pub streaming: Streaming,
    #[command(flatten)]
    pub threads: Threads,
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    // A large bare number is bytes, as programs write it. A small one was meant to have a unit.
    if text.trim().parse::<f64>().is_ok_and(|number| number < 1e6) {
        return Err("it has no unit. Give a size such as 600MB, 4GB or 4GiB");
    }
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or("give a size such as 600MB, 4GB or 4GiB")
}

#[derive(Args)]
#[command(next_help_heading = "Job options, which decide the memory")]
pub struct JobOptions {
    /// auto, lora, qlora, dora or full. auto takes a float base if it fits, else int8, else nf4
    #[arg(long, default_value_t = Job::default().method)]
    method: Method,
    #[command(flatten)]
    base: BaseOptions,
    /// The adapters' rank; plan takes a list [default: 16]
    #[arg(long, value_name = "N", value_delimiter = ',', action = ArgAction::Set)]
    rank: Vec<usize>,
    /// The update is scaled by alpha / rank [default: twice the rank]
    #[arg(long, allow_negative_numbers = true)]
    alpha: Option<f64>,
    /// The modules that get adapters, by names or regular expressions, such as q_proj,v_proj or 'mlp\..*'
    /// [default: all-linear]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    targets: Vec<String>,
    /// Other ranks for some modules, such as q_proj=8,down_proj=32
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = exception::<usize>)]
    rank_pattern: Vec<(String, usize)>,
    /// Other alphas for some modules
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = exception::<f64>)]
    alpha_pattern: Vec<(String, f64)>,
    /// Scale the update by alpha / sqrt(rank), with alpha 8 unless it is given
    #[arg(long)]
    rslora: bool,
    /// The share of the adapters' inputs that is dropped in training [default: 0]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    pub dropout: Option<f64>,
    /// Start the adapters as a correction of what quantizing does to the base
    #[arg(long)]
    loftq: bool,
    /// Adapt only the last N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// adamw4, adamw8 or adamw32, by the bits in a moment [default: adamw4; adamw32 on other runtimes]
    #[arg(long)]
    optimizer: Option<Optimizer>,
    /// Rows in an update [default: 4; 1 for inference]
    #[arg(long, value_name = "N")]
    batch_size: Option<usize>,
    /// Rows in memory at once; plan takes a list [default: as many of the longest row as fit in 512 tokens; the
    /// whole batch on other runtimes]
    #[arg(long, value_name = "N", value_delimiter = ',', action = ArgAction::Set)]
    micro_batch: Vec<usize>,
    /// Cut longer rows to this many tokens; plan takes a list [default: rows stay whole; 512 for plain text, and in
    /// plan]
    #[arg(long, visible_alias = "context", value_name = "N", value_delimiter = ',', action = ArgAction::Set)]
    seq_len: Vec<usize>,
    /// Recompute every layer in the backward pass: less memory, more time, the same result [default: as many as the
    /// memory requires]
    #[arg(long)]
    checkpointing: bool,
    #[command(flatten)]
    pub resources: Resources,
}

fn exception<T: std::str::FromStr>(text: &str) -> Result<(String, T), &'static str> {
    let parts = text.rsplit_once('=').and_then(|(name, value)| Some((name.trim().into(), value.trim().parse().ok()?)));
    parts.ok_or("give a module and a number, such as q_proj=8")
}

impl JobOptions {
    /// The first given option that only new adapters can take.
    pub fn shaping_option(&self) -> Option<&'static str> {
        let given = [
            ("rank", !self.rank.is_empty()),
            ("alpha", self.alpha.is_some()),
            ("targets", !self.targets.is_empty()),
            ("rank-pattern", !self.rank_pattern.is_empty()),
            ("alpha-pattern", !self.alpha_pattern.is_empty()),
            ("rslora", self.rslora),
            ("loftq", self.loftq),
            ("layers", self.layers.is_some()),
        ];
        given.into_iter().find(|(_, is_given)| *is_given).map(|(option, _)| option)
    }

    /// The first length that is given.
    pub fn seq_len(&self) -> Option<usize> {
        self.seq_len.first().copied()
    }

    /// A job for each combination of the lists.
    pub fn jobs(&self) -> impl Iterator<Item = Job> {
        let mut job = Job::default();
        job.method = self.method;
        job.quantization = self.base.quantization();
        job.dtype = self.base.floats(None);
        job.alpha = self.alpha;
        if !self.targets.is_empty() {
            job.targets = self.targets.iter().map(|target| target.trim().into()).collect();
        }
        (job.rank_pattern, job.alpha_pattern) = (self.rank_pattern.clone(), self.alpha_pattern.clone());
        (job.rslora, job.dropout, job.loftq) = (self.rslora, self.dropout.unwrap_or(job.dropout), self.loftq);
        job.layers = self.layers;
        job.optimizer = self.optimizer;
        job.batch_size = self.batch_size;
        job.checkpointing = self.checkpointing;
        job.streaming = self.resources.streaming;
        job.threads = self.resources.threads.count();
        let rows = self.micro_batch.iter().copied().map(Some).chain(self.micro_batch.is_empty().then_some(None));
        let ranks = self.rank.iter().copied().chain(self.rank.is_empty().then_some(job.rank));
        let lines = ranks.flat_map(move |rank| rows.clone().map(move |rows| (rank, rows)));
        let lengths = self.seq_len.iter().copied().chain(self.seq_len.is_empty().then_some(job.seq_len));
        lines.flat_map(move |line| lengths.clone().map(move |seq_len| (line, seq_len))).map(move |(line, seq_len)| {
            ((job.rank, job.micro_batch), job.seq_len) = (line, seq_len);
            job.clone()
        })
    }
}
