//! Exact match, and how labels fared.

use tightfit_trainer::{Accuracy, LabelAccuracy};

use crate::terminal::{count, counted};

/// `results` are of one accuracy test, each with when it was taken, such as " before".
pub fn accuracy_text(results: &[(&str, &Accuracy)]) -> String {
    let percent = |share: f64| format!("{:.1}%", 100.0 * share);
    let each = |value: &dyn Fn(&Accuracy) -> Option<String>| {
        let values = results.iter().filter_map(|(when, result)| Some(format!("{}{when}", value(result)?)));
        values.collect::<Vec<_>>().join(", ")
    };
    let of_labels = |value: &dyn Fn(&LabelAccuracy) -> String| each(&|result| result.labels.as_ref().map(value));
    let (first, exact) = (results[0].1, each(&|result| Some(percent(result.exact_match))));
    let mut lines = vec![format!("Exact match on {}: {exact}", counted(first.rows, "row"))];
    if let Some(labels) = &first.labels {
        lines.push(format!("  Always giving the commonest label would score {}", percent(labels.majority_baseline)));
        lines.push(format!("  Answers that are no label: {}", of_labels(&|labels| count(labels.invalid_answers))));
        let recall =
            |label: &String| format!("  Recall of {label:?}: {}", of_labels(&|labels| percent(labels.recall[label])));
        lines.extend(labels.recall.keys().map(recall));
    }
    lines.join("\n")
}
