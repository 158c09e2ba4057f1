//! Turns text into token ids.

use tokenizers::normalizer::Range;
use tokenizers::{Encoding, Model, NormalizedString, OffsetType, PreTokenizer, Token};

use super::escaping::unescape;
use super::thoughts::is_thought_tag;
use super::{Conversation, MarkedToken, PLACEHOLDER, SpecialTokens, Tokenizer};

/// A token, with its place in the text that it came from.
#[derive(Clone, Copy, Debug)]
pub struct PlacedToken {
    pub id: u32,
    /// The byte at which it ends.
    pub end: usize,
}

impl Tokenizer {
    /// The tokens of a text as it stands, with no start token added. Where the text spells a special token, it becomes
    /// that token.
    pub(crate) fn encode(&self, text: &str) -> Result<Vec<PlacedToken>, String> {
        self.encode_rendered(text, false, None)
    }

    /// A document's tokens, which are all targets. It gets a start and a stop token unless it has them already.
    pub(crate) fn encode_document(&self, text: &str) -> Result<Vec<MarkedToken>, String> {
        let tokens = self.encode(text)?;
        let visible_len = text.trim_end().len();
        let last_visible = tokens.iter().find(|token| token.end >= visible_len);
        let has_stop = last_visible.is_some_and(|token| Some(token.id) == self.eos);
        let mut ids = self.with_start_tokens(&tokens);
        if !has_stop {
            ids.extend(self.eos);
        }
        Ok(ids.into_iter().map(|id| (id, true)).collect())
    }

    /// The ids of `tokens`, after the start tokens unless they begin with those already.
    pub(super) fn with_start_tokens(&self, tokens: &[PlacedToken]) -> Vec<u32> {
        let ids: Vec<u32> = tokens.iter().map(|token| token.id).collect();
        if ids.starts_with(&self.start_tokens) { ids } else { [self.start_tokens.as_slice(), &ids].concat() }
    }

    /// A copy of the conversation with [escapes](super::escaping) in it, if it needs any.
    pub(super) fn escape(&self, conversation: &Conversation) -> Option<Conversation> {
        match self.prompting.special_tokens {
            SpecialTokens::Text => self.escaper.escape(conversation),
            SpecialTokens::Control => None,
        }
    }

    /// The spellings that must stay text in a message: those of special tokens, and of other added tokens that open or
    /// end a turn.
    pub(super) fn control_tokens(&self) -> Vec<String> {
        let sample = self.render_turns(None, &[PLACEHOLDER; 3], true).unwrap_or_default();
        let mut spellings = Vec::new();
        for (id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            let text = &token.content;
            let marks_turns = sample.contains(text) && !text.trim().is_empty() && !is_thought_tag(text);
            if !text.is_empty() && (token.special || self.stops.contains(id) || marks_turns) {
                spellings.push(text.clone());
            }
        }
        spellings
    }

    /// The tokens of a template's output. No token crosses the byte `boundary`, if one is given.
    pub(super) fn encode_rendered(
        &self,
        text: &str,
        has_escapes: bool,
        boundary: Option<usize>,
    ) -> Result<Vec<PlacedToken>, String> {
        let encoding =
            self.tokenize(text, has_escapes, boundary).map_err(|error| format!("it cannot be tokenized: {error}"))?;
        let ids = encoding.get_ids();
        if let Some(at) = ids.iter().position(|&id| id as usize >= self.embeddings) {
            return Err(format!(
                "it has the token {:?}, whose id {} is beyond the model's {} embeddings",
                encoding.get_tokens()[at],
                ids[at],
                self.embeddings
            ));
        }
        Ok(ids.iter().zip(encoding.get_offsets()).map(|(&id, &(_, end))| PlacedToken { id, end }).collect())
    }

    /// Takes the library's own steps. Once it has picked out the added tokens, the rest is split at `boundary` and its
    /// escapes are removed.
    fn tokenize(&self, text: &str, has_escapes: bool, boundary: Option<usize>) -> tokenizers::Result<Encoding> {
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(boundary) = boundary {
            pieces.split(|_, piece| Ok(split_at(piece, boundary)))?;
        }
        if has_escapes {
            pieces.normalize(|piece| {
                unescape(piece);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| {
            let tokens = self.inner.get_model().tokenize(word.get())?;
            if has_escapes { self.split_merged_control_tokens(tokens, word.get()) } else { Ok(tokens) }
        })?;
        pieces.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Some vocabularies merge the letters of a special token's spelling into that token. This takes such a token in a
    /// `word` apart again, into the tokens of its letters.
    fn split_merged_control_tokens(&self, tokens: Vec<Token>, word: &str) -> tokenizers::Result<Vec<Token>> {
        let mut result = Vec::with_capacity(tokens.len());
        for token in tokens {
            let (start, end) = token.offsets;
            let is_merged = word.get(start..end) == Some(&token.value);
            let is_merged_control =
                is_merged && self.is_added(token.id) && self.escaper.first_in(&token.value).is_some();
            if !is_merged_control {
                result.push(token);
                continue;
            }
            for (at, letter) in token.value.char_indices() {
                let letter_start = start + at;
                let letter_end = letter_start + letter.len_utf8();
                let parts = self.inner.get_model().tokenize(&word[letter_start..letter_end])?;
                result.extend(parts.into_iter().map(|part| Token { offsets: (letter_start, letter_end), ..part }));
            }
        }
        Ok(result)
    }
}

/// Splits the piece in two, if byte `boundary` of the whole text lies within it.
fn split_at(piece: NormalizedString, boundary: usize) -> Vec<NormalizedString> {
    let (start, end) = piece.offsets_original();
    if start < boundary
        && boundary < end
        && let Some(before) = piece.slice(Range::Original(..boundary - start))
        && let Some(after) = piece.slice(Range::Original(boundary - start..))
    {
        return vec![before, after];
    }
    vec![piece]
}
