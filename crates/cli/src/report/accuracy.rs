//! Exact match, how labels and fields fared, and the rows that were wrong.

use std::collections::BTreeSet;

use tightfit_trainer::internal::{count, counted};
use tightfit_trainer::{Accuracy, FinishReason, LabelAccuracy, Prediction};

use super::table::aligned;
use super::{add_figures, percent};

/// The confusions of more labels than this are listed, as their table would be too wide.
const MOST_LABELS_IN_A_TABLE: usize = 8;
const MOST_CONFUSIONS_LISTED: usize = 10;
/// A longer prompt or answer is shown without its middle.
const MOST_LETTERS: usize = 160;
const MOST_LETTERS_OF_A_LABEL: usize = 24;

pub(super) fn interval([low, high]: [f64; 2]) -> String {
    format!("{} to {}", percent(low), percent(high))
}

/// `results` are of the same rows, each with when it was measured, such as " before".
pub fn accuracy_text(results: &[(&str, &Accuracy)]) -> String {
    let (_, last) = results[results.len() - 1];
    let mut lines = Vec::new();
    add_figures(&mut lines, &format!("Exact match on {}", counted(last.rows, "row")), results, |result| {
        Some(percent(result.exact_match))
    });
    add_figures(&mut lines, "  95% interval", results, |result| result.interval.map(interval));
    add_figures(&mut lines, "  Answers that stop", results, |result| result.stopped.map(percent));

    add_figures(&mut lines, "  Valid JSON", results, |result| Some(percent(result.json.as_ref()?.valid_json)));
    for field in last.json.iter().flat_map(|json| json.field_accuracy.keys()) {
        add_figures(&mut lines, &format!("  Field {field:?} right"), results, |result| {
            Some(percent(*result.json.as_ref()?.field_accuracy.get(field)?))
        });
    }

    if let Some(labels) = &last.labels {
        lines.push(format!("  Always giving the commonest label would score {}", percent(labels.majority_baseline)));
        add_figures(&mut lines, "  Answers that are no label", results, |result| {
            Some(count(result.labels.as_ref()?.invalid_answers))
        });
        add_figures(&mut lines, "  Macro-F1", results, |result| {
            Some(format!("{:.3}", result.labels.as_ref()?.macro_f1?))
        });
        for label in labels.recall.keys() {
            add_figures(&mut lines, &format!("  Recall of {label:?}"), results, |result| {
                Some(percent(*result.labels.as_ref()?.recall.get(label)?))
            });
        }
        let confusions = if labels.confusion.len() <= MOST_LABELS_IN_A_TABLE {
            confusion_table(labels)
        } else {
            commonest_confusions(labels)
        };
        lines.extend(confusions.iter().map(|line| format!("  {line}")));
    }
    lines.join("\n")
}

fn confusion_table(labels: &LabelAccuracy) -> Vec<String> {
    let given: BTreeSet<&String> = labels.confusion.values().flat_map(|given| given.keys()).collect();
    let mut columns = Vec::from_iter(labels.confusion.keys());
    columns.extend(given.into_iter().filter(|label| !labels.confusion.contains_key(*label)));
    let name = |label: &String| on_one_line(label, MOST_LETTERS_OF_A_LABEL);

    let mut rows =
        vec![Vec::from_iter(["expected \\ given".into()].into_iter().chain(columns.iter().copied().map(name)))];
    for (expected, given) in &labels.confusion {
        let cells = columns.iter().map(|&label| count(given.get(label).copied().unwrap_or(0)));
        rows.push([name(expected)].into_iter().chain(cells).collect());
    }
    aligned(&rows)
}

fn commonest_confusions(labels: &LabelAccuracy) -> Vec<String> {
    let mut confusions = Vec::new();
    for (expected, given) in &labels.confusion {
        confusions
            .extend(given.iter().filter(|(label, _)| *label != expected).map(|(label, &rows)| (rows, expected, label)));
    }
    confusions.sort_by_key(|&(rows, ..)| std::cmp::Reverse(rows));
    confusions.truncate(MOST_CONFUSIONS_LISTED);
    confusions
        .into_iter()
        .map(|(rows, expected, given)| format!("{expected:?} was taken for {given:?} in {}", counted(rows, "row")))
        .collect()
}

/// The `first` wrong rows of those that gave `accuracy`, if there are any.
pub fn wrong_rows_text(first: &[Prediction], accuracy: &Accuracy) -> Option<String> {
    let wrong = ((1.0 - accuracy.exact_match) * accuracy.rows as f64).round() as usize;
    let heading = if first.len() < wrong {
        format!("The first {} of {}:", first.len(), counted(wrong, "wrong row"))
    } else {
        "Wrong:".into()
    };
    (!first.is_empty()).then(|| Vec::from_iter([heading].into_iter().chain(first.iter().map(row_text))).join("\n"))
}

/// A row's prompt and its two answers, on three lines.
pub(super) fn row_text(row: &Prediction) -> String {
    let shown = |text: &str| on_one_line(text, MOST_LETTERS);
    let mut given = match &row.full_prediction {
        Some(whole) if row.prediction.is_empty() => format!("nothing that the pattern finds, in: {}", shown(whole)),
        _ => shown(&row.prediction),
    };
    if row.finish_reason == FinishReason::Length {
        given += " (did not stop)";
    }
    format!("  Row {}: {}\n    expected  {}\n    given     {given}", row.row, shown(&row.prompt), shown(&row.expected))
}

fn on_one_line(text: &str, most_letters: usize) -> String {
    let letters = Vec::from_iter(text.replace('\n', "\\n").replace('\t', "\\t").chars());
    if letters.len() <= most_letters {
        return String::from_iter(letters);
    }
    let half = most_letters / 2;
    letters[..half].iter().chain(&['…']).chain(&letters[letters.len() - half..]).collect()
}
