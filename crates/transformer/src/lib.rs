//! A decoder's forward and backward passes and generation, written by hand over buffers that are allocated once.

mod batch;
mod buffers;
mod decoder;
mod error;
mod generator;
mod head;
mod layer;
mod ops;
mod parameters;
mod pass;
mod sampling;

pub use batch::{Batch, NO_TARGET};
pub use buffers::{AdapterRoom, Capacity, Footprint};
pub use decoder::Decoder;
pub use error::Error;
pub use generator::Generator;
pub use parameters::{Adapters, Gradients};
pub use sampling::Sampling;
pub use tightfit_model::WeightSource;
