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
mod shape;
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

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::peft::{PeftEntry, PeftKind, PeftTable, PeftTableKind, PeftWriter};
    pub use crate::saved::STAMP_LEN;
    pub use crate::shape::AdapterShape;
}
