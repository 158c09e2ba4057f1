//! A decoder's forward and backward passes, written by hand over buffers that are allocated once.

mod batch;
mod buffers;
mod decoder;
mod error;
mod head;
mod layer;
mod ops;
mod parameters;
mod pass;

pub use batch::{Batch, NO_TARGET};
pub use buffers::{AdapterRoom, Capacity, Footprint};
pub use decoder::Decoder;
pub use error::Error;
pub use parameters::{Adapters, Gradients};
pub use tightfit_model::WeightSource;
