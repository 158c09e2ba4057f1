#![doc = include_str!("../README.md")]

mod architecture;
mod base;
mod checkpoint;
mod companions;
mod config;
mod error;
mod family;
mod fingerprint;
mod gguf;
mod layer_spec;
mod maths;
mod outline;
mod quantized;
mod rope;
mod slots;
mod source;
mod spec;
mod stream;
mod weights;
mod writer;

pub use architecture::{Architecture, Dimensions};
pub use base::Streamed;
pub use checkpoint::Checkpoint;
pub use error::Error;
pub use fingerprint::Fingerprint;
pub use outline::Outline;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    base::{Base, TABLE_ROWS, WeightSource},
    companions::{COMPANION_FILES, Companions},
    config::CONFIG_FILE,
    gguf::{GgufAdapter, GgufMetadata, GgufType, GgufWriter},
    layer_spec::{
        AttentionSpec, FeedForward, HeadNorms, LayerSpec, LinearSpec, Mixer, MlpSpec, NormSpec, Norms, QkvSpec,
    },
    maths::{Activation, Maths, NormKind},
    outline::LayerShape,
    quantized::is_bitsandbytes_scheme,
    rope::Rope,
    slots::{Layer, LayerSlot, Projection, Slot, Slots},
    source::{ByteLayout, INDEX_FILE, StoredTensor, TensorSource, Values, WEIGHTS_FILE, has_weights, shard_names},
    spec::TensorSpec,
    weights::{Storage, Tensor, Weights},
    writer::CheckpointWriter,
};
