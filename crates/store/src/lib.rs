//! Safetensors files, read and written a slice at a time so that no whole tensor need be in memory, and atomic writes.
//!
//! Files are read, not mapped: mapped pages would count against the process's memory.

mod atomic;
mod error;
mod header;
mod reader;
mod scatter;
mod writer;

pub use atomic::{AtomicFile, read_json, write_json};
pub use error::Error;
pub use header::{Dtype, Header, TensorInfo};
pub use reader::TensorFile;
#[doc(hidden)]
pub use reader::read_exact_at;
pub use scatter::TensorFileWriter;
pub use writer::TensorWriter;
