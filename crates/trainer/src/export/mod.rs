//! Writes a fine-tuned model in the formats of other tools.
//!
//! [`merged`] writes the base with its adapters merged in, as a Hugging Face folder or as GGUF. [`gguf`] has what else
//! llama.cpp needs, and [`modelfile`] what Ollama needs.

mod gguf;
mod merged;
mod modelfile;

pub use gguf::{GgufText, write_gguf_adapter};
pub use merged::FineTuned;
