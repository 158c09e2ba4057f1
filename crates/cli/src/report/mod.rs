//! Plans and evaluations, as text.

mod accuracy;
mod comparisons;
mod forecast;
mod largest_models;
mod models;
mod plan;
mod preferences;
mod table;

pub use accuracy::{accuracy_text, wrong_rows_text};
pub use comparisons::comparisons_text;
pub use forecast::forecast_text;
pub use largest_models::largest_models_text;
pub use models::models_text;
pub use plan::{plan_text, training_plan_text};
pub use preferences::{preferences_line, preferences_text};

/// What a run's evaluation loss is called.
pub fn loss_name(is_on_training_rows: bool) -> &'static str {
    if is_on_training_rows { "Loss on training rows" } else { "Evaluation loss" }
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// Adds a line with one figure of each result that has it, as in "name: 3 before, 0 after". Each result comes with when it was
/// measured.
fn add_figures<T>(lines: &mut Vec<String>, name: &str, results: &[(&str, &T)], figure: impl Fn(&T) -> Option<String>) {
    let figures = Vec::from_iter(results.iter().filter_map(|(when, result)| Some(figure(result)? + when)));
    if !figures.is_empty() {
        lines.push(format!("{name}: {}", figures.join(", ")));
    }
}
