#![doc = include_str!("../README.md")]

mod architecture;
mod base;
mod checkpoint;
mod companions;
mod config;
mod dimensions;
mod error;
mod family;
mod fingerprint;
mod gguf;
mod layer_spec;
mod maths;
mod outline;
mod progress;
mod quantized;
mod rope;
mod slots;
mod source;
mod spec;
mod stream;
mod tables;
mod weights;
mod writer;

pub use architecture::Architecture;
pub use base::Streamed;
pub use checkpoint::Checkpoint;
pub use dimensions::Dimensions;
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use outline::Outline;

pub(crate) use internal::*;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::base::{Base, TABLE_ROWS, WeightSource};
    pub use crate::companions::{COMPANION_FILES, Companions};
    pub use crate::config::CONFIG_FILE;
    pub use crate::dimensions::{
        DeltaSizes, ExpertSizes, LARGEST_DELTA_HEAD, LayerSet, LayerVariety, MOST_TAPS, Recurrence,
    };
    pub use crate::gguf::{
        GgufAdapter, GgufMetadata, GgufModel, GgufType, GgufWriter, QWEN_WORDS, QWEN3_5_WORDS, SPLITTERS, Splitter,
        gguf_parts, is_gguf, read_gguf_header,
    };
    pub use crate::layer_spec::{
        AttentionSpec, ConvolutionSpec, DeltaNetSpec, DeltaRuleSpec, ExpertsSpec, FeedForward, HeadNorms, KeySharing,
        LayerInputSpec, LayerInputsSpec, LayerSpec, LinearSpec, Mixer, MlpInputs, MlpSpec, NormSpec, Norms, OutputGate,
        QkvSpec, ShortConvolutionSpec,
    };
    pub use crate::maths::{Activation, Maths, NormKind};
    pub use crate::outline::LayerShape;
    pub use crate::progress::{ReadingProgress, ReadingStage};
    pub use crate::quantized::{SchemeWriter, is_bitsandbytes_scheme};
    pub use crate::rope::Rope;
    pub use crate::slots::{Layer, LayerSlot, Projection, Slot, Slots};
    pub use crate::source::{
        ByteLayout, INDEX_FILE, StoredTensor, TensorSource, Values, WEIGHTS_FILE, has_weights, shard_names,
    };
    pub use crate::spec::TensorSpec;
    pub use crate::tables::{HEAD_MODULE, SavedTable, TableAdapter, TableChanges};
    pub use crate::weights::{Storage, Tensor, Weights};
    pub use crate::writer::CheckpointWriter;
}
