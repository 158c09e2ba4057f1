//! From a data file to a trained adapter or model: tokenizing, the training loop and evaluation. It also quantizes
//! and exports models.
//!
//! Everything runs in the caller's rayon pool, and nothing is printed.

mod accuracy;
mod adapters;
mod calibration;
mod data;
mod error;
mod evaluation;
mod export;
mod order;
mod parameters;
mod quantize;
mod record;
mod saved_run;
mod settings;
mod text;
mod trainer;

pub use accuracy::{Accuracy, LabelAccuracy, Quiz};
pub use adapters::{adopt_adapters, load_adapters, prepare_for_generation};
pub use data::{DataReport, Dataset, Fields, Prompt, Reading};
pub use error::{Error, Place};
pub use evaluation::{Evaluation, evaluate};
pub use export::{FineTuned, GgufText, write_gguf_adapter};
pub use order::Curriculum;
pub use quantize::{QuantizedTensor, quantize};
pub use record::Record;
pub use saved_run::SavedRun;
pub use settings::{Length, Schedule, Settings};
pub use text::{TEXT_FILES, Tokenizer, Vocabulary};
pub use trainer::{Step, Trainer};
