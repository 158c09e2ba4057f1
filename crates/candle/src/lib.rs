#![doc = include_str!("../README.md")]

mod linear;
mod optimizer;
mod packed;
mod saving;

use candle_core::{Device, Result, bail};

pub use linear::{LoraConfig, QloraLinear};
pub use optimizer::AdamW4bit;
pub use packed::{PackedLinear, pack};
pub use saving::save_adapter;
pub use {candle_core, candle_nn, tightfit_optim4bit as optim4bit, tightfit_quant_core as quant};

fn require_cpu(what: &str, device: &Device) -> Result<()> {
    match device {
        Device::Cpu => Ok(()),
        Device::Cuda(_) | Device::Metal(_) => {
            let kind = if device.is_cuda() { "CUDA" } else { "Metal" };
            bail!("{what} is on a {kind} device, and tightfit runs on the CPU only. Move it with `to_device`")
        }
    }
}

fn failure(error: impl std::fmt::Display) -> candle_core::Error {
    candle_core::Error::Msg(error.to_string())
}
