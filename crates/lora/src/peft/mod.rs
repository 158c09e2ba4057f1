//! PEFT's adapter folders.

mod config;
mod experts;
mod pattern;
mod read;
mod tables;
mod write;

pub use read::{PeftAdapter, PeftModule};
pub use tables::{PeftTable, PeftTableKind};
pub use write::{PeftEntry, PeftKind, PeftWriter, save_peft};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A tensor's key is this prefix, its layer's path, and one of the suffixes below.
const PREFIX: &str = "base_model.model.";
const A_SUFFIX: &str = ".lora_A.weight";
const B_SUFFIX: &str = ".lora_B.weight";
const MAGNITUDES_SUFFIX: &str = ".lora_magnitude_vector";
/// An embedding is looked up and not multiplied, so these hold the transposes of `B` and of `A`, in that order.
const EMBEDDING_SUFFIXES: [&str; 2] = [".lora_embedding_A", ".lora_embedding_B"];
const ROWS_SUFFIX: &str = ".token_adapter.trainable_tokens_delta";
const WHOLE_SUFFIX: &str = ".weight";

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

    /// The keys of an embedding's tensors, which are stored transposed.
    fn of_embedding(module: &str) -> Self {
        let [b, a] = EMBEDDING_SUFFIXES.map(|suffix| format!("{PREFIX}{module}{suffix}"));
        Self { a, b, ..Self::new(module) }
    }
}
