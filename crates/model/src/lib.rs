//! What a model is made of, from its `config.json`, and its weights, in Hugging Face folders and GGUF files.

mod architecture;
mod base;
mod checkpoint;
mod config;
mod error;
mod family;
mod files;
mod gguf;
mod maths;
mod outline;
mod quantized;
mod read_ahead;
mod rope;
mod slots;
mod spec;
mod stream;
mod values;
mod weights;
mod writer;

pub use architecture::{Architecture, Dimensions};
pub use base::{Base, Streamed, TABLE_ROWS, WeightSource};
pub use checkpoint::Checkpoint;
pub use config::CONFIG_FILE;
pub use error::Error;
pub use files::{INDEX_FILE, WEIGHTS_FILE, has_weights, shard_names};
pub use gguf::{GgufAdapter, GgufMetadata, GgufType, GgufWriter};
pub use maths::{Activation, Maths, NormKind};
pub use outline::{LayerShape, Outline};
pub use quantized::is_bitsandbytes_scheme;
pub use rope::Rope;
pub use slots::{Layer, LayerSlot, Projection, Slot, Slots};
pub use spec::TensorSpec;
pub use values::Values;
pub use weights::{Storage, Tensor, Weights};
pub use writer::{COMPANION_FILES, CheckpointWriter};
