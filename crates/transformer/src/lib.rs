#![doc = include_str!("../README.md")]

mod batch;
mod capacity;
mod cpu;
mod decoder;
mod embedding;
mod error;
mod generator;
mod gpu_sizes;
mod gradients;
mod head;
mod layer;
mod layout;
mod memory;
mod objective;
mod ops;
mod optimizer;
mod pass;
mod pieces;
mod routing;
mod sampling;
mod sweep;
mod table;

pub use error::Error;
pub use gradients::Gradients;
pub use sampling::Sampling;

pub(crate) use internal::*;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::batch::{Batch, NO_TARGET, Purpose, Row};
    pub use crate::capacity::{AdapterRoom, Capacity, Footprint, Reads};
    pub use crate::cpu::{AdapterStore, Cpu, CpuBuffer, Stash as HostStash};
    pub use crate::decoder::Decoder;
    pub use crate::generator::{Generator, NextToken, OnePrompt, Request, Requests};
    pub use crate::gradients::Adapters;
    pub use crate::layer::Layer;
    pub use crate::objective::{LogProbabilities, NextTokenLoss, Objective};
    pub use crate::ops::{
        AdapterPart, Attention, Buffers, Cache, Convolution, DeltaRule, Destination, Dropout, Head, HostParameters,
        Linear, Lookup, NO_ROW, Operand, Ops, Place, Rotation, RowSource, STATE_STRIP, SequencePlaces, StashBytes,
        StashFormat, Store, StoreMoments, Targets, Train, Update, View,
    };
    pub use crate::optimizer::{Groups, OptimizerSettings, TrainedTensor};
    pub use crate::pass::{Outputs, Pass};
    pub use crate::pieces::pieces;
    pub use crate::sweep::OnProgress;

    /// The sizes that a GPU allocates, which plans need without the GPU's crate.
    pub mod gpu_sizes {
        pub use crate::gpu_sizes::*;
    }
}
