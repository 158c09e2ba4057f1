//! Refusing a run whose model could never learn to end an answer.

use anyhow::{Result, bail};
use tightfit_model::Checkpoint;
use tightfit_trainer::is_untrained;

use super::prepare::Prepared;
use crate::Refusal;
use crate::terminal::{count, counted};

/// Refuses a `--seq-len` that cuts the stop token from most rows.
pub fn require_stops_in_rows(prepared: &Prepared) -> Result<()> {
    let rows = prepared.data.rows();
    let lost = prepared.stops.rows_without.min(prepared.data_report.truncated_rows);
    if 2 * lost <= rows {
        return Ok(());
    }
    let longest = prepared.data_report.lengths.keys().next_back().copied().unwrap_or(0);
    bail!(Refusal::bad_usage(format!(
        "--seq-len {} cuts the stop token from {} of {}, so the model would learn never to stop. Leave it out or raise \
         it: the longest row has {} tokens. --allow-no-stop trains all the same",
        prepared.reading.seq_len,
        count(lost),
        counted(rows, "row"),
        count(longest)
    )))
}

/// Refuses to train adapters for a stop token that the model's head never learned.
pub fn require_trained_stop(prepared: &Prepared, checkpoint: &Checkpoint) -> Result<()> {
    // Plain text that only spells the token somewhere is not teaching the model to stop.
    let ends_most_rows = 2 * prepared.stops.rows_without < prepared.data.rows();
    match prepared.stops.commonest {
        Some(stop) if ends_most_rows && is_untrained(checkpoint, stop)? => bail!(
            "answers end with the stop token {}, whose embedding this model never trained, so adapters cannot learn to \
             stop. Train the model's Instruct version, use --method full, or use a chat template that ends a turn with \
             the model's own end of text. --allow-no-stop trains all the same",
            prepared.stop_text
        ),
        _ => Ok(()),
    }
}
