//! Tokens that a model did not have, or never learnt.

use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tokenizers::AddedToken;

use super::{PLACEHOLDER, Prompting, Tokenizer};
use crate::Error;

/// Makes each new token one that is matched whole. Returns the ids of those that the vocabulary lacked.
pub fn add(tokenizer: &mut tokenizers::Tokenizer, prompting: &Prompting) -> Result<Vec<u32>, Error> {
    let mut ids = Vec::new();
    for text in &prompting.new_tokens {
        if tokenizer.get_added_vocabulary().get_vocab().contains_key(text) {
            continue;
        }
        let refuse = |problem: String| {
            Error::Usage(message!("{} has {text:?}, but {problem}. Leave it out", Setting::named("new_tokens")))
        };
        let is_new = tokenizer.token_to_id(text).is_none();
        // A token that marks turns is hidden in answers, and cannot be spelled in a message. Any other is part of the text.
        let is_word = text.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
        let is_special = !is_word && prompting.chat_template.as_ref().is_some_and(|template| template.contains(text));
        tokenizer
            .add_tokens([AddedToken::from(text, is_special).normalized(false)])
            .map_err(|cause| refuse(cause.to_string()))?;
        let id = tokenizer.token_to_id(text).ok_or_else(|| refuse("the tokenizer does not take it".into()))?;

        // A tokenizer over bytes takes a letter such as é for one byte, in every program that loads it.
        let written = tokenizer.decode(&[id], false).unwrap_or_default();
        if !is_special && written.trim() != text.replace('▁', " ").trim() {
            return Err(refuse(format!("this model's tokenizer would write that token as {written:?}")));
        }
        ids.extend(is_new.then_some(id));
    }
    Ok(ids)
}

impl Tokenizer {
    /// The ids of the tokens that were added, and of these `named` ones, in ascending order.
    pub(crate) fn new_token_ids(&self, named: &[String]) -> Vec<u32> {
        let mut ids = self.added_ids.clone();
        ids.extend(named.iter().filter_map(|text| self.inner.token_to_id(text)));
        ids.sort_unstable();
        ids.dedup();
        ids
    }

    /// The special tokens that the chat template writes around turns, each with its text.
    pub(crate) fn template_tokens(&self) -> Vec<(u32, String)> {
        let with_system = self.render_turns(Some(PLACEHOLDER), &[PLACEHOLDER; 3], true);
        let sample = with_system.or_else(|_| self.render_turns(None, &[PLACEHOLDER; 3], true)).unwrap_or_default();
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().iter();
        let written = added.filter(|&(&id, token)| {
            (id as usize) < self.embeddings && !token.content.trim().is_empty() && sample.contains(&token.content)
        });
        let mut tokens = Vec::from_iter(written.map(|(&id, token)| (id, token.content.clone())));
        tokens.sort();
        tokens
    }
}
