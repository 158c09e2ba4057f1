//! The arguments that say how much of the machine a command may use.

use clap::Args;
use tightfit_planner::{Precision, Streaming};
use tightfit_trainer::internal::parse_size;
use tightfit_trainer::options::{Device, Resources};

#[derive(Args)]
pub struct ThreadArgs {
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    threads: Option<u16>,
}

impl ThreadArgs {
    pub fn count(&self) -> Option<usize> {
        self.threads.map(usize::from)
    }
}

#[derive(Args)]
pub struct DeviceArgs {
    /// Where it runs: cpu, gpu, auto (a real GPU if the job fits there), or a number from tightfit devices
    #[arg(long, default_value_t)]
    pub device: Device,
}

#[derive(Args)]
pub struct ResourceArgs {
    /// The most memory for the whole process, such as 4GB or 4GiB [default: what this machine has free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    budget: Option<usize>,
    /// The most memory on the GPU [default: what it has free]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    gpu_budget: Option<usize>,
    /// Leave frozen weights on disk until they are needed: auto (if the memory requires it), on or off
    #[arg(long, value_name = "WHEN", default_value_t = Resources::default().streaming, num_args = 0..=1, default_missing_value = "on")]
    streaming: Streaming,
    #[command(flatten)]
    threads: ThreadArgs,
    /// The arithmetic of the large products: auto (the fastest that is proven on this kind of device) or f32; bf16 or
    /// int8 on the CPU; f16 on a GPU [default: auto; f32 in eval]
    #[arg(long)]
    precision: Option<Precision>,
}

impl From<ResourceArgs> for Resources {
    fn from(args: ResourceArgs) -> Self {
        let mut options = Self::default();
        options.budget = args.budget;
        options.gpu_budget = args.gpu_budget;
        options.streaming = args.streaming;
        options.precision = args.precision;
        options.threads = args.threads.count();
        options
    }
}
