//! Plans and accuracy, as text.

mod accuracy;
mod comparisons;
mod forecast;
mod largest_models;
mod plan;

pub use accuracy::accuracy_text;
pub use comparisons::comparisons_text;
pub use forecast::forecast_text;
pub use largest_models::largest_models_text;
pub use plan::{plan_text, training_plan_text};

/// What a run's evaluation loss is called.
pub fn loss_name(is_on_training_rows: bool) -> &'static str {
    if is_on_training_rows { "Loss on training rows" } else { "Evaluation loss" }
}
