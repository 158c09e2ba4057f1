#![doc = include_str!("../README.md")]

mod adapter;
mod dora;
mod error;
mod linear;
mod peft;

pub use adapter::{Adapter, Gradients};
pub use error::Error;
pub use linear::LoraLinear;
pub use peft::{PeftAdapter, PeftModule, save_peft};
pub use tightfit_quant_core::{self as quant, half, ndarray};
