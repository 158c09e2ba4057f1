//! PEFT's adapter folders.

mod config;
mod pattern;
mod read;
mod write;

pub use read::{PeftAdapter, PeftModule};
pub use write::{PeftWriter, save_peft};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A tensor's key is this prefix, its layer's path, and one of the suffixes below.
const PREFIX: &str = "base_model.model.";
const A_SUFFIX: &str = ".lora_A.weight";
const B_SUFFIX: &str = ".lora_B.weight";
const MAGNITUDES_SUFFIX: &str = ".lora_magnitude_vector";

/// The keys of one layer's tensors in the weights file.
struct TensorKeys {
    a: String,
    b: String,
    magnitudes: String,
}

impl TensorKeys {
    fn new(module: &str) -> Self {
        let key = |suffix| format!("{PREFIX}{module}{suffix}");
        Self { a: key(A_SUFFIX), b: key(B_SUFFIX), magnitudes: key(MAGNITUDES_SUFFIX) }
    }
}
