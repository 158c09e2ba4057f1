#![doc = include_str!("../README.md")]

mod cpu;
mod linear;
mod optimizer;
mod packed;
mod record;
mod saving;

pub use linear::{LoraConfig, QloraLinear};
pub use optimizer::AdamW4bit;
pub use packed::{PackedLinear, pack};
pub use saving::save_adapter;
pub use {candle_core, candle_nn, tightfit_optim4bit as optim4bit, tightfit_quant_core as quant};

/// Turns another crate's error into candle's, which is the one that modules and optimizers must return.
fn candle_error(error: impl std::fmt::Display) -> candle_core::Error {
    candle_core::Error::Msg(error.to_string())
}
