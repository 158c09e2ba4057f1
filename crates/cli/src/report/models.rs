//! Several models' evaluations, side by side.

use tightfit_trainer::internal::{count, counted};
use tightfit_trainer::{Accuracy, Compared, Comparison};

use super::accuracy::{interval, row_text};
use super::percent;
use super::preferences::reward;
use super::table::aligned;

pub fn models_text(comparison: &Comparison) -> String {
    let models = &comparison.models;
    let first = &models[0];
    let mut lines = aligned(&figures(models));
    if let Some(reason) = &first.outcome.no_accuracy_reason {
        lines.push(format!("Accuracy is not measured, as {reason}"));
    }
    for other in &models[1..] {
        for (verb, rows, shown, mistaken) in
            [("won", &other.won, &other.won_rows, first), ("lost", &other.lost, &other.lost_rows, other)]
        {
            if shown.is_empty() {
                continue;
            }
            let which = if shown.len() < rows.len() { format!(" in the first {}", shown.len()) } else { String::new() };
            let count = counted(rows.len(), "row");
            lines.push(format!(
                "\nAgainst {}, {} {verb} {count}. What {} got wrong{which}:",
                first.model, other.model, mistaken.model
            ));
            lines.extend(shown.iter().map(row_text));
        }
    }
    lines.join("\n")
}

/// A row for each figure that any model has, with a column for each model.
fn figures(models: &[Compared]) -> Vec<Vec<String>> {
    let mut rows = Vec::new();
    let mut add = |name: &str, figure: &dyn Fn(&Compared) -> Option<String>| {
        if models.iter().any(|model| figure(model).is_some()) {
            rows.push(
                [name.into()].into_iter().chain(models.iter().map(|model| figure(model).unwrap_or_default())).collect(),
            );
        }
    };
    fn accuracy(model: &Compared) -> Option<&Accuracy> {
        model.outcome.accuracy.as_ref()
    }
    add("", &|model| Some(model.model.clone()));
    add("Rows", &|model| Some(count(model.outcome.rows)));
    let objective = models[0].outcome.objective;
    let loss = if objective.is_supervised() { "Loss".into() } else { format!("Loss by {objective}") };
    add(&loss, &|model| Some(format!("{:.4}", model.outcome.loss)));
    add("Pairs ranked right", &|model| model.outcome.preferences?.preference_accuracy.map(percent));
    add("Margin", &|model| model.outcome.preferences?.margin.map(reward));
    add("Exact match", &|model| Some(percent(accuracy(model)?.exact_match)));
    add("  95% interval", &|model| accuracy(model)?.interval.map(interval));
    add("Answers that stop", &|model| accuracy(model)?.stopped.map(percent));
    add("Macro-F1", &|model| Some(format!("{:.3}", accuracy(model)?.labels.as_ref()?.macro_f1?)));
    add("Valid JSON", &|model| Some(percent(accuracy(model)?.json.as_ref()?.valid_json)));
    for field in accuracy(&models[0])
        .and_then(|first| first.json.as_ref())
        .into_iter()
        .flat_map(|json| json.field_accuracy.keys())
    {
        add(&format!("Field {field:?} right"), &|model| {
            Some(percent(*accuracy(model)?.json.as_ref()?.field_accuracy.get(field)?))
        });
    }
    let has_changes = |model: &Compared| accuracy(model).is_some() && !std::ptr::eq(model, &models[0]);
    add("Rows won", &|model| has_changes(model).then(|| count(model.won.len())));
    add("Rows lost", &|model| has_changes(model).then(|| count(model.lost.len())));
    rows
}
