//! The arguments that name a model and say how it is loaded.

use std::path::PathBuf;

use clap::Args;
use tightfit_trainer::options::{ModelOptions, RunOptions};

use super::base::BaseArgs;
use super::resources::{DeviceArgs, ResourceArgs};

#[derive(Args)]
pub struct HubArgs {
    /// The branch, tag or commit of a Hugging Face id [default: as in training, or main]
    #[arg(long, value_name = "NAME")]
    pub revision: Option<String>,
}

#[derive(Args)]
pub struct ModelArgs {
    /// A Hugging Face id, a model's folder, or the output of a training run
    model: String,
    /// A PEFT adapter's folder. If tightfit trained it, the base is stored as it was in training
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Use the adapter even on other weights than it was trained on
    #[arg(long)]
    allow_other_base: bool,
    #[command(flatten)]
    hub: HubArgs,
}

impl From<ModelArgs> for ModelOptions {
    fn from(args: ModelArgs) -> Self {
        let mut options = Self::default();
        options.model = args.model;
        options.adapter = args.adapter;
        options.allow_other_base = args.allow_other_base;
        options.revision = args.hub.revision;
        options
    }
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    base: BaseArgs,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

impl From<RunArgs> for RunOptions {
    fn from(args: RunArgs) -> Self {
        let mut options = Self::default();
        options.base = args.base.into();
        options.device = args.device.device;
        options.resources = args.resources.into();
        options
    }
}
