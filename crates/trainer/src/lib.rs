#![doc = include_str!("../README.md")]

mod accuracy;
mod adapters;
mod calibration;
mod checksum;
mod data;
mod engine;
mod error;
mod evaluation;
mod export;
mod gpu;
mod held_out;
pub mod options;
mod order;
mod output;
mod parameters;
mod paths;
mod peers;
mod preference;
mod quantize;
mod record;
mod runner;
mod saved_run;
mod seal;
mod settings;
mod shell;
mod stop_signal;
mod stopping;
mod text;
mod trainer;
mod units;

pub use accuracy::{Accuracy, AccuracyTest, JsonAccuracy, LabelAccuracy, NoAccuracy, Prediction};
pub use adapters::adopt_adapters;
pub use data::{BadRow, DataFiles, DataReport, Dataset, Fields, Reading};
pub use error::{Error, ErrorKind, Place};
pub use evaluation::Evaluation;
pub use gpu::{GpuInfo, GpuWork};
pub use order::Curriculum;
pub use output::BaseModel;
pub use peers::Peers;
pub use preference::{PreferenceSettings, Preferences, Reference};
pub use quantize::{QuantizeFootprint, QuantizedTensor, quantize};
pub use record::Record;
pub use runner::{
    Activity, AdapterBase, Answer, ChatOutcome, Compared, Comparison, DataOutcome, DataRepository, DryRun, EvalOutcome,
    Event, ExportOutcome, FinishReason, Forecast, GenerateOutcome, Generated, Hub, KnownModel, LargestModels,
    LengthBin, Metrics, ModelPlan, PlanOutcome, PromptStyle, QuantizeOutcome, QuantizePlan, QuantizedLayout,
    RefusedPlan, Repository, Runner, Span, StepProgress, TensorReport, TrainOutcome, TrainingPlan, Turn,
};
pub use saved_run::SavedRun;
pub use settings::{Length, Schedule, Settings};
pub use stop_signal::StopSignal;
pub use text::{Prompting, SpecialTokens, Tokenizer, Vocabulary};
pub use tightfit_transformer::Gradients;
pub use trainer::{Step, Trainer};
pub use {tightfit_model as model, tightfit_planner as planner};

pub(crate) use internal::*;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::adapters::{load_adapters, stored_table_changes};
    pub use crate::data::Prompt;
    pub use crate::engine::Inference;
    pub use crate::export::{FineTuned, GgufText};
    pub use crate::held_out::HeldOutRows;
    pub use crate::options::config_file::ConfigFile;
    pub use crate::options::named::{
        Choice, NamedOptions, SettingValue, our_name_for, parse_grouping, parse_pattern, parse_share_or_rows,
        parse_size, parse_template_option,
    };
    pub use crate::runner::resident_bytes;
    pub use crate::shell::{drives_terminal, shell_word};
    pub use crate::units::{bytes, count, counted};
}
