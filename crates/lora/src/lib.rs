#![doc = include_str!("../README.md")]

mod adapter;
mod dora;
mod dropout;
mod error;
mod linear;
mod loftq;
mod merge;
mod parameters;
mod peft;
mod saved;
mod view;

pub use adapter::{Adapter, Gradients};
pub use dropout::DropoutLinear;
pub use error::Error;
pub use linear::LoraLinear;
pub use merge::Merged;
pub use parameters::{LayerParameters, NamedTensor};
pub use peft::{PeftAdapter, PeftModule, save_peft};
pub use tightfit_quant_core::{self as quant, half, ndarray};
pub use view::{AdapterView, GradientsMut};

// For the decoder, which sizes its memory before it has the adapters.
#[doc(hidden)]
pub use saved::STAMP_LEN;
