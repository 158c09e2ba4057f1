//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use tightfit_model::Architecture;
use tightfit_planner::{Format, Grouping, Job, Method, Optimizer, Quant, Quantization, Symmetry};
use tightfit_trainer::{Length, Schedule, Settings};

/// Fine-tunes language models in the memory you have, and tells you the number before you start.
#[derive(Parser)]
#[command(
    name = "tightfit",
    version,
    args_override_self = true,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 will not fit."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Say how much memory a run needs at most, and whether it fits
    Plan(PlanOptions),
    /// Fine-tune a model and write a PEFT adapter or a whole model
    Train(Box<TrainOptions>),
    /// Measure a model's loss on a data file
    Eval(EvalOptions),
    /// Write a quantized copy of a model, by default in NF4 as bitsandbytes stores it
    Quantize(QuantizeOptions),
}

#[derive(Args)]
pub struct PlanOptions {
    /// A Hugging Face id, a model's folder or its config.json
    pub model: String,
    #[command(flatten)]
    pub job: JobOptions,
}

#[derive(Args)]
pub struct TrainOptions {
    /// A Hugging Face id or a model's folder
    pub model: String,
    /// Training data: JSONL, or plain text in a .txt file
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// The folder for the adapter, or with --method full for the model
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write into --out even if it is not empty
    #[arg(long)]
    pub overwrite: bool,
    /// Held-out data, evaluated before and after training
    #[arg(long, value_name = "FILE")]
    pub eval_data: Option<PathBuf>,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N", requires = "eval_data")]
    pub eval_rows: Option<NonZeroUsize>,
    #[command(flatten)]
    pub settings: SettingsOptions,
    #[command(flatten)]
    pub job: JobOptions,
}

#[derive(Args)]
pub struct EvalOptions {
    /// A Hugging Face id or a model's folder
    pub model: String,
    /// JSONL, or plain text in a .txt file
    #[arg(long, value_name = "FILE")]
    pub data: PathBuf,
    /// A PEFT adapter's folder. If tightfit trained it, the base is stored as it was in training
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// Evaluate only the first N rows
    #[arg(long, value_name = "N")]
    pub eval_rows: Option<NonZeroUsize>,
    /// The most tokens in a row [default: the adapter's, or 512]
    #[arg(long, value_name = "N")]
    pub seq_len: Option<usize>,
    #[command(flatten)]
    pub base: BaseOptions,
    #[command(flatten)]
    pub threads: Threads,
}

#[derive(Args)]
pub struct QuantizeOptions {
    /// A Hugging Face id or a model's folder
    pub model: String,
    /// The folder for the quantized model
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write into --out even if it is not empty
    #[arg(long)]
    pub overwrite: bool,
    /// Choose codes and scales to keep the model's outputs close on this data: JSONL, or plain text in a .txt file
    #[arg(long, value_name = "FILE")]
    pub calibrate: Option<PathBuf>,
    /// Use about this many of its tokens, in rows spread over the file
    #[arg(long, value_name = "N", default_value = "16384", requires = "calibrate")]
    pub calibration_tokens: NonZeroUsize,
    /// The most tokens in one of its rows
    #[arg(long, value_name = "N", default_value_t = Job::default().seq_len, requires = "calibrate")]
    pub seq_len: usize,
    #[command(flatten)]
    pub base: BaseOptions,
    #[command(flatten)]
    pub threads: Threads,
}

#[derive(Args)]
pub struct Threads {
    /// Worker threads [default: one for each core]
    #[arg(long = "threads", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    count: Option<u16>,
}

impl Threads {
    pub fn count(&self) -> usize {
        self.count.map_or_else(|| Job::default().threads, usize::from)
    }
}

