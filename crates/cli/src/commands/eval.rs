//! `tightfit eval`.

use anyhow::Result;
use tightfit_trainer::EvalOutcome;
use tightfit_trainer::internal::counted;
use tightfit_trainer::options::EvalOptions;

use super::Console;
use crate::report;

pub fn run(options: &EvalOptions, console: &Console<'_>) -> Result<()> {
    let outcome = console.runner().evaluate(options)?;
    console.print(&outcome, summary)
}

fn summary(outcome: &EvalOutcome) -> String {
    let targets = counted(outcome.target_tokens, "target token");
    let mut lines = vec![format!("Loss {:.4}, perplexity {:.2}, over {targets}", outcome.loss, outcome.perplexity)];
    if let Some(reason) = &outcome.no_accuracy_reason {
        lines.push(format!("Accuracy is not measured, as {reason}"));
    }
    if let Some(accuracy) = &outcome.accuracy {
        lines.push(report::accuracy_text(&[("", accuracy)]));
    }
    lines.join("\n")
}
