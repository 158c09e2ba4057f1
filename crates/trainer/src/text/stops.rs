//! The tokens that end an answer.

use indexmap::IndexSet;
use serde_json::Value;

use super::{PLACEHOLDER, Tokenizer};

/// The field of the generation settings that lists the stop tokens.
pub const STOPS_FIELD: &str = "eos_token_id";

impl Tokenizer {
    /// The first added token that the chat template writes after an answer.
    pub(super) fn find_end_of_turn(&self) -> Option<u32> {
        let text = self.render_turns(None, &["a", PLACEHOLDER], false).ok()?;
        let (_, after_answer) = text.rsplit_once(PLACEHOLDER)?;
        let tokens = self.encode(after_answer.trim()).ok()?;
        tokens.iter().map(|token| token.id).find(|&id| self.is_added(id))
    }

    /// Every token that ends an answer: the template's, the tokenizer's, and then those of the generation settings.
    pub(super) fn find_stops(&self) -> Vec<u32> {
        let candidates = self.end_of_turn.into_iter().chain(self.eos).chain(self.configured_stops());
        let stops: IndexSet<u32> = candidates.filter(|&id| (id as usize) < self.embeddings).collect();
        stops.into_iter().collect()
    }

    /// The stop tokens in the generation settings, which have one id or a list of them.
    pub(super) fn configured_stops(&self) -> Vec<u32> {
        let ids = match self.generation_settings.get(STOPS_FIELD) {
            None => return Vec::new(),
            Some(Value::Array(ids)) => ids.as_slice(),
            Some(id) => std::slice::from_ref(id),
        };
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
    }

    /// How each stop token is spelled.
    pub(crate) fn stop_texts(&self) -> impl Iterator<Item = String> {
        self.stops.iter().filter_map(|&id| self.token_text(id))
    }
}
