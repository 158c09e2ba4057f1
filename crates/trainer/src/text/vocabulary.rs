//! From tokens back to text, without the memory of a whole tokenizer.

use tokenizers::{Decoder, DecoderWrapper};

use super::Tokenizer;

/// Every token's text, and which tokens end an answer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    /// The tokens end to end. Special ones are empty.
    pieces: String,
    ends: Vec<u32>,
    decoder: Option<DecoderWrapper>,
    stops: Vec<u32>,
}

impl Tokenizer {
    /// What generation needs to turn tokens into text.
    pub fn vocabulary(&self) -> Vocabulary {
        let (added, mut pieces) = (self.inner.get_added_tokens_decoder(), String::new());
        let mut end_of = |id| {
            if !added.get(&id).is_some_and(|token| token.special) {
                pieces.extend(self.inner.id_to_token(id));
            }
            pieces.len() as u32
        };
        let ends = (0..self.vocabulary as u32).map(&mut end_of).collect();
        pieces.shrink_to_fit();
        Vocabulary { pieces, ends, decoder: self.inner.get_decoder().cloned(), stops: self.stops.clone() }
    }
}

impl Vocabulary {
    /// Whether the token ends the model's turn.
    pub fn is_stop(&self, token: u32) -> bool {
        self.stops.contains(&token)
    }

    /// The text of `tokens`, without special ones. A character that is not complete yet is U+FFFD.
    pub fn decode(&self, tokens: &[u32]) -> String {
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
        let whole = self.decode(&[&[before], tokens].concat());
        whole.strip_prefix(&self.decode(&[before])).map_or_else(|| self.decode(tokens), str::to_owned)
    }

    /// Heap bytes.
    pub fn bytes(&self) -> usize {
        self.pieces.capacity() + size_of::<u32>() * self.ends.capacity()
    }
}
