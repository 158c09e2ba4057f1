//! From a data file to a trained adapter or model: tokenizing, the training loop and evaluation. It also quantizes models.
//!
//! Everything runs in the caller's rayon pool, and nothing is printed.

mod adapters;
mod calibration;
mod data;
mod error;
mod evaluation;
mod order;
mod parameters;
mod quantize;
mod record;
mod settings;
mod text;
mod trainer;

pub use adapters::load_adapters;
pub use data::{DataReport, Dataset};
pub use error::Error;
pub use evaluation::{Evaluation, evaluate};
pub use order::Curriculum;
pub use quantize::{QuantizedTensor, quantize};
pub use record::Record;
pub use settings::{Length, Schedule, Settings};
pub use text::{TEXT_FILES, Tokenizer};
pub use trainer::{Step, Trainer};
