#![doc = include_str!("../README.md")]

mod batch;
mod capacity;
mod cpu;
mod decoder;
mod error;
mod generator;
mod gradients;
mod head;
mod layer;
mod layout;
mod memory;
mod objective;
mod ops;
mod pass;
mod sampling;

pub use error::Error;
pub use gradients::Gradients;
pub use sampling::Sampling;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    batch::{Batch, NO_TARGET, Row},
    capacity::{AdapterRoom, Capacity, Footprint},
    cpu::{Cpu, CpuBuffer, OptimizerSettings},
    decoder::Decoder,
    generator::Generator,
    gradients::Adapters,
    layer::Layer,
    objective::{LogProbabilities, NextTokenLoss, Objective},
    ops::{
        Attention, Buffers, Cache, Destination, Dropout, HostParameters, Linear, Lookup, Ops, Rotation, StoreMoments,
        Targets, Train, Update, View,
    },
    pass::{Outputs, Pass},
};
