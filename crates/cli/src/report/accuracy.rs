//! Exact match, and how labels fared.

use tightfit_trainer::internal::{count, counted};
use tightfit_trainer::{Accuracy, LabelAccuracy};

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

/// `results` are of the same rows, each with when it was measured, such as " before".
pub fn accuracy_text(results: &[(&str, &Accuracy)]) -> String {
    let (_, first) = results[0];
    let exact_matches: Vec<_> =
        results.iter().map(|(when, result)| format!("{}{when}", percent(result.exact_match))).collect();
    let mut lines = vec![format!("Exact match on {}: {}", counted(first.rows, "row"), exact_matches.join(", "))];

    if let Some(labels) = &first.labels {
        lines.push(format!("  Always giving the commonest label would score {}", percent(labels.majority_baseline)));
        let invalid = label_figures(results, |labels| count(labels.invalid_answers));
        lines.push(format!("  Answers that are no label: {invalid}"));
        for label in labels.recall.keys() {
            let recall = label_figures(results, |labels| percent(labels.recall[label]));
            lines.push(format!("  Recall of {label:?}: {recall}"));
        }
    }
    lines.join("\n")
}

/// One figure of each result, as in "3 before, 0 after".
fn label_figures(results: &[(&str, &Accuracy)], figure: impl Fn(&LabelAccuracy) -> String) -> String {
    let mut figures = Vec::new();
    for (when, result) in results {
        if let Some(labels) = &result.labels {
            figures.push(format!("{}{when}", figure(labels)));
        }
    }
    figures.join(", ")
}
