//! `tightfit data`.

use anyhow::Result;
use tightfit_trainer::internal::{count, counted};
use tightfit_trainer::options::DataOptions;
use tightfit_trainer::{DataOutcome, Span};

use super::Console;
use crate::terminal::drives_terminal;

/// The length of the histogram's longest bar, in characters.
const BAR_WIDTH: usize = 40;

pub fn run(options: &DataOptions, console: &Console<'_>) -> Result<()> {
    let outcome = console.runner().inspect_data(options)?;
    console.print(&outcome, summary)
}

fn summary(outcome: &DataOutcome) -> String {
    let mut lines = Vec::new();
    for (index, spans) in outcome.samples.iter().enumerate() {
        let rejected = outcome.rejected_samples.get(index);
        let kind = match outcome.sample_labels.get(index) {
            Some(true) => ", a good answer",
            Some(false) => ", a bad answer",
            None if rejected.is_some() => ", the chosen side",
            None => "",
        };
        let number = index + 1;
        lines.push(format!("Row {number}{kind}, with what is trained in ⟦ ⟧:\n{}\n", row_text(spans)));
        lines.extend(rejected.map(|spans| format!("Row {number}, the rejected side:\n{}\n", row_text(spans))));
    }

    lines.push("Tokens      Rows".into());
    let most_rows = outcome.histogram.iter().map(|bin| bin.rows).max().unwrap_or(1);
    for bin in &outcome.histogram {
        let bar = "█".repeat((BAR_WIDTH * bin.rows).div_ceil(most_rows));
        lines.push(format!("≤ {:<7} {:>6} {bar}", count(bin.up_to), count(bin.rows)));
    }
    lines.push(format!(
        "\nThe median is {} tokens and the longest {}. --seq-len {} holds {} of {} whole",
        count(outcome.median_length),
        count(outcome.longest_length),
        outcome.suggested_seq_len,
        count(outcome.rows_within_suggestion),
        counted(outcome.histogram.iter().map(|bin| bin.rows).sum(), "row")
    ));
    lines.join("\n")
}

fn row_text(spans: &[Span]) -> String {
    let mut text = String::new();
    for span in spans {
        if span.trained {
            text += &format!("⟦{}⟧", span.text);
        } else {
            text += &span.text;
        }
    }
    // A file's own control characters must not drive the terminal.
    text.replace(drives_terminal, "\u{FFFD}")
}
