//! Refusing a run whose model could never learn to end an answer.

use tightfit_model::Checkpoint;
use tightfit_planner::internal::message;
use tightfit_planner::{Method, Setting};

use super::setup::Setup;
use crate::stopping::{Stops, is_untrained};
use crate::units::{count, counted};
use crate::{Dataset, Error, Tokenizer, Vocabulary};

/// The stop tokens in a run's rows.
pub struct StopTokens {
    stops: Stops,
    /// The text of the commonest.
    text: String,
}

impl StopTokens {
    pub fn find(data: &Dataset, tokenizer: &Tokenizer, vocabulary: &Vocabulary) -> Result<Self, Error> {
        let stops = Stops::of(data, vocabulary)?;
        Ok(Self { text: tokenizer.decode(stops.commonest.as_slice()), stops })
    }
}

impl Setup<'_> {
    /// Refuses a length that cuts the stop token from most rows.
    pub fn require_stops_in_rows(&self) -> Result<(), Error> {
        let prepared = &self.prepared;
        let Some(StopTokens { stops, .. }) = &prepared.stop_tokens else { return Ok(()) };
        let rows = prepared.data.rows();
        let lost = stops.rows_without.min(prepared.report.truncated_rows);
        if 2 * lost <= rows {
            return Ok(());
        }
        let longest = prepared.report.lengths.keys().next_back().copied().unwrap_or(0);
        Err(Error::Usage(message!(
            "{} cuts the stop token from {} of {}, so the model would learn never to stop. Leave it out or raise it: \
             the longest row has {} tokens. {} trains all the same",
            Setting::with_value("seq_len", prepared.reading.seq_len),
            count(lost),
            counted(rows, "row"),
            count(longest),
            Setting::named("allow_no_stop")
        )))
    }

    /// Refuses to train adapters for a stop token that the model's head never learned.
    pub fn require_trained_stop(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let Some(StopTokens { stops, text }) = &self.prepared.stop_tokens else { return Ok(()) };
        let Some(token) = stops.commonest else { return Ok(()) };
        // Plain text that only spells the token somewhere is not teaching the model to stop.
        let ends_most_rows = 2 * stops.rows_without < self.prepared.data.rows();
        if self.job.method == Method::Full || !ends_most_rows || !is_untrained(checkpoint, token)? {
            return Ok(());
        }
        Err(Error::UntrainedStop(message!(
            "answers end with the stop token {text}, whose embedding this model never trained, so adapters cannot learn \
             to stop. Train the model's Instruct version, use {}, or use a chat template that ends a turn with the \
             model's own end of text. {} trains all the same",
            Setting::with_value("method", Method::Full),
            Setting::named("allow_no_stop")
        )))
    }
}
