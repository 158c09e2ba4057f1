#![doc = include_str!("../README.md")]

mod atomic;
mod error;
mod file_writer;
mod header;
mod json;
mod reader;
mod stream_writer;
mod temporary;
mod watched;

pub use error::Error;

pub(crate) use internal::*;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::atomic::AtomicFile;
    pub use crate::file_writer::TensorFileWriter;
    pub use crate::header::{Dtype, Header, TensorInfo};
    pub use crate::json::{read_json, write_json};
    pub use crate::reader::TensorFile;
    pub use crate::stream_writer::TensorWriter;
    pub use crate::temporary::TemporaryFile;
    pub use crate::watched::{WatchedFile, read_exact_at};
}