#[derive(Args)]
pub struct BaseOptions {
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

impl BaseOptions {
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
#[command(next_help_heading = "Job options, which decide the memory")]
pub struct JobOptions {
    /// auto, lora, qlora or full. auto takes a float base if it fits, else int8, else nf4
    #[arg(long, default_value_t = Job::default().method)]
    method: Method,
    #[command(flatten)]
    base: BaseOptions,
    /// The adapters' rank
    #[arg(long, value_name = "N", default_value_t = Job::default().rank)]
    rank: usize,
    /// The update is scaled by alpha / rank [default: twice the rank]
    #[arg(long, allow_negative_numbers = true)]
    alpha: Option<f64>,
    /// The modules that get adapters, such as q_proj,v_proj
    #[arg(long, value_name = "NAMES", value_delimiter = ',', default_values_t = Job::default().targets)]
    targets: Vec<String>,
    /// Adapt only the last N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// adamw4, adamw8 or adamw32, by the bits in a moment
    #[arg(long, default_value_t = Job::default().optimizer)]
    optimizer: Optimizer,
    /// Rows in an update
    #[arg(long, value_name = "N", default_value_t = Job::default().batch_size)]
    batch_size: usize,
    /// Rows in memory at once [default: as many of the longest row as fit in 512 tokens]
    #[arg(long, value_name = "N")]
    micro_batch: Option<usize>,
    /// The most tokens in a row; longer rows are cut
    #[arg(long, value_name = "N", default_value_t = Job::default().seq_len)]
    seq_len: usize,
    /// Recompute activations in the backward pass: less memory, more time, the same result
    #[arg(long)]
    checkpointing: bool,
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub budget: Option<usize>,
    #[command(flatten)]
    threads: Threads,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse::<bytesize::ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.ok_or("give a size such as 600MB, 4GB or 4GiB")
}

impl JobOptions {
    pub fn job(&self) -> Job {
        let mut job = Job::default();
        job.method = self.method;
        job.quantization = self.base.quantization();
        job.dtype = self.base.floats(None);
        job.rank = self.rank;
        job.alpha = self.alpha;
        job.targets = self.targets.iter().map(|target| target.trim().into()).collect();
        job.layers = self.layers;
        job.optimizer = self.optimizer;
        job.batch_size = self.batch_size;
        job.micro_batch = self.micro_batch;
        job.seq_len = self.seq_len;
        job.checkpointing = self.checkpointing;
        job.threads = self.threads.count();
        job
    }
}

#[derive(Args)]
#[command(next_help_heading = "Training options")]
pub struct SettingsOptions {
    /// Make this many updates
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<usize>,
    /// Passes over the data [default: 1]
    #[arg(long, value_name = "N")]
    epochs: Option<f64>,
    /// The highest learning rate [default: 0.8 / the model's width, from 1e-4 to 1e-3; a tenth of that for full]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    lr: Option<f64>,
    /// How the rate falls [default: linear]
    #[arg(long)]
    schedule: Option<ScheduleName>,
    /// Updates over which the rate first rises [default: a twentieth of them]
    #[arg(long, value_name = "N")]
    warmup_steps: Option<usize>,
    /// AdamW's weight decay [default: 0]
    #[arg(long, value_name = "RATE")]
    weight_decay: Option<f64>,
    /// Clip the gradient to this norm; 0 for no clipping [default: 1]
    #[arg(long, value_name = "NORM")]
    max_grad_norm: Option<f64>,
    /// Decides initialisation, order and rounding [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Take the rows in the file's order
    #[arg(long)]
    no_shuffle: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ScheduleName {
    Constant,
    Linear,
    Cosine,
}

impl SettingsOptions {
    pub fn settings(&self, architecture: &Architecture, method: Method) -> Settings {
        let mut settings = Settings::for_model(architecture, method);
        settings.length = self.steps.map(Length::Steps).or(self.epochs.map(Length::Epochs)).unwrap_or(settings.length);
        settings.learning_rate = self.lr.unwrap_or(settings.learning_rate);
        settings.schedule = self.schedule.map_or(settings.schedule, |name| match name {
            ScheduleName::Constant => Schedule::Constant,
            ScheduleName::Linear => Schedule::Linear,
            ScheduleName::Cosine => Schedule::Cosine,
        });
        settings.warmup_steps = self.warmup_steps;
        settings.weight_decay = self.weight_decay.unwrap_or(settings.weight_decay);
        settings.max_grad_norm = self.max_grad_norm.unwrap_or(settings.max_grad_norm);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.shuffle = !self.no_shuffle;
        settings
    }
}
