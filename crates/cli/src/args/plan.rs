//! The arguments of `plan`.

use clap::Args;
use tightfit_planner::{Runtime, Sharding};
use tightfit_trainer::options::PlanOptions;

use super::job::JobArgs;
use super::model::HubArgs;

#[derive(Args)]
pub struct PlanArgs {
    /// A Hugging Face id, a built-in name, a folder, a config.json or a .safetensors file; a size (7B), a count
    /// (params:1.7M), or linear layers as outputs by inputs with an optional count (8x4096x1024,512x4096)
    /// [default: list the largest built-in models that fit]
    model: Option<String>,
    /// Plan this model instead
    #[arg(long = "model", value_name = "MODEL")]
    instead: Option<String>,
    /// Plan generation, with --seq-len as the context, instead of training
    #[arg(long)]
    inference: bool,
    /// tightfit, pytorch or mlx [default: tightfit; pytorch if --device names a card]
    #[arg(long)]
    runtime: Option<Runtime>,
    /// Plan for this device, such as rtx3060-12gb or mac-16gb; or for this machine's gpu, or one by its number
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// For pytorch: how many GPUs train together. The plan and --batch-size are for one of them
    #[arg(long, value_name = "N", default_value_t = PlanOptions::default().gpus)]
    gpus: usize,
    /// What several GPUs share out: ddp (nothing), zero1, zero2, or zero3 or fsdp (everything)
    #[arg(long, default_value_t = PlanOptions::default().sharding)]
    sharding: Sharding,
    /// For pytorch: leave out the f32 upcast of prepare_model_for_kbit_training
    #[arg(long)]
    no_upcast: bool,
    /// For mlx: the bits in a quantized weight; --block-size is the group
    #[arg(long, value_name = "N")]
    bits: Option<usize>,
    /// List the devices that --device knows
    #[arg(long)]
    pub list_devices: bool,
    /// List the built-in models, and the families that a config may have
    #[arg(long, conflicts_with = "list_devices")]
    pub list_models: bool,
    #[command(flatten)]
    hub: HubArgs,
    #[command(flatten)]
    job: JobArgs,
}

impl PlanArgs {
    pub fn names_no_model(&self) -> bool {
        self.model.is_none() && self.instead.is_none()
    }
}

impl From<PlanArgs> for PlanOptions {
    fn from(args: PlanArgs) -> Self {
        let mut options = Self::default();
        options.model = args.instead.or(args.model).unwrap_or_default();
        options.inference = args.inference;
        options.runtime = args.runtime;
        options.device = args.device;
        options.gpus = args.gpus;
        options.sharding = args.sharding;
        options.no_upcast = args.no_upcast;
        options.bits = args.bits;
        options.revision = args.hub.revision;
        options.job = args.job.into();
        options
    }
}
