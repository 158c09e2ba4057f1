//! What runs a model on a device.

mod inference;

pub use inference::Inference;
