//! Preference tuning: learning from answers that are ranked, and not only given.
//!
//! [`passes`] runs rows through the model, [`scoring`] collects a [`Score`] for each, and [`loss`] turns those into a loss and
//! into the weight of each answer in the backward pass. The reference model is only ever a table of scores.

mod loss;
mod passes;
mod scoring;
mod settings;

pub(crate) use loss::Loss;
pub use loss::Preferences;
pub(crate) use passes::Passes;
pub(crate) use scoring::Score;
pub use settings::{PreferenceSettings, Reference};
