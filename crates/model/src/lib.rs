//! What a model is made of, from its `config.json`, and its weights, in Hugging Face folders.

mod architecture;
mod checkpoint;
mod config;
mod error;
mod family;
mod files;
mod quantized;
mod rope;
mod slots;
mod weights;
mod writer;

pub use architecture::{Architecture, Dimensions, TensorSpec};
pub use checkpoint::Checkpoint;
pub use config::CONFIG_FILE;
pub use error::Error;
pub use files::{INDEX_FILE, WEIGHTS_FILE, shard_names};
pub use quantized::is_bitsandbytes_scheme;
pub use slots::{Layer, LayerSlot, Projection, Slot, Slots};
pub use weights::{Storage, Tensor, Weights};
pub use writer::{COMPANION_FILES, CheckpointWriter};
