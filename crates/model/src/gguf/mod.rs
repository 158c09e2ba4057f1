//! llama.cpp's files: reading a model from them, and writing models and adapters.

mod adapters;
mod container;
mod conversion;
mod metadata;
mod read;
mod settings;
mod splitters;
mod tensors;
mod types;
mod writer;

pub use adapters::GgufAdapter;
pub use metadata::GgufMetadata;
pub use read::{GgufModel, gguf_parts, is_gguf, read_gguf_header};
pub use splitters::{QWEN_WORDS, QWEN3_5_WORDS, SPLITTERS, Splitter};
pub use types::GgufType;
pub use writer::GgufWriter;
