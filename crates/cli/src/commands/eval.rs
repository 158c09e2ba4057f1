//! `tightfit eval`.

use anyhow::Result;
use tightfit_trainer::EvalOutcome;
use tightfit_trainer::internal::counted;
use tightfit_trainer::options::EvalOptions;

use super::Console;
use crate::report;

pub fn run(options: &EvalOptions, console: &Console<'_>) -> Result<()> {
    if !options.others.is_empty() {
        return console.print(&console.runner().compare(options)?, report::models_text);
    }
    console.print(&console.runner().evaluate(options)?, summary)
}

fn summary(outcome: &EvalOutcome) -> String {
    let EvalOutcome { loss, perplexity, objective, .. } = outcome;
    let mut lines = vec![match &outcome.preferences {
        Some(preferences) => {
            format!(
                "Loss {loss:.4} by {objective}, over {}\n{}",
                counted(outcome.rows, "row"),
                report::preferences_text(&[("", preferences)])
            )
        }
        None => format!(
            "Loss {loss:.4}, perplexity {perplexity:.2}, over {}",
            counted(outcome.target_tokens, "target token")
        ),
    }];
    if let Some(reason) = &outcome.no_accuracy_reason {
        lines.push(format!("Accuracy is not measured, as {reason}"));
    }
    if let Some(accuracy) = &outcome.accuracy {
        lines.push(report::accuracy_text(&[("", accuracy)]));
        lines.extend(report::wrong_rows_text(&outcome.wrong_rows, accuracy));
    }
    lines.join("\n")
}
