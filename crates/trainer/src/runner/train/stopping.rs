//! Refusing a run whose model could never learn to end an answer.

use tightfit_model::Checkpoint;
use tightfit_model::internal::TableAdapter;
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
    /// Refuses a template that writes no stop token, and a length that cuts it from most rows.
    pub fn require_stops_in_rows(&self) -> Result<(), Error> {
        let prepared = &self.prepared;
        let Some(StopTokens { stops, .. }) = &prepared.stop_tokens else { return Ok(()) };
        let rows = prepared.data.rows();
        let lost = stops.rows_without.min(prepared.report.truncated_rows);
        if prepared.data.is_chat() && 2 * (stops.rows_without - lost) > rows {
            return Err(Error::Usage(message!(
                "the chat template ends most answers with no stop token, so the model would learn never to stop. Name the \
                 token that ends a turn with {}. {} trains all the same",
                Setting::named("new_tokens"),
                Setting::named("allow_no_stop")
            )));
        }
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

    /// The stop token that most rows end with and its text, if the run is to check that the model can learn it.
    pub fn usual_stop(&self) -> Option<(u32, &str)> {
        let StopTokens { stops, text } = self.prepared.stop_tokens.as_ref()?;
        // Plain text that only spells the token somewhere is not teaching the model to stop.
        let ends_most_rows = 2 * stops.rows_without < self.prepared.data.rows();
        Some((stops.commonest.filter(|_| ends_most_rows)?, text))
    }

    /// Refuses to train an adapter further for a stop token that the model's head never learnt, and that the adapter leaves as
    /// it is. A new adapter trains such a token.
    pub fn require_trained_stop(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let Some((token, text)) = self.usual_stop() else { return Ok(()) };
        let architecture = checkpoint.architecture();
        let is_trained = match architecture.as_ref().table_adapter(architecture.head_slot()) {
            Some(TableAdapter::Rows(tokens)) => tokens.contains(&token),
            other => other.is_some() || self.job.method == Method::Full,
        };
        let is_seen_to = self.model.adapter.is_none() && !architecture.as_ref().table_changes().has_adapters();
        if is_trained || is_seen_to || !is_untrained(checkpoint, token)? {
            return Ok(());
        }
        Err(Error::UntrainedStop(message!(
            "answers end with the stop token {text}, whose row of the head this model never trained and this run would not, so \
             it cannot learn to stop. Train a new adapter with {}. {} trains all the same",
            Setting::with_value("modules_to_save", "lm_head"),
            Setting::named("allow_no_stop")
        )))
    }
}
