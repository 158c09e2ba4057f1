//! What a model is made of, from its `config.json`, and its weights, from a Hugging Face folder.

mod architecture;
mod checkpoint;
mod config;
mod error;
mod family;
mod rope;
mod slots;
mod weights;

pub use architecture::{Architecture, Dimensions, TensorSpec};
pub use checkpoint::{Checkpoint, INDEX_FILE, WEIGHTS_FILE, shard_names};
pub use config::CONFIG_FILE;
pub use error::Error;
pub use slots::{Layer, LayerSlot, Projection, Slot, Slots};
pub use weights::{Storage, Tensor, Weights};
