//! The options of `plan`.

use clap::Args;
use tightfit_planner::{Job, Runtime, Sharding};

use super::HubOptions;
use super::job::JobOptions;

#[derive(Args)]
pub struct PlanOptions {
    /// A Hugging Face id, a built-in name, a folder, a config.json or a .safetensors file; a size (7B), a count
    /// (params:1.7M), or linear layers as outputs by inputs with an optional count (8x4096x1024,512x4096)
    #[arg(required_unless_present_any = ["instead", "list_devices", "list_models"])]
    pub model: Option<String>,
    /// Plan this model instead
    #[arg(long = "model", value_name = "MODEL")]
    pub instead: Option<String>,
    /// Plan generation, with --seq-len as the context, instead of training
    #[arg(long)]
    pub inference: bool,
    /// tightfit, pytorch or mlx [default: tightfit; pytorch if --device is a GPU]
    #[arg(long)]
    pub runtime: Option<Runtime>,
    /// Plan for this device, such as rtx3060-12gb or mac-16gb, instead of this machine
    #[arg(long, value_name = "NAME")]
    pub device: Option<String>,
    /// For pytorch: how many GPUs train together. The plan and --batch-size are for one of them
    #[arg(long, value_name = "N", default_value_t = Job::default().gpus)]
    pub gpus: usize,
    /// What several GPUs share out: ddp (nothing), zero1, zero2, or zero3 or fsdp (everything)
    #[arg(long, default_value_t = Job::default().sharding)]
    pub sharding: Sharding,
    /// For pytorch: leave out the f32 upcast of prepare_model_for_kbit_training
    #[arg(long)]
    pub no_upcast: bool,
    /// For mlx: the bits in a quantized weight; --block-size is the group
    #[arg(long, value_name = "N")]
    pub bits: Option<usize>,
    /// List the devices that --device knows
    #[arg(long)]
    pub list_devices: bool,
    /// List the built-in models, and the families that a config may have
    #[arg(long, conflicts_with = "list_devices")]
    pub list_models: bool,
    #[command(flatten)]
    pub hub: HubOptions,
    #[command(flatten)]
    pub job: JobOptions,
}
