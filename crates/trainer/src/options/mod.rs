//! What a user asks of each command.
//!
//! Make a command's options with its `new`, and then set the fields that should differ from the defaults.
//!
//! ```
//! use tightfit_trainer::options::TrainOptions;
//!
//! let mut options = TrainOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct", "tickets.csv", "out");
//! options.settings.epochs = Some(2.0);
//! options.job.resources.budget = Some(2_000_000_000);
//! ```

mod accuracy;
mod base;
mod chat;
mod checks;
pub(crate) mod config_file;
mod data;
mod device;
mod evaluate;
mod export;
pub(crate) mod flags;
mod generate;
mod job;
mod model;
pub(crate) mod named;
mod objective;
mod plan;
mod prompting;
mod quantize;
mod reading;
mod resources;
mod sampling;
pub(crate) mod saved;
mod saving;
mod settings;
#[cfg(test)]
mod tests;
mod train;

pub use accuracy::AccuracyOptions;
pub use base::{BaseOptions, Dtype, QuantOptions};
pub use chat::ChatOptions;
pub use data::DataOptions;
pub use device::Device;
pub use evaluate::EvalOptions;
pub use export::{ExportFormat, ExportOptions};
pub use generate::GenerateOptions;
pub use job::JobOptions;
pub use model::{ModelOptions, RunOptions};
pub use objective::ObjectiveOptions;
pub use plan::PlanOptions;
pub use prompting::PromptingOptions;
pub use quantize::QuantizeOptions;
pub use reading::ReadingOptions;
pub use resources::Resources;
pub use sampling::SamplingOptions;
pub use saving::SavingOptions;
pub use settings::SettingsOptions;
pub use train::TrainOptions;
