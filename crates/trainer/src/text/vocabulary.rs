//! From tokens back to text, without the memory of a whole tokenizer.

use tokenizers::{Decoder, DecoderWrapper};

use super::{THOUGHT_END, THOUGHT_START, Tokenizer};

/// Every token's text, and which tokens end an answer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    /// The tokens end to end. Special ones are empty.
    pieces: String,
    ends: Vec<u32>,
    decoder: Option<DecoderWrapper>,
    stops: Vec<u32>,
    /// What the template writes before every answer's own text, and its length in tokens.
    lead: String,
    lead_tokens: usize,
}

impl Tokenizer {
    /// What generation needs to turn tokens into text.
    pub fn vocabulary(&self) -> Vocabulary {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        // Without their tags, thoughts could not be told from the answer.
        let is_hidden = |id| {
            added
                .get(&id)
                .is_some_and(|token| token.special && ![THOUGHT_START, THOUGHT_END].contains(&&*token.content))
        };
        let mut pieces = String::new();
        let mut end_of = |id| {
            if !is_hidden(id) {
                pieces.extend(self.inner.id_to_token(id));
            }
            pieces.len() as u32
        };
        let ends = (0..self.vocabulary as u32).map(&mut end_of).collect();
        pieces.shrink_to_fit();

        let lead = Vec::from_iter(self.encode(&self.answer_lead()).into_iter().flatten().map(|(id, _)| id));
        let mut vocabulary = Vocabulary {
            pieces,
            ends,
            decoder: self.inner.get_decoder().cloned(),
            stops: self.stops.clone(),
            lead: String::new(),
            lead_tokens: lead.len(),
        };
        vocabulary.lead = vocabulary.text_of(&lead);
        vocabulary
    }
}

impl Vocabulary {
    /// Whether the token ends the model's turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// The text of an answer's `tokens`, without special ones. A character that is not complete yet is U+FFFD.
    ///
    /// What the chat template writes before every answer, such as Qwen3's empty thoughts, is no part of it. The text is
    /// empty for as long as it could still become that, so more tokens only ever add to it.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let text = self.text_of(tokens);
        if self.lead.starts_with(&text) {
            return String::new();
        }
        text.strip_prefix(&self.lead).map(String::from).unwrap_or(text)
    }

    /// The tokens that the chat template writes before every answer.
    pub(crate) fn lead_tokens(&self) -> usize {
        self.lead_tokens
    }

    fn text_of(&self, tokens: &[u32]) -> String {
        let piece = |&id: &u32| {
            let start = id.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before as usize))?;
            Some(self.pieces[*start as usize..*self.ends.get(id as usize)? as usize].to_owned())
        };
        let pieces: Vec<String> = tokens.iter().filter_map(piece).filter(|piece| !piece.is_empty()).collect();
        self.decoder
            .as_ref()
            .and_then(|decoder| decoder.decode(pieces.clone()).ok())
            .unwrap_or_else(|| pieces.join(" "))
    }

    /// The text that `tokens` add after the token `before`. Some decoders drop the space that a text starts with.
    pub fn decode_after(&self, before: u32, tokens: &[u32]) -> String {
        let whole = self.text_of(&[&[before], tokens].concat());
        whole.strip_prefix(&self.text_of(&[before])).map_or_else(|| self.text_of(tokens), str::to_owned)
    }

    /// Heap bytes.
    pub fn bytes(&self) -> usize {
        self.pieces.capacity() + size_of::<u32>() * self.ends.capacity()
    }
}
