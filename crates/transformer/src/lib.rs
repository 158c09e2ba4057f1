#![doc = include_str!("../README.md")]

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

pub use error::Error;
pub use parameters::Gradients;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    batch::{Batch, NO_TARGET},
    buffers::{AdapterRoom, Capacity, Footprint},
    decoder::Decoder,
    generator::{Generation, Generator},
    parameters::Adapters,
    sampling::Sampling,
    tightfit_model::WeightSource,
};
