#![doc = include_str!("../README.md")]

mod atomic;
mod error;
mod file_writer;
mod header;
mod json;
mod reader;
mod stream_writer;

pub use error::Error;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub use {
    atomic::AtomicFile,
    file_writer::TensorFileWriter,
    header::{Dtype, Header, TensorInfo},
    json::{read_json, write_json},
    reader::{TensorFile, read_exact_at},
    stream_writer::TensorWriter,
};
