#![doc = include_str!("../README.md")]

mod atomic;
mod error;
mod header;
mod json;
mod reader;
mod scatter;
mod writer;

pub use error::Error;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    atomic::AtomicFile,
    header::{Dtype, Header, TensorInfo},
    json::{read_json, write_json},
    reader::{TensorFile, read_exact_at},
    scatter::TensorFileWriter,
    writer::TensorWriter,
};
