//! The arguments that decide a run's memory.

use clap::{ArgAction, Args};
use tightfit_planner::{Method, Optimizer};
use tightfit_trainer::internal::parse_pattern;
use tightfit_trainer::options::JobOptions;

use super::base::BaseArgs;
use super::objective::ObjectiveArgs;
use super::resources::ResourceArgs;

#[derive(Args)]
#[command(next_help_heading = "Job options, which decide the memory")]
pub struct JobArgs {
    /// auto, lora, qlora, dora or full. auto takes a float base, unless int8 or nf4 keeps the layers in memory
    #[arg(long, default_value_t = JobOptions::default().method)]
    method: Method,
    #[command(flatten)]
    base: BaseArgs,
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
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = parse_pattern::<usize>)]
    rank_pattern: Vec<(String, usize)>,
    /// Other alphas for some modules
    #[arg(long, value_name = "NAME=N", value_delimiter = ',', value_parser = parse_pattern::<f64>)]
    alpha_pattern: Vec<(String, f64)>,
    /// Scale the update by alpha / sqrt(rank), with alpha 8 unless it is given
    #[arg(long)]
    rslora: bool,
    /// The share of the adapters' inputs that is dropped in training [default: 0]
    #[arg(long, value_name = "RATE", allow_negative_numbers = true)]
    dropout: Option<f64>,
    /// Start the adapters as a correction of what quantizing does to the base
    #[arg(long)]
    loftq: bool,
    /// Adapt only the last N layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,
    /// Train all of the embedding or of the head beside the adapters, such as embed_tokens,lm_head
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    modules_to_save: Vec<String>,
    /// Add tokens to the vocabulary, and train only their rows of the embedding and the head
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    new_tokens: Vec<String>,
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
    resources: ResourceArgs,
    #[command(flatten)]
    loss: ObjectiveArgs,
}

impl From<JobArgs> for JobOptions {
    fn from(args: JobArgs) -> Self {
        let mut options = Self::default();
        options.method = args.method;
        options.base = args.base.into();
        options.rank = args.rank;
        options.alpha = args.alpha;
        options.targets = args.targets;
        options.rank_pattern = args.rank_pattern;
        options.alpha_pattern = args.alpha_pattern;
        options.rslora = args.rslora;
        options.dropout = args.dropout;
        options.loftq = args.loftq;
        options.layers = args.layers;
        options.modules_to_save = args.modules_to_save;
        options.new_tokens = args.new_tokens;
        options.optimizer = args.optimizer;
        options.batch_size = args.batch_size;
        options.micro_batch = args.micro_batch;
        options.seq_len = args.seq_len;
        options.checkpointing = args.checkpointing;
        options.loss = args.loss.into();
        options.resources = args.resources.into();
        options
    }
}
